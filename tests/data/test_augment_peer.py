"""Compares each transform, and the distribution of its parameters, with torchvision."""

import itertools

import jax
import numpy as np
import pytest
from scipy.stats import ks_2samp

from biacnet_jax import AugmentConfig, load_config
from biacnet_jax.data.augment import blur, color, erasing, geometry
from biacnet_jax.data.augment.sampler import UniformSampler
from biacnet_jax.data.preprocessing import Preprocessing
from tests.helpers import make_noise_image

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
transforms = pytest.importorskip("torchvision.transforms")
functional = transforms.functional

IMAGE = (make_noise_image(0, 48, 64).transpose(2, 0, 1) / 255).astype(np.float32)
TENSOR = torch.from_numpy(IMAGE)
KEYS = jax.random.split(jax.random.key(0), 3000)
CONFIG = load_config("paper/kvasir").augment


def make_box(top, left, height, width):
    return geometry.Box(np.array([top, left], np.float32), np.array([height, width], np.float32))


def assert_same_distribution(sample_actual, sample_expected):
    """Runs a Kolmogorov-Smirnov test on each parameter."""
    actual = np.hstack(jax.vmap(lambda key: sample_actual(UniformSampler(key)))(KEYS))
    torch.manual_seed(0)
    expected = np.array([sample_expected() for _ in KEYS], float)
    for column in range(expected.shape[1]):
        p_value = ks_2samp(actual[:, column], expected[:, column], method="asymp").pvalue
        assert p_value > 1e-3, column


@pytest.mark.parametrize("crop", [(0, 0, 48, 64), (5, 9, 40, 33), (20, 30, 11, 17)])
def test_crop_and_resize_matches_torchvision(crop):
    expected = functional.resized_crop(TENSOR, *crop, [24, 24], antialias=True)
    actual = geometry.crop_and_resize(IMAGE, make_box(*crop), 24)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_flip_image_matches_torchvision():
    np.testing.assert_array_equal(geometry.flip_image(IMAGE, True, False), functional.hflip(TENSOR))
    np.testing.assert_array_equal(geometry.flip_image(IMAGE, False, True), functional.vflip(TENSOR))


@pytest.mark.parametrize("degrees", [-20.0, -3.3, 0.0, 11.7])
def test_rotate_image_matches_torchvision(degrees):
    actual = np.asarray(geometry.rotate_image(jax.numpy.asarray(IMAGE), degrees))
    expected = np.asarray(functional.rotate(TENSOR, degrees))
    # A point midway between two pixels may round either way.
    assert (actual != expected).mean() < 1e-3


def test_color_jitter_matches_torchvision_in_every_order():
    factors = [1.2, 0.85, 1.15, -0.04]
    names = ("brightness", "contrast", "saturation", "hue")
    for order in itertools.permutations(range(4)):
        expected = TENSOR
        for index in order:
            expected = getattr(functional, f"adjust_{names[index]}")(expected, factors[index])
        params = color.ColorJitterParams(np.array(order), np.array(factors))
        actual = jax.jit(color.apply_color_jitter)(IMAGE, params)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_to_grayscale_matches_torchvision():
    expected = functional.rgb_to_grayscale(TENSOR)[0]
    np.testing.assert_allclose(color.to_grayscale(IMAGE), expected, atol=1e-6)


@pytest.mark.parametrize(("kernel_size", "sigma"), [(3, 0.1), (3, 2.0), (7, 1.3)])
def test_gaussian_blur_matches_torchvision(kernel_size, sigma):
    expected = functional.gaussian_blur(TENSOR, kernel_size, sigma)
    actual = blur.apply_gaussian_blur(IMAGE, kernel_size, sigma)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_normalization_and_erasing_match_torchvision():
    preprocessing = Preprocessing(48)
    image = preprocessing.normalise(255 * IMAGE.transpose(1, 2, 0))
    expected = functional.normalize(TENSOR, preprocessing.mean, preprocessing.std)
    expected = functional.erase(expected, 3, 7, 20, 11, torch.tensor(9.0))
    actual = erasing.erase_box(image, make_box(3, 7, 20, 11), 9.0)
    np.testing.assert_allclose(actual.transpose(2, 0, 1), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(450, 600), (224, 224), (1072, 1920), (600, 100)])
def test_crop_box_distribution_matches_torchvision(shape):
    ranges, tensor = (CONFIG.crop_area, CONFIG.crop_ratio), torch.empty(1, *shape)
    assert_same_distribution(
        lambda sampler: geometry.sample_crop_box(sampler, jax.numpy.array(shape, float), *ranges),
        lambda: transforms.RandomResizedCrop.get_params(tensor, *ranges),
    )


def test_erasing_box_distribution_matches_torchvision():
    config = AugmentConfig(erase=1, erase_ratio=(0.3, 1.5))
    arguments = (torch.empty(3, 224, 224), config.erase_area, config.erase_ratio, [0.0])
    assert_same_distribution(
        lambda sampler: erasing.sample_erasing_box(sampler, 224, config),
        lambda: transforms.RandomErasing.get_params(*arguments)[:4],
    )


def test_color_jitter_distribution_matches_torchvision():
    jitter = transforms.ColorJitter(0.2, 0.2, 0.2, 0.05)

    def sample_expected():
        ranges = (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
        order, *factors = jitter.get_params(*ranges)
        return [*order.tolist(), *factors]

    assert_same_distribution(
        lambda sampler: color.sample_color_jitter(sampler, CONFIG), sample_expected
    )

import jax
import numpy as np
import pytest

from biacnet_jax import AugmentConfig
from biacnet_jax.config.resolved import resolve_augment_config
from biacnet_jax.data.augment import augment_batch
from biacnet_jax.data.augment.mixing import mix_images
from biacnet_jax.data.preprocessing import Preprocessing
from tests.helpers import make_noise_image

PIXELS = np.stack([make_noise_image(seed, 16, 16) for seed in range(4)])
ORIGINAL_SHAPES = np.full((4, 2), 16)
UNIT_PREPROCESSING = Preprocessing(16, (0, 0, 0), (1, 1, 1))
IDENTITY_SETTINGS = {"crop_area": (1, 1), "crop_ratio": (1, 1)} | dict.fromkeys(
    [
        *("horizontal_flip", "vertical_flip", "rotation", "erase", "mixup"),
        *("brightness", "contrast", "saturation", "hue"),
    ],
    0,
)


def augment_pixels(**settings):
    config = resolve_augment_config(AugmentConfig(**IDENTITY_SETTINGS | settings))
    augment = jax.jit(
        lambda key: augment_batch(key, PIXELS, ORIGINAL_SHAPES, config, UNIT_PREPROCESSING)[0]
    )
    return np.asarray(augment(jax.random.key(0)))


def test_augment_batch_is_identity_when_all_transforms_are_off():
    np.testing.assert_allclose(augment_pixels(), PIXELS / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"preset": "paper"}, (0.5, 0.5)),
        ({"preset": "radiograph"}, (0, 0)),
        ({"preset": "radiograph", "horizontal_flip": 0.2}, (0.2, 0)),
    ],
)
def test_preset_sets_default_flip_probabilities(settings, expected):
    assert resolve_augment_config(AugmentConfig(**settings)).flip_probabilities == expected


def test_augment_batch_applies_configured_flip_grayscale_and_erasing():
    images = augment_pixels(horizontal_flip=1, grey=1, erase=1, erase_value=(5, 6, 7))
    is_erased = (images == (5, 6, 7)).all(-1)
    erased_fractions = is_erased.mean((1, 2))
    assert ((erased_fractions > 0) & (erased_fractions < 0.3)).all()
    grayscale = PIXELS[:, :, ::-1] / 255 @ [0.2989, 0.587, 0.114]
    expected = np.tile(grayscale[~is_erased, None], 3)
    np.testing.assert_allclose(images[~is_erased], expected, atol=1e-5)


def test_mix_images_mixes_labels_in_proportion_to_pixels():
    config = AugmentConfig(mixup=0.4, cutmix=0.3)
    one_hot_images = np.broadcast_to(np.eye(3, dtype=np.float32)[:, None, None], (3, 16, 16, 3))

    def mix_batch(key):
        images, params = mix_images(key, jax.numpy.asarray(one_hot_images), config)
        return images, params, params.blend_batch(jax.numpy.eye(3))

    images, params, labels = jax.jit(jax.vmap(mix_batch))(jax.random.split(jax.random.key(0), 3000))
    is_active, mixing_weights, permutations = map(np.asarray, params)
    np.testing.assert_allclose(images.mean((2, 3)), labels, atol=1e-5)
    assert is_active.mean() == pytest.approx(0.7, abs=0.03)
    assert (mixing_weights[~is_active] == 1).all()
    is_permuted = (permutations != np.arange(3)).any(1)
    is_cutmix = np.asarray(images.std((2, 3)).max((1, 2)) > 1e-3)
    assert is_cutmix[is_permuted].mean() == pytest.approx(0.3, abs=0.03)
    mixup_weights = mixing_weights[is_permuted & ~is_cutmix & is_active]
    beta_variance = 1 / (4 * (2 * 0.4 + 1))
    assert mixup_weights.var() == pytest.approx(beta_variance, abs=0.01)

import numpy as np
import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.decoding.images import read_image
from biacnet_jax.data.sources import load_examples
from tests.helpers import make_noise_image

IMAGES = np.stack([make_noise_image(seed) for seed in range(4)])


@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., 0]], ids=["color", "gray"])
def test_medmnist_preserves_pixels_and_splits(tmp_path, images):
    np.savez_compressed(
        tmp_path / "x.npz",
        train_images=images[:3],
        train_labels=[[2], [10], [2]],
        test_images=images[3:],
        test_labels=[[10]],
    )
    examples = load_examples(DataConfig(path=tmp_path / "x.npz"))
    assert [(x.split, x.label) for x in examples] == [
        *[("test", "10"), ("train", "02"), ("train", "10"), ("train", "02")]
    ]
    assert (np.asarray(read_image(examples[0].file)) == np.atleast_3d(images[3])).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_images": IMAGES, "train_labels": np.ones((4, 14), int)}, "Multi-label"),
        ({"train_images": np.zeros((1, 8, 8, 8), np.uint8), "train_labels": [0]}, "Volumes"),
        ({"train_images": IMAGES, "train_labels": np.array([{}] * 4)}, "array of numbers"),
        ({"x": IMAGES}, "MedMNIST's format"),
    ],
)
def test_unsupported_arrays_raise_user_error(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_examples(DataConfig(path=tmp_path / "x.npz"))


def test_corrupt_array_cache_is_rebuilt(tmp_path, cache_directory):
    np.savez(tmp_path / "x.npz", train_images=IMAGES, train_labels=[0, 1, 0, 1])
    load_examples(DataConfig(path=tmp_path / "x.npz"))
    for path in cache_directory.glob("arrays/*.npy"):
        content = path.read_bytes()
        path.write_bytes(content[:128].ljust(len(content), b"\0"))
    examples = load_examples(DataConfig(path=tmp_path / "x.npz"))
    np.testing.assert_array_equal(read_image(examples[1].file), IMAGES[1])

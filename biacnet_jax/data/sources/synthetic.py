"""Synthetic lesion-like images for the demo. They do not represent real skin."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from biacnet_jax.utils.files import get_cache_directory
from biacnet_jax.utils.locking import hold_lock
from biacnet_jax.utils.parallel import map_in_threads

SYNTHETIC_CLASSES = ("irregular", "ringed", "round", "speckled")
IMAGES_PER_CLASS = 150
IMAGE_SUBDIRECTORY = "pictures"
"""Runs record this name in their paths, so it must not change."""
_IMAGE_SIZE = 128


def prepare_synthetic_dataset() -> Path:
    """Returns the dataset's directory in the cache, and generates it on first use."""
    directory = get_cache_directory("synthetic") / "v2"
    with hold_lock(f"{directory}.lock"):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                write_synthetic_dataset(Path(temporary_directory, "new"), IMAGES_PER_CLASS)
                Path(temporary_directory, "new").rename(directory)
    return directory


def write_synthetic_dataset(directory: Path, images_per_class: int) -> None:
    """Writes the images and the masks, each with one subdirectory per class."""

    def save_example(key: tuple[str, int]) -> None:
        label, index = key
        subdirectories = (IMAGE_SUBDIRECTORY, "masks")
        for subdirectory, image in zip(subdirectories, generate_lesion_image(*key), strict=True):
            path = directory / subdirectory / label / f"synthetic_{index:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path, compress_level=1)

    keys = [(label, index) for label in SYNTHETIC_CLASSES for index in range(images_per_class)]
    list(map_in_threads(save_example, keys))


def generate_lesion_image(label: str, index: int) -> tuple[Image.Image, Image.Image]:
    """Returns an image and its mask. The class depends on the pattern, not on position or color.

    The lesion is off center, so that a heatmap with a center bias does not localize it.
    """
    rng = np.random.default_rng([SYNTHETIC_CLASSES.index(label), index])
    center = 0.5 + rng.choice([-1, 1], (2, 1, 1)) * rng.uniform(0.12, 0.26, (2, 1, 1))
    y, x = np.mgrid[:_IMAGE_SIZE, :_IMAGE_SIZE] / _IMAGE_SIZE - center

    outline = np.full((_IMAGE_SIZE, _IMAGE_SIZE), rng.uniform(0.16, 0.24))
    angle = np.arctan2(y, x)
    for lobe_count in range(3, 9):
        amplitude = 0.025 if label == "irregular" else 0.002
        outline += amplitude * np.sin(lobe_count * angle + rng.uniform(0, 2 * np.pi))
    distance = np.hypot(y, x) / outline.clip(0.04)  # 1 on the border
    pigment = np.clip(6 * (1.08 - distance), 0, 1)
    if label == "ringed":
        pigment *= np.clip(5 * (distance - 0.45), 0.1, 1)
    if label == "speckled":
        pigment *= np.clip(0.6 + 1.5 * _sample_smooth_noise(rng, 28), 0, 1)

    skin = rng.uniform(0.75, 1.05) * np.array([232, 188, 165]) + rng.normal(0, 6, 3)
    lesion = rng.uniform(0.6, 1.2) * np.array([95, 58, 45]) + rng.normal(0, 8, 3)
    pixels = skin + pigment[..., None] * (lesion - skin)
    pixels += 7 * _sample_smooth_noise(rng, 6)[..., None] + rng.normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.fromarray(distance <= 1)


def _sample_smooth_noise(rng: np.random.Generator, grid_size: int) -> np.ndarray:
    coarse = Image.fromarray(rng.standard_normal((grid_size, grid_size), dtype=np.float32))
    return np.asarray(coarse.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC))

"""The two sizes at which an image is cached."""

import numpy as np
from PIL import Image

from biacnet_jax.data.preprocessing import Preprocessing


def get_precrop_size(image_size: int) -> int:
    """Returns the size of the training images, from which random crops are taken."""
    return image_size * 8 // 7


def resize_for_cache(
    image: Image.Image, preprocessing: Preprocessing
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the evaluation image and the training image. Both are empty if `image_size` is 0."""
    if not (precrop_size := get_precrop_size(preprocessing.image_size)):
        return np.empty((0, 0, 3), np.uint8), np.empty((0, 0, 3), np.uint8)
    # Bicubic, because the random crop applies a bilinear filter, and two of those would blur.
    train_image = image.resize((precrop_size,) * 2, Image.Resampling.BICUBIC, reducing_gap=2)
    return preprocessing.resize_image(image), np.asarray(train_image)

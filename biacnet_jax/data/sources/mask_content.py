"""Detects segmentation masks by their pixels, for files whose names have no mask keyword."""

from collections.abc import Sequence

import numpy as np

from biacnet_jax.data.decoding.images import decode_image, read_bytes, try_read_image
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.listing import FileEntry

_SAMPLE_SIZE, _MAX_LEVEL_COUNT = 5, 8
# JPEG blurs the edges of a binary mask.
_TOLERANCE, _MAX_GRAY_FRACTION, _MIN_WHITE_FRACTION = 32, 0.02, 0.01


def have_mask_pixels(images: Sequence[FileEntry]) -> bool:
    """Returns whether every sampled image is binary, or has as few levels as a label map."""
    sample = images[:: len(images) // _SAMPLE_SIZE + 1]
    return all(try_read_image(_has_mask_pixels, image) is True for image in sample)


def _has_mask_pixels(file: FileEntry) -> bool:
    image = decode_image(read_bytes(file), file.path, Scaling()).image
    fractions = np.array(image.convert("L").histogram()) / (image.width * image.height)
    return bool(
        np.count_nonzero(fractions) <= _MAX_LEVEL_COUNT
        or (
            fractions[_TOLERANCE:-_TOLERANCE].sum() <= _MAX_GRAY_FRACTION
            and fractions[-_TOLERANCE:].sum() >= _MIN_WHITE_FRACTION
        )
    )

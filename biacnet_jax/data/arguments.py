"""Normalizes the `images` argument of the Python API."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from biacnet_jax.data.decoding.images import ImageLike
from biacnet_jax.data.input_images import find_input_images
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.errors import UserError


def to_image_iterable(images: Any) -> Iterable[ImageLike]:
    """Converts a path, an image, a batch array or an iterable of these to single images.

    Directories and zip archives are expanded. A list or tuple is expanded eagerly, and any other
    iterable lazily.
    """
    if isinstance(images, str | os.PathLike):
        return find_input_images(images)
    if isinstance(images, np.ndarray) and images.dtype.kind == "U":  # As `embed` stores paths.
        return to_image_iterable(images.tolist())
    if isinstance(images, np.ndarray | jax.Array):
        is_single_image = images.ndim < 3 or (images.ndim == 3 and images.shape[2] <= 4)
        if not is_single_image and images.ndim == 3 and len(images) == 3:
            raise UserError(
                f"An array of shape {images.shape} is ambiguous: it could be one channels-first "
                "image or three grayscale images. Pass (height, width, 3), or a list of grayscale "
                "images."
            )
        return [np.asarray(images)] if is_single_image else np.asarray(images)
    if isinstance(images, Image.Image) or not isinstance(images, Iterable):
        return [images]
    expanded = (
        image
        for item in images
        for image in (to_image_iterable(item) if isinstance(item, str | os.PathLike) else [item])
    )
    return list(expanded) if isinstance(images, list | tuple) else expanded


def record_paths(images: Iterable[ImageLike], paths: list[str | None]) -> Iterator[ImageLike]:
    """Yields `images`, and appends the path of each to `paths` (None for an in-memory image)."""
    for image in images:
        paths.append(image.path if isinstance(image, FileEntry) else None)
        yield image

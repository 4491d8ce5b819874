"""Matches lesion masks to their images, and reads them."""

import contextlib
import io
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageOps, UnidentifiedImageError

from biacnet_jax.data.decoding.decoder_settings import use_decoder_settings
from biacnet_jax.data.decoding.images import UnreadableImageError, read_image
from biacnet_jax.data.listing import FileEntry, is_image, list_files, strip_image_suffix
from biacnet_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)

Mask = Bool[np.ndarray, "H W"]
_MASK_SUFFIX = re.compile(r"[-_. ](segmentation|seg|mask|lesion|gt)(_\d+)?$")
_ASPECT_RATIO_TOLERANCE = 0.03


def match_masks(images: Sequence[FileEntry], mask_directory: Path) -> dict[str, list[FileEntry]]:
    """Returns the masks of each image that has any, by the image's path.

    Files are matched by name, and files of one name by the parent directories that they share. An
    image may have several masks in one directory, such as `x_mask.png` and `x_mask_1.png`.

    Raises:
        UserError: If a match is ambiguous, or if no image has a mask.
    """
    masks_by_stem, images_by_stem = _index_masks(mask_directory), defaultdict(list)
    for image in images:
        images_by_stem[_get_stem(image)].append(image)
    image_parents = set(map(_get_parent_name, images))

    matches = {}
    for stem, same_stem_images in images_by_stem.items():
        for image in same_stem_images:
            candidates = [x for x in masks_by_stem[stem] if _is_candidate(x, image, image_parents)]
            if masks := _select_masks(image, candidates, same_stem_images):
                matches[image.path] = masks

    unmatched = [image.path for image in images if image.path not in matches]
    if not matches:
        raise UserError(
            f"{mask_directory} contains no mask for any image. The mask of {unmatched[0]} would be "
            f"named {strip_image_suffix(PurePath(unmatched[0]).name)}.png, optionally with the "
            "suffix _mask or _segmentation."
        )
    if unmatched:
        logger.warning(
            "Images without a mask are excluded from the localization metrics: "
            f"{len(unmatched):,}{format_list(unmatched, 3)}"
        )
    return matches


def read_masks(files: Sequence[FileEntry], image_size: tuple[int, int]) -> Mask:
    """Returns the union of one image's masks."""
    masks = [read_mask(file, image_size) for file in files]
    if len({mask.shape for mask in masks}) > 1:
        raise UnreadableImageError(files[0].path, "the masks of its image differ in size")
    return np.any(masks, 0)


def read_mask(file: FileEntry, image_size: tuple[int, int]) -> Mask:
    """Returns the pixels that are not black, for an image of (width, height) `image_size`."""
    mask = read_image(file)
    with use_decoder_settings(), contextlib.suppress(UnidentifiedImageError):
        if (stored := Image.open(io.BytesIO(file.read()))).mode == "P":
            # A palette without black gives the background, index 0, some other color.
            palette_indices = np.asarray(ImageOps.exif_transpose(stored))
            mask = Image.fromarray(palette_indices) if np.asarray(mask).max(-1).min() else mask
    width, height = image_size
    if abs(np.log(mask.width * height / (mask.height * width))) > _ASPECT_RATIO_TOLERANCE:
        raise UnreadableImageError(
            file.path,
            f"the mask is {mask.width}×{mask.height} and its image is {width}×{height}, "
            "so their aspect ratios differ",
        )
    intensities = np.maximum.reduce([np.asarray(channel) for channel in mask.split()])
    # In a bright mask, low intensities are JPEG artifacts. In a dark mask, they are labels.
    return intensities > (intensities.max() // 4 if intensities.max() >= 64 else 0)


def _index_masks(mask_directory: Path) -> defaultdict[str, list[FileEntry]]:
    """Returns the masks by stem, each both with and without its mask suffix."""
    masks_by_stem = defaultdict(list)
    for mask in filter(is_image, list_files(mask_directory)):
        stem = _get_stem(mask)
        for key in {stem, _MASK_SUFFIX.sub("", stem)}:
            masks_by_stem[key].append(replace(mask, path=str(mask_directory / mask.path)))
    return masks_by_stem


def _is_candidate(mask: FileEntry, image: FileEntry, image_parents: set[str]) -> bool:
    """Excludes the image itself, and masks in a directory named like that of other images."""
    parent = _get_parent_name(mask)
    if parent in image_parents and parent != _get_parent_name(image):
        return False
    return Path(mask.path).resolve() != Path(image.path).resolve()


def _select_masks(
    image: FileEntry, candidates: Sequence[FileEntry], same_stem_images: Sequence[FileEntry]
) -> list[FileEntry]:
    """Returns the candidates that are nearest to `image`, and to which `image` is nearest."""
    masks = [
        mask
        for mask in _find_nearest_files(image, candidates)
        if image in _find_nearest_files(mask, same_stem_images)
    ]
    directories = {PurePath(mask.path).parent for mask in masks}
    if len(directories) > 1 or (masks and len(_find_nearest_files(masks[0], same_stem_images)) > 1):
        raise UserError(
            f"It is ambiguous whether {masks[0].path} is the mask of {image.path}. "
            "Put masks that share a name in the same subdirectories as their images."
        )
    return masks


def _find_nearest_files(file: FileEntry, candidates: Sequence[FileEntry]) -> list[FileEntry]:
    """Returns the candidates that share the most innermost directory names with `file`."""

    def count_shared_parents(candidate: FileEntry) -> int:
        pairs = zip(*(x.path.split("/")[-2::-1] for x in (file, candidate)), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    counts = list(map(count_shared_parents, candidates))
    max_count = max(counts, default=0)
    return [x for x, count in zip(candidates, counts, strict=True) if count == max_count]


def _get_stem(file: FileEntry) -> str:
    return strip_image_suffix(file.name).casefold()


def _get_parent_name(file: FileEntry) -> str:
    return PurePath(file.path).parent.name

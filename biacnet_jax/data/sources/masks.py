"""Excludes the segmentation masks that a dataset stores among its images."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain, permutations

from biacnet_jax.data import keywords
from biacnet_jax.data.listing import FileEntry, strip_image_suffix
from biacnet_jax.data.sources.mask_content import have_mask_pixels
from biacnet_jax.errors import UserError, format_count, suggest_name

logger = logging.getLogger(__name__)

_MASK_WORD = f"(?:{'|'.join(sorted(keywords.MASK))})"
_MASK_AFFIX = re.compile(rf"[-_. ]{_MASK_WORD}(?:[-_]?\d+)?$|^{_MASK_WORD}[-_ ]", re.IGNORECASE)
# Unlike `mask`, `label 1` or `GT`, these words are never class names.
_PLURALS = frozenset({"masks", "segmentations", "groundtruth", "annotations"})
_MAX_FAMILIES = 16


def remove_masks(images: Sequence[FileEntry], directories: str | None = None) -> list[FileEntry]:
    """Removes `x_mask.png` beside `x.png`, and the images in the comma-separated `directories`.

    If `directories` is None, the mask directories are inferred, as are masks with other names.
    """
    mask_directories = (
        _find_mask_directories(images)
        if directories is None
        else _parse_mask_directories(images, directories)
    )
    stems = {strip_image_suffix(image.path) for image in images}
    paired_masks = _find_paired_masks(images) if directories is None else set()

    def is_mask(image: FileEntry) -> bool:
        *parents, name = strip_image_suffix(image.path).split("/")
        source_name = _MASK_AFFIX.sub("", name)
        has_source = source_name != name and "/".join([*parents, source_name]) in stems
        return has_source or image.path in paired_masks or not mask_directories.isdisjoint(parents)

    remaining_images = [image for image in images if not is_mask(image)]
    if len(remaining_images) < len(images):
        example = next(filter(is_mask, images)).path
        logger.warning(
            f"Skipped {format_count(len(images) - len(remaining_images), 'segmentation mask')}, "
            f"such as {example} (data.mask_directories)"
        )
    return remaining_images


def _parse_mask_directories(images: Sequence[FileEntry], directories: str) -> set[str]:
    known_names = {name for image in images for name in image.path.split("/")[:-1]}
    names = {name.strip(" /") for name in directories.split(",")} - {""}
    for name in sorted(names - known_names):
        raise UserError(
            f"data.mask_directories: the data has no directory {name}. "
            + suggest_name(name, sorted(known_names)[:20])
        )
    return names


def _find_paired_masks(images: Sequence[FileEntry]) -> set[str]:
    """Returns the masks that share a directory and a number with an image: `mask_7`, `img_7`.

    A family is the set of files whose names have the same words.
    """
    families = defaultdict[tuple[str, ...], dict[tuple[str, str], list[FileEntry]]](dict)
    for image in images:
        directory, _, name = strip_image_suffix(image.path).rpartition("/")
        if number := re.search(r"\d+", name):
            family = families[tuple(re.findall(r"[^\W\d_]+", name))]
            family.setdefault((directory, number[0]), []).append(image)
    largest = sorted(families, key=lambda words: -len(families[words]))[:_MAX_FAMILIES]
    members = {words: list(chain(*families[words].values())) for words in largest}

    @cache
    def is_mask_family(words: tuple[str, ...]) -> bool:
        return keywords.has_keyword(" ".join(words), keywords.MASK) or have_mask_pixels(
            members[words]
        )

    def is_paired(words: tuple[str, ...], others: tuple[str, ...]) -> bool:
        return 2 * len(families[words].keys() & families[others].keys()) > len(families[words])

    return {
        image.path
        for words, others in permutations(largest, 2)
        if is_paired(words, others) and is_mask_family(words) and not is_mask_family(others)
        for image in members[words]
    }


def _find_mask_directories(images: Sequence[FileEntry]) -> set[str]:
    """Returns the directories with a mask keyword that is plural, or with other images' names."""
    names_by_directory = defaultdict(set)
    for image in images:
        directory, _, name = strip_image_suffix(image.path).rpartition("/")
        names_by_directory[directory].add(_MASK_AFFIX.sub("", name))
    candidates, other_names = defaultdict[str, set[str]](set), set[str]()
    for directory, names in names_by_directory.items():
        candidate = next(filter(_is_mask_directory_name, directory.split("/")), None)
        (candidates[candidate] if candidate else other_names).update(names)
    return {
        directory
        for directory, names in candidates.items()
        if other_names
        and (keywords.has_keyword(directory, _PLURALS) or len(names & other_names) > len(names) / 2)
    }


def _is_mask_directory_name(directory: str) -> bool:
    is_class_or_split = re.match(r"label[\W_]*\d|seg_(train|val|test)", directory, re.IGNORECASE)
    return keywords.has_keyword(directory, keywords.MASK) and not is_class_or_split

"""Examples from a directory or zip with one subdirectory per class."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Example, parse_split_name, remove_split_word
from biacnet_jax.data.listing import DataListing, FileEntry, is_image
from biacnet_jax.data.sources.class_level import infer_class_level
from biacnet_jax.data.sources.masks import remove_masks
from biacnet_jax.data.sources.split_directories import find_split_directories
from biacnet_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)

_METADATA_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".yaml")


def list_images(listing: DataListing, inside_archives: bool = False) -> list[FileEntry]:
    """Returns the images of `listing`, with the wrapper directories removed from their paths.

    With `inside_archives`, a directory without images yields the images of the zips in it.
    """
    source, files, images = listing.path, listing.files, listing.images
    if not images and inside_archives:
        archives = [file.path for file in files if source.is_dir() and file.path.endswith(".zip")]
        images = [image for name in archives for image in DataListing(source / name).images]
    elif len(images) < len(files):
        suffixes = (PurePosixPath(x.path).suffix.lower() for x in files if not is_image(x))
        if counts := Counter(x or "(no suffix)" for x in suffixes if x not in _METADATA_SUFFIXES):
            summary = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
            logger.warning(f"Skipped files that are not images: {summary}")
    if not images:
        raise UserError(
            f"{source} contains no images. Pass a directory or zip with one subdirectory of "
            "images per class, or images with a label table: --labels CSV."
        )
    return _strip_wrapper_directories(images)


def load_directory_examples(
    listing: DataListing, config: DataConfig | None = None
) -> list[Example]:
    """Returns the examples of class directories, which may be in wrapper and split directories."""
    config = config or DataConfig()
    images = remove_masks(list_images(listing), config.mask_directories)
    images = _select_dataset_by_suffix(images, listing.path, config.folder_suffix)
    return label_by_directory(images, config)


def label_by_directory(images: Sequence[FileEntry], config: DataConfig) -> list[Example]:
    """Reads each image's class and split from its directories.

    Raises:
        UserError: If an image is in no class directory, or the class level is ambiguous.
    """
    locations = find_split_directories([image.path for image in images])
    directories = [location.other_directories for location in locations]
    level = config.class_level or infer_class_level(directories)
    pairs = list(zip(images, locations, strict=True))
    if unlabeled := [image.path for image, x in pairs if len(x.other_directories) < level]:
        raise UserError(
            "Images are outside any class directory"
            + f" of level {level} (data.class_level)" * (level > 1)
            + ". Move each into a directory named after its class, or give their labels with "
            f"--labels CSV:{format_list(unlabeled, 5)}"
        )
    return [
        Example(image, x.other_directories[level - 1], image.path, x.split) for image, x in pairs
    ]


def _select_dataset_by_suffix(
    images: list[FileEntry], source: Path, suffix: str | None
) -> list[FileEntry]:
    """Selects one of several datasets, such as `train_kvasir/` and `train_ISIC/`.

    The reference implementation uses this layout. A plain `train/` takes precedence over `suffix`.
    """
    top_directories = {image.path.split("/")[0] for image in images if "/" in image.path}
    suffixes = {name: remove_split_word(name) for name in top_directories if parse_split_name(name)}
    train_suffixes = {suffixes[name] for name in suffixes if parse_split_name(name) == "train"}
    if len(train_suffixes) < 2:
        return images
    selected_suffix = None if suffix is None else "" if "" in train_suffixes else suffix.lower()
    if selected_suffix not in train_suffixes:
        raise UserError(
            f"{source} has several training directories. Remove all but one, or set "
            "data.folder_suffix to the suffix of the one to use:"
            f"{format_list(sorted(suffixes))}"
        )
    return [
        x for x in images if suffixes.get(x.path.split("/")[0], selected_suffix) == selected_suffix
    ]


def _strip_wrapper_directories(images: list[FileEntry]) -> list[FileEntry]:
    """Removes the outer directories that contain every image, but keeps the innermost one."""
    while len({image.path.split("/")[0] for image in images}) == 1 and all(
        image.path.count("/") > 1 for image in images
    ):
        images = [replace(image, path=image.path.partition("/")[2]) for image in images]
    return images

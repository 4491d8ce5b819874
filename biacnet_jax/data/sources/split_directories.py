"""Reads the user's split from directory and file names such as `train` and `test`."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from biacnet_jax.data.examples import Example, Split, parse_split_name, remove_split_word
from biacnet_jax.data.keywords import split_column_words
from biacnet_jax.data.listing import strip_image_suffix
from biacnet_jax.errors import UserError, format_list, format_truncated_list

logger = logging.getLogger(__name__)


class SplitDirectory(NamedTuple):
    """The directories of a path, divided into the split directory and the others."""

    split: Split | None
    name: str
    """The split directory's name, or an empty string."""
    other_directories: tuple[str, ...]


def parse_compound_split_name(text: str) -> Split | None:
    """Extends `parse_split_name` to `ExternalTest`, `trainval` and `labels.test`."""
    words = re.sub(r"\btrain(?=val)", "train ", " ".join(split_column_words(text)))
    return parse_split_name(text) or parse_split_name(words)


def find_split_directories(paths: Sequence[str]) -> list[SplitDirectory]:
    """Returns each path's split directory, at any level. Either all paths have one, or none has.

    Raises:
        UserError: If some images are in split directories and others are not.
    """
    parents = [path.rpartition("/")[0] for path in paths]
    locations = _locate_splits(set(parents), parse_split_name)
    split_names = {location.name for location in locations.values() if location.split}
    unassigned = [
        x for x, parent in zip(paths, parents, strict=True) if not locations[parent].split
    ]
    if not unassigned:
        _warn_about_pooling(split_names)
    elif any(parse_split_name(x) == "train" or not remove_split_word(x) for x in split_names):
        outside = sorted({x.rpartition("/")[0] + "/" if "/" in x else x for x in unassigned})
        raise UserError(
            f"The data has split directories ({format_truncated_list(sorted(split_names), 5)}), "
            "and images in locations that are not splits. Move these into a split directory, or "
            f"remove them:{format_list(outside)}"
        )
    else:  # The matches are class names, such as `stress test`.
        locations = _locate_splits(locations, lambda _: None)
    return [locations[parent] for parent in parents]


def infer_directory_splits(paths: Sequence[str]) -> list[Split | None]:
    """Returns each path's split, from the outermost directory level that distinguishes splits.

    This is for the rows of a label table, which may supply the splits that some paths lack.
    """
    parents = [path.rpartition("/")[0] for path in paths]
    unique_parents, parse_name = set(parents), cache(parse_compound_split_name)
    for level in range(max((parent.count("/") + 1 for parent in unique_parents), default=0)):
        locations = _locate_splits(unique_parents, parse_name, level)
        splits = {location.split for location in locations.values()}
        # Among other directories, a single `test/` is a split, but a single `test_tube/` is not.
        names = {location.name for location in locations.values() if location.split}
        has_plain_name = any(remove_split_word(x) in ("", "images", "set", "data") for x in names)
        if len(splits - {None}) > 1 or (len(splits) > 1 and has_plain_name):
            return [locations[parent].split for parent in parents]
    return [None] * len(paths)


def assign_splits_by_file_name(examples: list[Example]) -> list[Example]:
    """Assigns the splits if only the file names give them, as `train_1.png` and `test_1.png` do."""

    def parse_file_name(example: Example) -> Split | None:
        return parse_split_name(strip_image_suffix(example.file.name))

    if not examples or examples[0].split or not parse_file_name(examples[0]):
        return examples
    splits = list(map(parse_file_name, examples))
    if None in splits or "train" not in splits or len(set(splits)) == 1:
        return examples
    logger.info("The splits come from the file names. For a new split, set data.split_column=")
    return [replace(x, split=split) for x, split in zip(examples, splits, strict=True)]


def _locate_splits(
    parents: Iterable[str], parse_name: Callable[[str], Split | None], level: int | None = None
) -> dict[str, SplitDirectory]:
    """Finds each parent's outermost component that names a split, only at `level` if it is set."""

    def locate_split(parent: str) -> SplitDirectory:
        names = tuple(parent.split("/")) if parent else ()
        for index, name in enumerate(names):
            if level in (None, index) and (split := parse_name(name)):
                return SplitDirectory(split, name, names[:index] + names[index + 1 :])
        return SplitDirectory(None, "", names)

    return {parent: locate_split(parent) for parent in parents}


def _warn_about_pooling(split_names: set[str]) -> None:
    names_by_split = defaultdict(list)
    for name in sorted(split_names):
        names_by_split[parse_split_name(name)].append(name)
    for split, names in names_by_split.items():
        if len(names) > 1:
            logger.warning(
                f"These directories are pooled into one {split} split: "
                + format_truncated_list(names)
            )

"""Infers which directory level contains the class names."""

import logging
import re
from collections.abc import Collection, Sequence

from biacnet_jax.data import keywords
from biacnet_jax.errors import UserError, format_list, format_truncated_list

logger = logging.getLogger(__name__)

Directories = tuple[str, ...]

# Above these counts, numbered directories are identifiers and not grades.
_MAX_NUMBERED_CLASSES, _MAX_NUMBERED_SUBCLASSES = 30, 6
_MAX_NAMED_SUBCLASSES = 50
_MIN_COVERAGE = 0.9


def infer_class_level(directories: Sequence[Directories]) -> int:
    """Returns the 1-based class level, from each image's directories without its split directory.

    Raises:
        UserError: If several levels qualify, or if the only candidate contains patients.
    """
    depths = sorted(map(len, directories))
    depth = depths[int((1 - _MIN_COVERAGE) * len(depths))]
    unique_paths = sorted({names[:depth] for names in directories if len(names) >= depth})
    columns = [[names[index] for names in unique_paths] for index in range(depth)]
    levels: list[int] = []
    for level, names in enumerate(columns, 1):
        if _is_class_level_candidate(names, columns[levels[-1] - 1] if levels else None):
            levels.append(level)
    # The outermost level that varies is the default, regardless of its names.
    outermost = next((x for x, names in enumerate(columns, 1) if len(set(names)) > 1), 1)
    if (
        levels
        and levels[0] > outermost
        and _is_nested(columns[levels[0] - 1], columns[outermost - 1])
    ):
        levels.insert(0, outermost)
    if len(levels) > 1:
        options = (f"data.class_level={x}: {_format_classes(columns[x - 1])}" for x in levels)
        raise UserError(
            f"{len(levels)} directory levels could contain the classes, as in "
            f"{'/'.join(unique_paths[0])}/. If a level contains your splits, rename its "
            "directories to train, val and test; if it contains masks, set data.mask_directories. "
            f"Otherwise select the level with --set:{format_list(options)}"
        )
    level = levels[0] if levels else outermost
    names = columns[level - 1] if columns else []
    if len(set(names)) > 2 and _is_keyword_in_majority(names, keywords.PATIENT):
        raise UserError(
            "The directories name patients, not classes: "
            f"{format_truncated_list(sorted(set(names)), 3)}. "
            f"Pass the classes with --labels, or set data.class_level={level} to keep these."
        )
    if level > 1:
        logger.info(f"The classes are the directories at level {level} (data.class_level)")
    return level


def _is_class_level_candidate(names: list[str], upper_classes: list[str] | None) -> bool:
    """Returns whether a level's `names` could be classes.

    `upper_classes` has the names of the same paths at the nearest candidate level above.
    """
    unique_names = set(names)
    technical_words = keywords.VIEW | keywords.CONTAINER | keywords.GROUP
    if len(unique_names) < 2 or all(
        keywords.has_only_keywords(x, technical_words) for x in unique_names
    ):
        return False
    if upper_classes is None:
        return not _are_identifiers(unique_names, _MAX_NUMBERED_CLASSES)
    if _is_nested(upper_classes, names) and _is_nested(names, upper_classes):
        return False  # The level only renames the classes above it.
    max_class_count = 0 if _is_nested(names, upper_classes) else _MAX_NUMBERED_SUBCLASSES
    return len(unique_names) <= _MAX_NAMED_SUBCLASSES and not _are_identifiers(
        unique_names, max_class_count
    )


def _is_nested(inner: list[str], outer: list[str]) -> bool:
    """Returns whether each name in `inner` occurs with only one name in `outer`."""
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def _are_identifiers(names: set[str], max_class_count: int) -> bool:
    if _is_keyword_in_majority(names, keywords.CLASS):
        return False
    if sum(bool(re.search(r"\d{3}|\d[a-z]+\d", name)) for name in names) > len(names) / 2:
        return True
    numbered = [name for name in names if re.search(r"\d", name)]
    # `01_TUMOR` and `02_STROMA` differ in more than their numbers.
    template_count = len({re.sub(r"\d+", "", name) for name in numbered})
    return len(numbered) > max(len(names) / 2, max_class_count) and template_count < len(numbered)


def _is_keyword_in_majority(names: Collection[str], words: frozenset[str]) -> bool:
    return sum(keywords.has_keyword(name, words) for name in names) > len(names) / 2


def _format_classes(names: list[str]) -> str:
    classes = sorted(set(names))
    return f"{len(classes):,} classes ({format_truncated_list(classes, 6)})"

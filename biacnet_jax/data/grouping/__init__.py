"""Groups images by patient, slide, video or source image, according to their paths."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Example
from biacnet_jax.data.grouping.pattern_detection import infer_group_pattern
from biacnet_jax.data.grouping.rules import match_group_keys
from biacnet_jax.data.listing import DICOM_SUFFIXES
from biacnet_jax.data.splits import group_duplicate_indices, merge_groups, replace_groups
from biacnet_jax.errors import UserError, format_count, format_list, format_truncated_list

logger = logging.getLogger(__name__)

__all__ = [
    "apply_group_pattern",
    "describe_groups",
    "group_by_path",
    "infer_group_pattern",
    "match_group_keys",
]


def group_by_path(
    examples: Sequence[Example], config: DataConfig, will_split: bool = True
) -> tuple[list[Example], str]:
    """Applies `data.group_pattern`, which is inferred if it is None.

    Args:
        examples: The examples, with any groups from a label table.
        config: The data config.
        will_split: Whether the caller will split the examples by these groups.

    Returns:
        The grouped examples, and the pattern.

    Raises:
        UserError: If the pattern matches no path, or if the paths have two plausible
            interpretations and the choice affects the split.
    """
    paths, pattern = [example.path for example in examples], config.group_pattern
    groups = [example.group for example in examples]
    if pattern is None:
        pattern, alternative = infer_group_pattern(paths, [x.label for x in examples], groups)
        if alternative:
            options = _format_interpretations(paths, pattern, alternative)
            problem = "A part of the paths has two plausible interpretations"
            if will_split and _depends_on_paths(examples, config):
                raise UserError(f"{problem}. Choose one:{options}")
            logger.warning(
                f"{problem}, and the second is used. Commands that have --set can select one:"
                f"{options}"
            )
    elif pattern and not match_group_keys(pattern, paths):
        raise UserError(
            f"data.group_pattern={pattern} captures nothing in any path. "
            f"Correct it. It is searched for in paths such as:{format_list(paths[:3])}"
        )
    return replace_groups(examples, apply_group_pattern(paths, groups, pattern)), pattern


def apply_group_pattern(paths: Sequence[str], groups: Sequence[str], pattern: str) -> list[str]:
    """Merges the groups of paths with equal captures. Any other path keeps its group."""
    keys = match_group_keys(pattern, paths)
    indices = list(keys)
    linked_indices = [
        [indices[x] for x in positions] for positions in group_duplicate_indices(keys.values())
    ]
    if linked_indices and list(groups) != list(paths):
        # A capture must not collide with a table's group: lesion 12 need not be patient 12.
        return merge_groups(groups, linked_indices)
    shared = {index for linked in linked_indices for index in linked}
    return [keys[index] if index in shared else group for index, group in enumerate(groups)]


def describe_groups(paths: Sequence[str], pattern: str) -> str:
    """Returns counts and an example: `60 images in 30 groups, such as 10 (10_left.jpeg, …)`."""
    keys = match_group_keys(pattern, paths)
    sizes = Counter(keys.values())
    text = f"{format_count(len(keys), 'image')} in {format_count(len(sizes), 'group')}"
    if not sizes:
        return text
    example = next((key for key, size in sizes.items() if size > 1), next(iter(sizes)))
    members = [paths[index] for index, key in keys.items() if key == example]
    return f"{text}, such as {example} ({format_truncated_list(members, 2)})"


def _depends_on_paths(examples: Sequence[Example], config: DataConfig) -> bool:
    """Returns whether the run generates a split in which only the paths identify the patients."""
    has_own_splits = any(example.split == "val" for example in examples) and not config.folds
    has_dicom_tags = all(example.path.lower().endswith(DICOM_SUFFIXES) for example in examples)
    return config.split_by == "group" and not has_own_splits and not has_dicom_tags


def _format_interpretations(paths: Sequence[str], pattern: str, alternative: str) -> str:
    certain_groups = describe_groups(paths, pattern) if pattern else "one group per image"
    options = (
        f"Patients, slides or videos: {describe_groups(paths, alternative)}\n"
        f"    --set data.group_pattern={shlex.quote(alternative)}",
        f"Sites, subtypes or batches: {certain_groups}\n"
        f"    --set data.group_pattern={shlex.quote(pattern)}",
    )
    return format_list(options)

"""The dataset summary that `check` prints and `train` logs."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.examples import SPLITS, get_class_names
from biacnet_jax.data.grouping import describe_groups
from biacnet_jax.errors import format_count, format_list, format_truncated_list

logger = logging.getLogger(__name__)

_Messages = Iterator[tuple[int, str]]
"""Pairs of a logging level and a text."""
_MAX_CLASS_NAMES, _MAX_PATHS_PER_DUPLICATE_SET = 20, 4


def log_dataset_summary(dataset_index: DatasetIndex) -> None:
    """Logs the summary: problems as warnings, and the rest at the level INFO."""
    for level, text in _describe_dataset(dataset_index):
        logger.log(level, text)


def format_dataset_summary(dataset_index: DatasetIndex) -> list[str]:
    """Returns the messages of `log_dataset_summary` as the command line shows them."""
    return [
        f"Warning: {text}" if level == logging.WARNING else text
        for level, text in _describe_dataset(dataset_index)
    ]


def _describe_dataset(dataset: DatasetIndex) -> _Messages:
    yield from _describe_leakage(dataset)  # First, since it invalidates the metrics.
    yield from _describe_classes(dataset)
    yield from _describe_grouping(dataset)
    yield from _describe_intensities(dataset)
    yield from _describe_duplicates(dataset)
    if dataset.unreadable and dataset.config.skip_unreadable:
        file_count = format_count(len(dataset.unreadable), "unreadable file")
        errors = format_list(map(str, dataset.unreadable), max_items=None)
        yield logging.WARNING, f"Skipped {file_count}:{errors}"


def _describe_leakage(dataset: DatasetIndex) -> _Messages:
    for split, leaked in dataset.find_leaked_examples().items():
        text = (
            f"Data leakage in {format_count(len(leaked), f'{split} image')}: an earlier split has "
            "a duplicate, or the same video, lesion or patient. The metrics without leaked images "
            f"are in {split}_unseen."
        )
        yield logging.WARNING, text + format_list((example.path for example in leaked), 3)


def _describe_classes(dataset: DatasetIndex) -> _Messages:
    examples, classes = dataset.examples, get_class_names(dataset.examples)
    split_counts = Counter(example.split for example in examples)
    group_count = len({example.group for example in examples})
    text = f"Data: {len(examples):,} images of {len(classes)} classes"
    if group_count < len(examples):
        text += f" in {group_count:,} groups"
    if None not in split_counts:
        text += "; " + ", ".join(f"{split_counts[split]:,} {split}" for split in SPLITS)
    yield logging.INFO, text
    yield logging.INFO, f"Classes: {format_truncated_list(classes, _MAX_CLASS_NAMES)}"

    validation_classes = {example.label for example in examples if example.split == "val"}
    missing = [name for name in classes if name not in validation_classes]
    if validation_classes and missing:
        selection = (
            "The best epoch is selected on the other classes"
            if len(validation_classes) > 1
            else "With one class left, the last epoch is kept"
        )
        names = format_truncated_list(missing, _MAX_CLASS_NAMES)
        text = (
            f"The validation split has no image of {names}. {selection}, and a missing class is "
            "calibrated from its frequency in the training split."
        )
        yield logging.WARNING, text


def _describe_grouping(dataset: DatasetIndex) -> _Messages:
    if dataset.config.split_by == "image":
        yield logging.INFO, "data.split_by is image, so a group may span several splits."
    if pattern := dataset.group_pattern:
        origin = "inferred from" if dataset.config.group_pattern is None else "from"
        groups = describe_groups([example.path for example in dataset.examples], pattern)
        setting = format_list([f"data.group_pattern={shlex.quote(pattern)}"])
        yield logging.INFO, f"Groups {origin} the paths: {groups}{setting}"
    if not dataset.has_groups():
        text = (
            "No patient or lesion is known to have several images. If one has, they may leak "
            "between splits: pass --labels with a patient_id column, or set data.group_pattern."
        )
        yield logging.WARNING, text


def _describe_intensities(dataset: DatasetIndex) -> _Messages:
    if ranges := dataset.preprocessing.intensity_ranges:
        text = (
            f"Intensity range, black to white: {'; '.join(map(str, ranges))}. It is fitted on the "
            "training split, and data.window overrides it."
        )
        yield logging.INFO, text
    if paths := dataset.find_out_of_range_paths():
        text = (
            f"The intensity range clips or flattens {format_count(len(paths), 'image')}. "
            f"Store all images in the same units, or set data.window:{format_list(paths, 3)}"
        )
        yield logging.WARNING, text
    if paths := dataset.find_blank_paths():
        text = (
            f"Found {format_count(len(paths), 'blank or nearly blank image')}. If the files are "
            f"not blank in a viewer, set data.window:{format_list(paths, 3)}"
        )
        yield logging.WARNING, text


def _describe_duplicates(dataset: DatasetIndex) -> _Messages:
    if duplicate_sets := dataset.duplicate_sets:
        text = (
            f"Duplicates: {sum(map(len, duplicate_sets)):,} files in "
            f"{format_count(len(duplicate_sets), 'set')}. The files of a set are in one group."
        )
        yield logging.INFO, text
    if conflicts := dataset.find_label_conflicts():
        text = (
            f"Conflicting labels in {format_count(len(conflicts), 'set')} of duplicates. "
            "The labels are used unchanged:"
        )
        items = (_format_duplicate_set(dataset, rows) for rows in conflicts)
        yield logging.WARNING, text + format_list(items, 5)


def _format_duplicate_set(dataset: DatasetIndex, rows: Sequence[int]) -> str:
    examples = [dataset.examples[row] for row in rows[:_MAX_PATHS_PER_DUPLICATE_SET]]
    items = [f"{example.path} ({example.label})" for example in examples]
    if omitted_count := len(rows) - len(examples):
        items.append(f"{omitted_count} more")
    return " = ".join(items)

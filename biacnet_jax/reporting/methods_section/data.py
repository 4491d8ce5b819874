"""Describes how a run's images were grouped and split."""

from collections import Counter
from collections.abc import Iterator, Sequence

from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.config import Config
from biacnet_jax.data.grouping import match_group_keys
from biacnet_jax.errors import format_count
from biacnet_jax.reporting.methods_section.formatting import join_phrases

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_MAX_LISTED_CLASSES = 12


def describe_split(config: Config, records: Sequence[SplitRecord], group_pattern: str) -> str:
    """Returns a paragraph on the splits' sizes, and on whether any group spans several splits."""
    counts = Counter(record.split for record in records)
    sizes = (f"{counts[split]:,} {name}" for split, name in _SPLIT_NAMES.items() if counts[split])
    class_sizes = Counter(record.label for record in records)
    sentences = [
        f"The model was developed on a dataset of {len(records):,} images in {len(class_sizes):,} "
        f"classes, divided into {join_phrases(sizes)} images."
    ]
    if len(class_sizes) <= _MAX_LISTED_CLASSES:
        classes = (f"{name} (n = {size:,})" for name, size in sorted(class_sizes.items()))
        sentences.append(f"The classes were {join_phrases(classes)}.")
    if config.data.folds:
        sentences.append(
            f"The test set was fold {config.data.fold} of a stratified "
            f"{config.data.folds}-fold cross-validation."
        )
    return " ".join([*sentences, *_describe_groups(config, records, group_pattern)])


def _describe_groups(
    config: Config, records: Sequence[SplitRecord], group_pattern: str
) -> Iterator[str]:
    group_sizes = Counter(record.group for record in records)
    if len(group_sizes) == len(records):
        yield (
            "No two images were known to share a patient or lesion, so the split was made at the "
            "image level."
        )
        return
    paths = [record.path for record in records]
    path_set, path_keys = set(paths), match_group_keys(group_pattern, paths)
    if path_keys:
        yield (
            "The file paths identified the patient, slide or video of "
            f"{format_count(len(path_keys), 'image')}."
        )
    text = (
        f"The images formed {format_count(len(group_sizes), 'group')} (images of the same patient, "
        "lesion, slide or video, or duplicates of one image)"
    )
    split_counts = Counter(group for group, _ in {(x.group, x.split) for x in records})
    if spanning_count := sum(count > 1 for count in split_counts.values()):
        cause = "the split was made at the image level, so " * (config.data.split_by == "image")
        yield f"{text}; {cause}{format_count(spanning_count, 'group')} spanned more than one split."
    else:
        yield f"{text}, and no group spanned more than one split."
    train_groups = {record.group for record in records if record.split == "train"}
    if leaked_count := sum(x.split == "val" and x.group in train_groups for x in records):
        yield (
            "The validation set, which was used for model selection and calibration, had "
            f"{format_count(leaked_count, 'image')} whose group also occurred in the training set."
        )
    # An image without an identifier is its own group, named by its path.
    unidentified_count = sum(
        record.group in path_set and group_sizes[record.group] == 1 and index not in path_keys
        for index, record in enumerate(records)
    )
    if unidentified_count > len(records) / 2:
        yield (
            "Most images could not be linked to any other, so images of one patient may have "
            "occurred in more than one split."
        )

"""The causes of data leakage in `metrics.json`, and the remedy for each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_SELECTION_BIAS_NOTE = "The unseen images are no random sample, and may be easier than the others."
_REMEDIES = {
    "split": "For an unbiased estimate, split by patient, lesion or video.",
    "external_data": (
        "This dataset overlaps with the model's training or validation images. For an unbiased "
        "estimate, use data from another source."
    ),
    "parent_run": (
        "The run that this one was fine-tuned from had seen some of the images. For an unbiased "
        "estimate, keep that run's split: the same data.split_seed, or its splits.csv as --labels."
    ),
}


def add_leak_causes(
    metrics: Mapping[str, dict[str, Any]],
    split: str,
    is_unseen_by_run: Sequence[bool],
    is_external: bool = False,
) -> None:
    """Counts the images that `metrics[f"{split}_unseen"]` excludes by cause, if that entry exists.

    `is_unseen_by_run` considers the run's own images only, not those of its parent runs.
    """
    if entry := metrics.get(f"{split}_unseen"):
        image_count, unseen_count = len(is_unseen_by_run), sum(is_unseen_by_run)
        counts = {"split": image_count - unseen_count, "parent_run": unseen_count - entry["n"]}
        if is_external:
            counts = {"external_data": image_count - entry["n"]}
        entry["leak_causes"] = {cause: int(count) for cause, count in counts.items() if count}


def describe_leak_causes(unseen_entries: Iterable[Mapping[str, Any]]) -> str:
    """Returns a note on selection bias, and the remedy for each cause in `unseen_entries`."""
    # Results before run format 5 have no `leak_causes`.
    causes = {cause for entry in unseen_entries for cause in entry.get("leak_causes", ())}
    remedies = [remedy for cause, remedy in _REMEDIES.items() if cause in causes]
    return " ".join([_SELECTION_BIAS_NOTE, *remedies])

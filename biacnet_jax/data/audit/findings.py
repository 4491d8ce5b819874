"""The content of `check.json`, and its text form."""

from collections import Counter
from typing import Any

from biacnet_jax.data.audit.shortcut_summary import format_shortcut_audit
from biacnet_jax.data.audit.shortcuts import audit_training_data
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.examples import SPLITS, get_class_names
from biacnet_jax.errors import format_count

_PROBLEM_LABELS = {
    "unreadable": "unreadable files",
    "duplicates": "duplicates",
    "conflicts": "conflicting labels",
    "leaks": "leakage of known groups",
}
_MAX_LISTED_VALUES = 5


def collect_findings(
    dataset: DatasetIndex, augment_preset: str, obstacles: list[str]
) -> dict[str, Any]:
    examples, metadata = dataset.examples, dataset.cache.metadata
    split_counts = Counter((example.label, example.split) for example in examples)
    class_sizes = Counter(example.label for example in examples)
    group_sizes = Counter(example.group for example in examples)
    size_counts = Counter(f"{width}×{height}" for height, width in metadata["shape"].tolist())
    format_counts = Counter(metadata["format"].astype(str).tolist())
    leaks = dataset.find_leaked_examples()

    def get_paths(row_sets: list[list[int]]) -> list[list[str]]:
        return [[examples[row].path for row in rows] for rows in row_sets]

    return {
        "images": len(examples),
        "classes": {
            name: {split: split_counts[name, split] for split in SPLITS}
            | {"all": class_sizes[name]}
            for name in get_class_names(examples)
        },
        "groups": len(group_sizes),
        "largest_group": max(group_sizes.values()),
        "group_pattern": dataset.group_pattern,
        "sizes": dict(size_counts.most_common()),
        "kinds": dict(format_counts.most_common()),
        "unreadable": list(map(str, dataset.unreadable)),
        "blank": dataset.find_blank_paths(),
        "duplicates": get_paths(dataset.duplicate_sets),
        "conflicts": get_paths(dataset.find_label_conflicts()),
        "leaks": {split: [x.path for x in leaked] for split, leaked in leaks.items()},
        "not_examined": _explain_skipped_checks(dataset),
        "shortcuts": audit_training_data(examples, metadata),
        "augment_preset": augment_preset,
        "obstacles": obstacles,
    }


def _explain_skipped_checks(dataset: DatasetIndex) -> dict[str, str]:
    """Returns a reason for each key of `_PROBLEM_LABELS` whose empty result proves nothing."""
    reasons: dict[str, str] = {}
    if len(dataset.find_blank_paths()) == len(dataset.examples):
        reasons |= dict.fromkeys(("duplicates", "conflicts"), "all images are blank")
    if any(example.split is None for example in dataset.examples):
        reasons["leaks"] = "the data could not be split"
    elif not dataset.has_groups():
        reasons["leaks"] = "no patient, lesion or video is known to have several images"
    return reasons


def format_findings(findings: dict[str, Any]) -> list[str]:
    """Returns the lines that follow the dataset summary in the output of `check`."""
    class_table = ["".join(f"{column:>8}" for column in (*SPLITS, "all")) + "  class"]
    for name, counts in findings["classes"].items():
        class_table.append("".join(f"{count:>8,}" for count in counts.values()) + f"  {name}")
    largest_group = format_count(findings["largest_group"], "image")
    return [
        "",
        *class_table,
        "",
        f"Groups: {findings['groups']:,}, the largest of {largest_group}",
        f"Sizes: {_format_most_common(findings['sizes'])}",
        f"Formats: {_format_most_common(findings['kinds'])}",
        f"Augmentation preset: {findings['augment_preset']}",
        *_format_empty_results(findings),
        "",
        *format_shortcut_audit(findings["shortcuts"]),
    ]


def _format_most_common(counts: dict[str, int]) -> str:
    items = [f"{name} ({count:,})" for name, count in list(counts.items())[:_MAX_LISTED_VALUES]]
    if omitted_count := len(counts) - len(items):
        items.append(f"and {omitted_count:,} others")
    return "; ".join(items)


def _format_empty_results(findings: dict[str, Any]) -> list[str]:
    """Distinguishes the checks that found no problem from those that could not run."""
    reasons, blank_count = findings["not_examined"], len(findings["blank"])
    empty = {key: label for key, label in _PROBLEM_LABELS.items() if not findings[key]}
    passed = [label for key, label in empty.items() if key not in reasons]
    skipped = [f"{label} ({reasons[key]})" for key, label in empty.items() if key in reasons]
    if 0 < blank_count < findings["images"]:
        skipped.append(f"duplicates of {format_count(blank_count, 'blank image')}")
    lines = [f"None found: {', '.join(passed)}"] if passed else []
    if skipped:
        lines.append(f"Not examined: {'; '.join(skipped)}")
    return lines

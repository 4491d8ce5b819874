"""The metrics of a split, for any task: overall, without leaked images, by group and subgroup."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from biacnet_jax.tasks.labeled_predictions import LabeledPredictions

MetricsDict = dict[str, Any]
"""One entry of `metrics.json`, such as `test`."""
SubgroupColumns = Mapping[str, Sequence[str]]
"""Maps a column name to that column's value for each image."""


def compute_split_metrics(
    split: str,
    labeled: LabeledPredictions,
    is_unseen: Sequence[bool],
    columns: SubgroupColumns | None = None,
) -> dict[str, MetricsDict]:
    """Returns the entry `split` of `metrics.json`, and `{split}_unseen` if some images leaked."""
    columns = columns or {}
    metrics = {split: _compute_entry(labeled, columns)}
    if not all(is_unseen):
        columns = {name: list(compress(values, is_unseen)) for name, values in columns.items()}
        metrics[f"{split}_unseen"] = _compute_entry(labeled.select_rows(is_unseen), columns)
    return metrics


def _compute_entry(labeled: LabeledPredictions, columns: SubgroupColumns) -> MetricsDict:
    task, calibration = labeled.task, labeled.predictions.calibration
    metrics = task.compute_metrics(labeled)
    if not len(labeled):
        return metrics
    metrics["baseline"] = task.compute_baseline_metrics(labeled)
    metrics["calibration"] = {
        "temperature": calibration.temperature,
        "offsets": dict(zip(task.classes, calibration.offsets, strict=False)),
        "raw": task.compute_calibration_metrics(labeled.remove_calibration()),
    }
    if labeled.group_count < len(labeled):
        groups = labeled.aggregate_groups()
        mixed_count = labeled.group_count - len(groups)
        metrics["by_group"] = task.compute_metrics(groups) | {"mixed": mixed_count}
    if columns:
        metrics["by"] = {
            name: _compute_subgroup_metrics(labeled, values) for name, values in columns.items()
        }
    return metrics


def _compute_subgroup_metrics(
    labeled: LabeledPredictions, values: Sequence[str]
) -> dict[str, MetricsDict]:
    return {
        subgroup: labeled.task.compute_metrics(labeled.select_rows([x == subgroup for x in values]))
        for subgroup in sorted(set(values), key=_get_sort_key)
    }


def _get_sort_key(subgroup: str) -> tuple[float, str]:
    """Sorts numbers, and ranges such as `40 to 55`, numerically and before any text."""
    try:
        return np.nan_to_num(float(subgroup.partition(" ")[0]), nan=np.inf), subgroup
    except ValueError:
        return np.inf, subgroup

"""Tests whether models that were evaluated on the same images differ."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from biacnet_jax.data.examples import normalize_name
from biacnet_jax.data.splits import group_duplicate_indices, merge_groups
from biacnet_jax.errors import UserError, format_count, format_list
from biacnet_jax.experiments.prediction_tables import PredictionTable
from biacnet_jax.metrics.formatting import align_columns, format_estimate
from biacnet_jax.metrics.significance import (
    COMPARISON_METRICS,
    Estimate,
    MetricDistribution,
    apply_holm_correction,
    compute_mcnemar_p_value,
)
from biacnet_jax.tasks.comparison import ModelPredictions, compute_metric_distributions
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, check_path_absent, write_json

logger = logging.getLogger(__name__)

_SIGNIFICANCE_LEVEL = 0.05


@with_default_logging
def compare(sources: Iterable[PathLike], out: PathLike | None = None) -> dict[str, Any]:
    """Compares every pair of models by paired confidence intervals and McNemar's test.

    Images that are leaked for any of the models are excluded for all of them.

    Args:
        sources: Two or more run directories, output directories of `evaluate` or `crossval`, or
            prediction tables from any tool. All must cover the same images, and at least one must
            have the ground truth.
        out: A JSON file to write the result to. It must not exist.

    Returns:
        A dict with the keys `n` (the image count), `groups` (the group count), `models` and
        `pairs`. Each model has its `name`, `accuracy`, `balanced_accuracy`, `macro_f1` and `auroc`
        (None without probabilities), and their 95% confidence intervals under `intervals`. Each
        pair has the names `first` and `second`, the same metrics as differences (first minus
        second) with Bonferroni-adjusted intervals, McNemar's `p`, and the Holm-adjusted `p_holm`.

    Raises:
        UserError: If there are fewer than two sources; if a table is missing or malformed; if the
            tables differ in their images or labels; if a run's test split has not been evaluated;
            if all images are leaked; or if `out` exists.
    """
    output_path = None if out is None else check_path_absent(Path(out).expanduser())
    tables = [PredictionTable.from_path(Path(source).expanduser()) for source in sources]
    if len(tables) < 2:
        raise UserError(
            f"A comparison needs at least two runs or tables, but got {len(tables)}. Pass another."
        )
    result = _compare_models([str(table.source) for table in tables], _align_tables(tables))
    if output_path:
        write_json(output_path, result)
    return result


def format_comparison(result: Mapping[str, Any]) -> str:
    """Formats the result of `compare` as a table for a terminal."""
    rows = [["", *COMPARISON_METRICS, "McNemar p (Holm)", ""]]
    rows += [[model["name"], *_format_metric_cells(model), "", ""] for model in result["models"]]
    for pair in result["pairs"]:
        better_model = pair["first" if pair["accuracy"] > 0 else "second"]
        is_significant = pair["p_holm"] < _SIGNIFICANCE_LEVEL
        conclusion = f"{better_model} is more accurate" if is_significant else "not significant"
        name = f"{pair['first']} − {pair['second']}"
        rows.append([name, *_format_metric_cells(pair), f"{pair['p_holm']:.3g}", conclusion])
    return "\n".join(
        [
            *align_columns(rows),
            f"{result['n']:,} images in {result['groups']:,} groups. In brackets: 95% confidence "
            "intervals; those of the differences are Bonferroni-adjusted for the number of pairs.",
            "This compares trained models, not training recipes: the variation between seeds is "
            "not included.",
        ]
    )


def _align_tables(tables: Sequence[PredictionTable]) -> list[ModelPredictions]:
    """Returns each table's predictions on the same images, with the same labels and groups."""
    reference = max(tables, key=lambda table: (bool(table.groups), bool(table.labels)))
    tables = [table.align_paths(reference) for table in tables]
    labels = _get_ground_truth(tables)
    if leaked_paths := {path for table in tables for path in table.leaked_paths}:
        logger.warning(f"Excluding {format_count(len(leaked_paths), 'leaked image')}.")
        labels = {path: label for path, label in labels.items() if path not in leaked_paths}
    if not labels:
        raise UserError("All of these images are leaked. Evaluate the models on other images.")
    if not (groups := _merge_table_groups(tables)):
        logger.warning(
            "No run or group column identifies patients or lesions, so the images are assumed to "
            "be independent."
        )
    return [table.to_model_predictions(labels, groups) for table in tables]


def _get_ground_truth(tables: Sequence[PredictionTable]) -> Mapping[str, str]:
    """Returns the label of each path, after checking that all tables with labels agree."""
    labeled_tables = [table for table in tables if table.labels]
    if not labeled_tables:
        raise UserError(
            f"No table has the ground truth. Add a column named label to {tables[0].source}."
        )
    first, *others = sorted(labeled_tables, key=lambda table: not table.groups)
    conflicts = [
        f"{path}: {label or 'none'} in {first.source}, {other.labels[path]} in {other.source}"
        for other in others or [first]
        for path, label in first.labels.items()
        if not label or normalize_name(label) != normalize_name(other.labels[path])
    ]
    if conflicts:
        raise UserError(
            f"These labels are missing or differ. Correct them:{format_list(conflicts)}"
        )
    return first.labels


def _merge_table_groups(tables: Sequence[PredictionTable]) -> dict[str, str]:
    """Returns the group of each path. Images that share a group in any table are one group."""
    if not any(table.groups for table in tables):
        return {}
    paths = sorted(tables[0].predicted_labels)
    linked_indices = [
        indices
        for table in tables
        # The tuple keeps an ungrouped path from matching a group of the same name.
        for indices in group_duplicate_indices(table.groups.get(x) or (x,) for x in paths)
    ]
    groups = [
        min(filter(None, (table.groups.get(path) for table in tables)), default=path)
        for path in paths
    ]
    return dict(zip(paths, merge_groups(groups, linked_indices), strict=True))


def _compare_models(names: Sequence[str], models: Sequence[ModelPredictions]) -> dict[str, Any]:
    labeled = [model.hard_labels for model in models]
    distributions = [compute_metric_distributions([model]) for model in models]
    pairs = list(combinations(range(len(models)), 2))
    p_values = [
        compute_mcnemar_p_value(
            labeled[first].is_correct, labeled[second].is_correct, labeled[first].group_indices
        )
        for first, second in pairs
    ]
    adjusted_p_values = apply_holm_correction(p_values)
    return {
        "n": len(labeled[0]),
        "groups": labeled[0].group_count,
        "models": [
            {"name": name} | _serialize_estimates({x: y.estimate_mean() for x, y in model.items()})
            for name, model in zip(names, distributions, strict=True)
        ],
        "pairs": [
            {"first": names[first], "second": names[second], "p": p, "p_holm": p_holm}
            | _compute_differences(distributions[first], distributions[second], len(pairs))
            for (first, second), p, p_holm in zip(pairs, p_values, adjusted_p_values, strict=True)
        ],
    }


def _compute_differences(
    first: Mapping[str, MetricDistribution],
    second: Mapping[str, MetricDistribution],
    pair_count: int,
) -> dict[str, Any]:
    return _serialize_estimates(
        {x: first[x].estimate_difference(second[x], pair_count) for x in first if x in second}
    )


def _serialize_estimates(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    selected = {metric: estimates.get(metric) for metric in COMPARISON_METRICS}
    intervals = {metric: [x.low, x.high] if x else None for metric, x in selected.items()}
    values = {metric: x.value if x else None for metric, x in selected.items()}
    return {**values, "intervals": intervals}


def _format_metric_cells(row: Mapping[str, Any]) -> Iterator[str]:
    return (format_estimate(row[metric], row["intervals"][metric]) for metric in COMPARISON_METRICS)

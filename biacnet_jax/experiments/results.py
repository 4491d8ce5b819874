"""Computes the results table of a study from its finished runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from biacnet_jax.artifacts.file_names import LEAKED_IMAGES_FILE, PREDICTIONS_FILE
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.errors import UserError, format_count
from biacnet_jax.experiments.prediction_tables import PredictionTable
from biacnet_jax.experiments.table import ResultRow, ResultTable
from biacnet_jax.metrics.leak_causes import describe_leak_causes
from biacnet_jax.metrics.significance import MetricDistribution
from biacnet_jax.models.flops import count_forward_flops, count_parameters
from biacnet_jax.tasks.comparison import ModelPredictions, compute_metric_distributions
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.utils.csv_files import read_csv, write_csv

RunsByRow = Mapping[str, Sequence[RunDirectory]]
"""The runs of each row of an ablation, one per seed."""


def compute_ablation_table(runs_by_row: RunsByRow, split: str) -> ResultTable:
    """Tabulates `split` without leaked images. A row that has some is repeated with them."""
    runs = [run for row_runs in runs_by_row.values() for run in row_runs]
    for run in runs:
        if split not in run.read_metrics():  # Its predictions.csv holds the validation split.
            raise UserError(f"The dataset of {run.path} has no test split. Pass --split val.")
    rows, leaked_rows = _compute_paired_rows(runs_by_row, split, include_leaked=False), []
    if any(run.leaked_images_path.exists() for run in runs):
        full_rows = _compute_paired_rows(runs_by_row, split, include_leaked=True)
        leaked_rows = [
            replace(full_row, name=f"{full_row.name}, with leaked images")
            for full_row, row in zip(full_rows, rows, strict=True)
            if full_row.images > row.images
        ]
    caption = _format_ablation_caption(split, len(runs) // len(rows), bool(leaked_rows))
    if leaked_rows:
        unseen_metrics = (run.read_metrics().get(f"{split}_unseen", {}) for run in runs)
        caption += f" {describe_leak_causes(unseen_metrics)}"
    return ResultTable(rows + leaked_rows, caption)


def compute_crossval_table(output_directory: Path, folds: Sequence[RunDirectory]) -> ResultTable:
    """Writes the pooled predictions to `output_directory`, and tabulates them and the folds."""

    def compute_row(name: str, table_path: Path, runs: Sequence[RunDirectory]) -> ResultRow:
        seeds = _read_seed_predictions([table_path], "test", include_leaked=False)
        return _build_row(name, runs, seeds[0].hard_labels, compute_metric_distributions(seeds))

    _pool_folds(output_directory, folds)
    fold_rows = [
        compute_row(f"Fold {fold}", run.predictions_path, [run])
        for fold, run in enumerate(folds, 1)
    ]
    pooled_row = compute_row("Out of fold", output_directory / PREDICTIONS_FILE, folds)
    caption = (
        f"{len(folds)}-fold cross-validation. The first row pools the out-of-fold predictions. The "
        "95% confidence intervals (in parentheses) reflect the sampling of cases, but not the "
        "variation between training runs."
    )
    return ResultTable([pooled_row, *fold_rows], caption)


def _format_ablation_caption(split: str, seed_count: int, has_leaked_rows: bool) -> str:
    seeds = f"averaged over {seed_count} seeds" if seed_count > 1 else "of one seed"
    return (
        f"{'Test' if split == 'test' else 'Validation'} metrics {seeds}, excluding leaked images"
        f"{' unless stated otherwise' if has_leaked_rows else ''}. The 95% confidence intervals "
        f"(in parentheses) reflect the sampling of cases{' and' if seed_count > 1 else ', but not'}"
        " the variation between seeds. Rows that were evaluated on the same images as the first "
        "row have paired differences from it, which are not adjusted for multiple comparisons."
    )


def _compute_paired_rows(
    runs_by_row: RunsByRow, split: str, include_leaked: bool
) -> list[ResultRow]:
    """Returns the rows, with differences from the first where the labels and groups are equal."""
    rows = []
    reference: tuple[LabeledPredictions, Mapping[str, MetricDistribution]] | None = None
    for name, runs in runs_by_row.items():
        paths = [run.predictions_path if split == "test" else run.validation_path for run in runs]
        seeds = _read_seed_predictions(paths, split, include_leaked)
        labeled, distributions = seeds[0].hard_labels, compute_metric_distributions(seeds)
        row = _build_row(name, runs, labeled, distributions)
        if reference is None:
            reference = labeled, distributions
        elif (labeled.labels, labeled.groups) == (reference[0].labels, reference[0].groups):
            differences = {
                metric: distributions[metric].estimate_difference(reference_distribution)
                for metric, reference_distribution in reference[1].items()
            }
            row = replace(row, differences=differences)
        rows.append(row)
    return rows


def _read_seed_predictions(
    table_paths: Sequence[Path], split: str, include_leaked: bool
) -> list[ModelPredictions]:
    """Reads one table per seed. An image that is leaked for any seed is excluded for all."""
    tables = [PredictionTable.from_path(path) for path in table_paths]
    first, first_directory = tables[0], table_paths[0].parent
    for table in tables:
        if table.labels != first.labels:
            raise UserError(
                f"{first_directory} and {table.source.parent} were evaluated on different {split} "
                "images, so their metrics cannot be averaged. Pass --out with a new directory."
            )
    excluded = set() if include_leaked else {x for table in tables for x in table.leaked_paths}
    labels = {path: label for path, label in first.labels.items() if path not in excluded}
    if not labels:
        raise UserError(f"All {split} images of {first_directory} are leaked. Use another split.")
    return [table.to_model_predictions(labels, first.groups) for table in tables]


def _pool_folds(output_directory: Path, folds: Sequence[RunDirectory]) -> None:
    """Concatenates the folds' prediction tables, cell by cell, and adds `group` and `fold`."""
    rows, leaked_paths = [], []
    for fold, run in enumerate(folds, 1):
        table = PredictionTable.from_path(run.path)
        leaked_paths += sorted(table.leaked_paths)
        for row in read_csv(run.predictions_path):
            rows.append(row | {"group": table.groups[row["path"]], "fold": str(fold)})
    path_counts = Counter(row["path"] for row in rows)
    if repeated := [path for path, count in path_counts.items() if count > 1]:
        raise UserError(
            f"The folds in {folds[0].path.parent} come from different splits of the dataset: "
            f"several test folds share {format_count(len(repeated), 'image')}, such as "
            f"{repeated[0]}. Pass --out with a new directory."
        )
    write_csv(output_directory / PREDICTIONS_FILE, list(rows[0]), (list(x.values()) for x in rows))
    write_csv(output_directory / LEAKED_IMAGES_FILE, ["path"], ([path] for path in leaked_paths))


def _build_row(
    name: str,
    runs: Sequence[RunDirectory],
    labeled: LabeledPredictions,
    distributions: Mapping[str, MetricDistribution],
) -> ResultRow:
    architecture = runs[0].read_model_metadata().architecture
    if (present_count := len(set(labeled.labels))) < len(labeled.classes):
        name += f" ({present_count} of {len(labeled.classes)} classes)"
    return ResultRow(
        name=name,
        images=len(labeled),
        scores={metric: x.estimate_mean() for metric, x in distributions.items()},
        differences={},
        parameters=count_parameters(architecture),
        flops=count_forward_flops(architecture),
        seconds=float(np.mean([run.compute_training_seconds() for run in runs])),
    )

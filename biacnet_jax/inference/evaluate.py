"""`biacnet evaluate`: computes a trained model's metrics on its test split or on external data."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import DataConfig, ExplainConfig
from biacnet_jax.data.audit.shortcuts import audit_shortcuts
from biacnet_jax.data.decoding.images import (
    UnreadableImageError,
    raise_if_unreadable,
    read_images_in_parallel,
)
from biacnet_jax.data.examples import Example
from biacnet_jax.data.image_metadata import IMAGE_METADATA_DTYPE, read_image_with_metadata
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.tables.subgroup_columns import read_subgroup_columns
from biacnet_jax.errors import UserError, format_count, format_list
from biacnet_jax.inference.classifier import load
from biacnet_jax.inference.evaluation_data import (
    EvaluationData,
    group_by_content,
    load_external_data,
    load_test_data,
)
from biacnet_jax.inference.leakage import find_unseen_images
from biacnet_jax.inference.outputs import check_results_replaceable, get_leaked_paths, write_results
from biacnet_jax.inference.predictor import Pixels, Predictor
from biacnet_jax.metrics.leak_causes import add_leak_causes
from biacnet_jax.reporting.context import ReportContext
from biacnet_jax.runtime import devices
from biacnet_jax.tasks.evaluation import MetricsDict, SubgroupColumns, compute_split_metrics
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)


@with_default_logging
def evaluate(
    model: PathLike,
    data: PathLike | DataConfig | None = None,
    out: PathLike | None = None,
    precision: str = "float32",
    *,
    by: str | Sequence[str] = (),
    table: PathLike | None = None,
    flips: bool = False,
    explain: ExplainConfig | None = None,
) -> dict[str, MetricsDict]:
    """Computes a model's metrics with confidence intervals, and checks the data for leakage.

    Args:
        model: A run directory or a model directory.
        data: An external dataset, as a path or as a `DataConfig` with `path` and `labels`. Its test
            split is evaluated, or else its validation split, or else all of it. By default, the
            run's own test split is evaluated.
        out: The directory for `metrics.json`, `predictions.csv` and the report. By default, nothing
            is written.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        by: One or more columns of the label table. Each adds the metrics of its subgroups.
        table: The table that has the columns of `by`, if the label table does not.
        flips: Whether to average the logits of each image and its three flips (test-time
            augmentation).
        explain: The settings of the report's heatmaps. By default, those of the run.

    Returns:
        The content of `metrics.json`. `test` has the metrics of all images. If the model has seen
        some of them, `test_unseen` has the metrics of the others.

    Raises:
        UserError: If the model or an image cannot be read, if there is neither `data` nor a test
            split, if the data has a class that the model lacks, or if `out` is a run directory, is
            inside the data or contains modified results.
    """
    predictor = load(model, precision, flips)
    return evaluate_predictor(predictor, data, out, by=by, table=table, explain=explain)


def evaluate_predictor(
    predictor: Predictor,
    data: PathLike | DataConfig | None = None,
    out: PathLike | None = None,
    *,
    by: str | Sequence[str] = (),
    table: PathLike | None = None,
    explain: ExplainConfig | None = None,
) -> dict[str, MetricsDict]:
    """Runs `evaluate` for any `Predictor`."""
    devices.log_device(predictor.precision)
    _warn_about_unfinished_runs(predictor)
    source = _resolve_data_config(predictor, data)
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        _check_output_directory(output_directory, source)
    explain = _resolve_explain_config(predictor, explain)

    if data is None and predictor.run:
        selected = load_test_data(predictor.run)
    else:
        selected = load_external_data(source, predictor.runs)
    examples = selected.examples
    _check_labels(predictor, examples)
    subgroups = _read_subgroups(selected, source, [by] if isinstance(by, str) else by, table)

    logger.info(f"Evaluating on {selected.description}: {format_count(len(examples), 'image')}")
    predictions, image_metadata = _predict_examples(predictor, examples)
    unseen = find_unseen_images(predictor, selected, image_metadata)
    if selected.is_external:
        examples = group_by_content(examples, image_metadata)
    labeled = LabeledPredictions.from_examples(examples, predictions)
    metrics = compute_split_metrics("test", labeled, unseen.by_all_runs, subgroups)
    add_leak_causes(metrics, "test", unseen.by_own_runs, is_external=selected.is_external)

    if output_directory:
        shortcuts = audit_shortcuts(examples, image_metadata, "scored images")
        context = replace(_create_report_context(predictor, selected, source), shortcuts=shortcuts)
        leaked = get_leaked_paths(examples, unseen.by_all_runs)
        write_results(
            output_directory, context, metrics, predictor, examples, predictions, leaked, explain
        )
    return metrics


def _warn_about_unfinished_runs(predictor: Predictor) -> None:
    for run in predictor.runs:
        if not run.is_finished():
            logger.warning(
                f"The run in {run.path} is unfinished. Its last saved model is used, uncalibrated."
            )


def _resolve_data_config(predictor: Predictor, data: PathLike | DataConfig | None) -> DataConfig:
    if data is not None:
        return data if isinstance(data, DataConfig) else DataConfig(path=str(data))
    if not predictor.run:
        raise UserError(
            f"The model {predictor.name} has no run directory of its own, so it has no test split. "
            "Pass --data with a directory that has one subdirectory of images per class."
        )
    return predictor.run.read_config().data


def _resolve_explain_config(predictor: Predictor, config: ExplainConfig | None) -> ExplainConfig:
    if config is None:
        config = predictor.run.read_config().explain if predictor.run else ExplainConfig()
    predictor.get_explainer(config)  # Rejects an unsupported method before the images are read.
    return config


def _check_output_directory(output_directory: Path, source: DataConfig) -> None:
    source.check_output_outside_data(output_directory)
    if RunDirectory(output_directory).exists():
        raise UserError(
            f"{output_directory} is a run directory, whose results are never overwritten. "
            "Pass --out with another directory."
        )
    check_results_replaceable(output_directory)


def _check_labels(predictor: Predictor, examples: Sequence[Example]) -> None:
    if unknown := predictor.task.find_unknown_labels(example.label for example in examples):
        raise UserError(
            "The data has classes that the model does not have. Rename or remove them:"
            f"{format_list(unknown)}\nThe model's classes:{format_list(predictor.classes)}"
        )


def _read_subgroups(
    data: EvaluationData, source: DataConfig, column_names: Sequence[str], table: PathLike | None
) -> SubgroupColumns:
    if table:
        source = replace(source, labels=str(table), file_column=None)
    if not column_names:
        return {}
    files, paths = [x.file for x in data.dataset], [x.path for x in data.examples]
    return read_subgroup_columns(source, column_names, files, paths)


def _predict_examples(
    predictor: Predictor, examples: Sequence[Example]
) -> tuple[Predictions, np.ndarray]:
    """Returns the predictions and the image metadata, from one pass over the files."""
    preprocessing, files = predictor.preprocessing, [example.file for example in examples]
    metadata_rows: list[np.ndarray] = []
    failures: list[UnreadableImageError] = []

    def read_file(file: FileEntry) -> tuple[Pixels, np.ndarray]:
        image, metadata = read_image_with_metadata(file, preprocessing.scaling)
        return preprocessing.resize_image(image), metadata

    def read_pixels() -> Iterator[Pixels]:
        results = read_images_in_parallel(read_file, files, failures, "Evaluating")
        for _, (pixels, metadata) in results:
            if not failures:  # After a failure, reading continues only to list all failures.
                metadata_rows.append(metadata)
                yield pixels

    predictions = predictor.predict_pixels(read_pixels())
    raise_if_unreadable(failures)
    return predictions, np.array(metadata_rows, IMAGE_METADATA_DTYPE)


def _create_report_context(
    predictor: Predictor, data: EvaluationData, source: DataConfig
) -> ReportContext:
    title = predictor.name
    if data.is_external:
        title += f" on {Path(source.path or source.dataset).name}"
    return ReportContext(
        title,
        data.description,
        predictor.description,
        predictor.run,
        predictor.precision,
        predictor.flips,
    )

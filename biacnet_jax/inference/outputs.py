"""Writes the results of an evaluation: the metrics, the tables and the report."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from biacnet_jax.artifacts.file_names import (
    GROUPS_FILE,
    LEAKED_IMAGES_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
)
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import ExplainConfig
from biacnet_jax.data.examples import Example
from biacnet_jax.inference.prediction_table import write_predictions
from biacnet_jax.inference.predictor import Predictor
from biacnet_jax.output_directories import RESULTS, check_replaceable, stage_outputs
from biacnet_jax.reporting.context import ReportContext
from biacnet_jax.reporting.gallery import build_gallery
from biacnet_jax.reporting.page import write_report
from biacnet_jax.tasks.evaluation import MetricsDict
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.csv_files import write_csv
from biacnet_jax.utils.files import write_json

# `compare` reads the tables together, so these files must always be of one evaluation.
_RESULT_FILES = (METRICS_FILE, PREDICTIONS_FILE, LEAKED_IMAGES_FILE, GROUPS_FILE, REPORT_FILE)


def check_results_replaceable(output_directory: Path) -> None:
    """Raises `UserError` if `write_results` would keep a result file that the user has modified."""
    check_replaceable(output_directory, RESULTS, _RESULT_FILES)


def get_leaked_paths(examples: Sequence[Example], unseen: Sequence[bool]) -> set[str]:
    return {x.path for x, is_unseen in zip(examples, unseen, strict=True) if not is_unseen}


def write_results(
    output_directory: Path,
    context: ReportContext,
    metrics: Mapping[str, MetricsDict],
    predictor: Predictor,
    examples: Sequence[Example],
    predictions: Predictions,
    leaked_paths: Set[str],
    explain: ExplainConfig,
) -> None:
    """Replaces the earlier results in `output_directory`, except files that the user modified."""
    is_run = RunDirectory(output_directory).exists()
    labeled = LabeledPredictions.from_examples(examples, predictions)
    with stage_outputs(output_directory, RESULTS) as staging_directory:
        if leaked_paths:
            leaked_rows = ([path] for path in sorted(leaked_paths))
            write_csv(staging_directory / LEAKED_IMAGES_FILE, ["path"], leaked_rows)
        # With a withheld test split, validation predictions would be mistaken for the test split's.
        if "withheld_images" not in metrics.get("val", {}):
            write_predictions(staging_directory / PREDICTIONS_FILE, examples, predictions)
        if labeled.group_count < len(labeled) and not is_run:  # A run has its groups in splits.csv.
            group_rows = ([x.path, x.group] for x in examples)
            write_csv(staging_directory / GROUPS_FILE, ["path", "group"], group_rows)

        gallery = None
        if explain.images and (explainer := predictor.get_explainer(explain)):
            gallery = build_gallery(labeled, examples, explain, predictor.preprocessing, explainer)
            gallery.save_samples(staging_directory)
        unseen = [example.path not in leaked_paths for example in examples]
        write_report(staging_directory, context, metrics, labeled, unseen, gallery)
        write_json(staging_directory / METRICS_FILE, metrics)

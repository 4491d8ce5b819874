"""The end of a run: calibration on the validation split, one test evaluation, and the report."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

from biacnet_jax.artifacts.model_directory import write_metadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config
from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.data.audit.shortcuts import audit_training_data
from biacnet_jax.data.examples import Split
from biacnet_jax.data.splits import get_unseen_group_mask
from biacnet_jax.inference.classifier import Classifier, load
from biacnet_jax.inference.leakage import find_unseen_by_ancestors
from biacnet_jax.inference.outputs import get_leaked_paths, write_results
from biacnet_jax.inference.prediction_table import write_predictions
from biacnet_jax.metrics.leak_causes import add_leak_causes
from biacnet_jax.reporting.context import ReportContext
from biacnet_jax.runtime import distributed
from biacnet_jax.tasks.evaluation import MetricsDict, compute_split_metrics
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.frozen_features import FrozenFeatures, create_frozen_features
from biacnet_jax.training.signals import allow_interrupt
from biacnet_jax.training.writer import RunWriter

_SplitPredictions = Mapping[Split, LabeledPredictions]


def calibrate_and_test(
    run: RunDirectory,
    dataset: SplitDataset,
    classifier: Classifier,
    config: Config,
    resolved: ResolvedConfig,
    writer: RunWriter,
    features: FrozenFeatures | None = None,
) -> dict[str, MetricsDict]:
    """Evaluates the best model in float32, as `predict` will run it, while `writer` stores it."""
    validation = (features or dataset).predict_split(classifier, "val")
    train_targets = dataset.targets[dataset.get_indices("train")]
    calibration = validation.task.fit_calibration(validation, train_targets, resolved)
    classifier.description = replace(classifier.description, calibration=calibration)

    splits: dict[Split, LabeledPredictions] = {"val": validation.apply_calibration(calibration)}
    if config.train.evaluate_test and dataset.get_examples("test"):
        splits["test"] = _predict_test_split(features or dataset, classifier)
    metrics, leaked_paths = _compute_metrics(run, dataset, splits)
    writer.wait_for_model()
    with distributed.synchronize_processes():
        if distributed.is_primary_process():
            write_metadata(run.model_directory, classifier.description)
            _write_outputs(run, dataset, classifier, config, splits, metrics, leaked_paths)
    writer.wait_for_all()
    return metrics


def evaluate_withheld_test(
    run: RunDirectory, dataset: SplitDataset, config: Config
) -> dict[str, MetricsDict]:
    """Adds the test results to a finished run. Its model and calibration do not change."""
    with allow_interrupt():
        classifier = load(run.model_directory)
        resolved, metadata = run.read_resolved_config(config), run.read_model_metadata()
        if features := create_frozen_features(dataset, metadata, resolved, classifier.weights):
            features.fill_cache()
    source = features or dataset
    splits: dict[Split, LabeledPredictions] = {"val": source.predict_split(classifier, "val")}
    splits["test"] = _predict_test_split(source, classifier)
    metrics, leaked_paths = _compute_metrics(run, dataset, splits)
    with distributed.synchronize_processes():
        if distributed.is_primary_process():
            _write_outputs(run, dataset, classifier, config, splits, metrics, leaked_paths)
    return metrics


def _predict_test_split(
    source: SplitDataset | FrozenFeatures, classifier: Classifier
) -> LabeledPredictions:
    # With several processes, none may stop before the all-gather of the logits.
    with nullcontext() if distributed.is_multiprocess() else allow_interrupt():
        return source.predict_split(classifier, "test")


def _compute_metrics(
    run: RunDirectory, dataset: SplitDataset, splits: _SplitPredictions
) -> tuple[dict[str, MetricsDict], set[str]]:
    """Returns the content of `metrics.json`, and the paths of the leaked images."""
    metrics, leaked_paths = dict[str, MetricsDict](), set[str]()
    for split, labeled in splits.items():
        examples = dataset.get_examples(split)
        image_metadata = dataset.cache.metadata[dataset.get_indices(split)]
        unseen_by_run = get_unseen_group_mask(dataset.examples, split)
        unseen = find_unseen_by_ancestors(run, examples, image_metadata, unseen_by_run, split)
        leaked_paths |= get_leaked_paths(examples, unseen)
        metrics |= compute_split_metrics(split, labeled, unseen)
        add_leak_causes(metrics, split, unseen_by_run)
    if "test" not in splits and (test_examples := dataset.get_examples("test")):
        metrics["val"]["withheld_images"] = len(test_examples)
    return metrics, leaked_paths


def _write_outputs(
    run: RunDirectory,
    dataset: SplitDataset,
    classifier: Classifier,
    config: Config,
    splits: _SplitPredictions,
    metrics: Mapping[str, MetricsDict],
    leaked_paths: set[str],
) -> None:
    """The report covers the test split if that was evaluated, and otherwise validation."""
    split: Split = "test" if "test" in splits else "val"
    context = ReportContext(
        run.path.resolve().name,
        "the test set" if split == "test" else "the validation set",
        classifier.description,
        run,
        shortcuts=audit_training_data(dataset.examples, dataset.cache.metadata),
    )
    examples, predictions = dataset.get_examples(split), splits[split].predictions
    run.update_settings({"train.evaluate_test": config.train.evaluate_test})
    write_predictions(run.validation_path, dataset.get_examples("val"), splits["val"].predictions)
    write_results(
        run.path, context, metrics, classifier, examples, predictions, leaked_paths, config.explain
    )

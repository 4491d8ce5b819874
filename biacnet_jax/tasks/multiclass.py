"""Multiclass classification: each image has exactly one of K unordered classes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Float, Int

from biacnet_jax.metrics import classification_report
from biacnet_jax.metrics.classification import HEADLINE_METRICS, ClassificationMetrics
from biacnet_jax.metrics.classification_intervals import resample_metrics
from biacnet_jax.metrics.significance import COMPARISON_METRICS, MetricDistribution
from biacnet_jax.metrics.temperature_scaling import fit_temperature_scaling
from biacnet_jax.tasks.base import BatchMixup, Task
from biacnet_jax.tasks.predictions import Calibration, Predictions

if TYPE_CHECKING:
    from jaxtyping import Array

    from biacnet_jax.config.resolved import ResolvedConfig
    from biacnet_jax.tasks.labeled_predictions import LabeledPredictions

ClassIndices = Int[np.ndarray, " N"]


class MulticlassTask(Task):
    """Softmax with cross-entropy. A target is a class index. `Task` documents the methods."""

    selection_metric = "macro_f1"
    selection_metric_title = "macro-F1"

    @classmethod
    def from_labels(cls, labels: Iterable[str]) -> Self:
        return cls(tuple(sorted(set(labels))))

    def find_unknown_labels(self, labels: Iterable[str]) -> list[str]:
        return sorted(set(labels) - set(self.classes))

    def encode_labels(self, labels: Sequence[str]) -> ClassIndices:
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_name[label] for label in labels], np.int32)

    def decode_targets(self, targets: ClassIndices) -> list[str]:
        return [self.classes[index] for index in targets]

    def get_strata(self, targets: ClassIndices) -> ClassIndices:
        return targets

    def compute_class_weights(self, targets: ClassIndices, power: float) -> Float[np.ndarray, " K"]:
        """Returns (N / n_k)^γ, where γ is `power`."""
        return ((len(targets) / self._count_classes(targets)) ** power).astype(np.float32)

    def compute_loss_targets(
        self, targets: Int[Array, " B"], class_weights: Float[Array, " K"], mixup: BatchMixup
    ) -> Float[Array, "B K"]:
        """Returns class-weighted (Eq. 4) or mixed (Eq. 5) one-hot rows, whose total is 1."""
        import jax

        one_hot = jax.nn.one_hot(targets, len(class_weights))
        weights = jax.numpy.where(
            mixup.is_active, mixup.blend_batch(one_hot), one_hot * class_weights
        )
        return weights / weights.sum()

    def compute_loss(
        self, logits: Float[Array, "B K"], loss_targets: Float[Array, "B K"]
    ) -> Float[Array, ""]:
        """Returns the softmax cross-entropy. The sum is a mean, as a batch's targets sum to 1."""
        import jax

        return -(loss_targets * jax.nn.log_softmax(logits)).sum()

    def apply_activation(self, logits: Float[Array, "B K"]) -> Float[Array, "B K"]:
        import jax

        return jax.nn.softmax(logits)

    def compute_log_probabilities(
        self, logits: Float[np.ndarray, "N K"]
    ) -> Float[np.ndarray, "N K"]:
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)  # Eq. 16

    def apply_decision_rule(self, predictions: Predictions) -> ClassIndices:
        """Applies `argmax_logits`, which ignores the calibration's offsets.

        This preserves the sensitivity for rare classes that class-balanced training gave the model.
        """
        return predictions.logits.argmax(1)

    def aggregate_predictions(
        self, predictions: Predictions, group_indices: Int[np.ndarray, " N"]
    ) -> Predictions:
        """Predicts the class with the largest mean probability without the offsets."""

        def compute_log_sums(calibration: Calibration) -> Float[np.ndarray, "G K"]:
            log_sums = np.full((group_indices.max(initial=-1) + 1, len(self.classes)), -np.inf)
            log_probabilities = replace(predictions, calibration=calibration).log_probabilities
            np.logaddexp.at(log_sums, group_indices, log_probabilities)
            return log_sums

        calibration = predictions.calibration
        y_pred = compute_log_sums(Calibration(calibration.temperature)).argmax(1)
        # The softmax normalizes the sums to means.
        return Predictions(self, compute_log_sums(calibration), fixed_indices=y_pred)

    def fit_calibration(
        self, validation: LabeledPredictions, train_targets: ClassIndices, config: ResolvedConfig
    ) -> Calibration:
        """Calibrates to the class prevalence of the training and validation splits combined."""
        train_counts = self._count_classes(train_targets)
        prevalence = _normalize(train_counts + self._count_classes(validation.y_true))
        temperature, offsets = fit_temperature_scaling(
            validation.y_true,
            validation.predictions.logits,
            prevalence=prevalence,
            training_prior=compute_training_prior(train_counts, config),
            group_count=validation.group_count,
        )
        return Calibration(temperature, tuple(offsets.tolist()), tuple(prevalence.tolist()))

    def compute_validation_metrics(self, labeled: LabeledPredictions) -> dict[str, float | None]:
        """Averages macro-F1 over the classes in `labeled`. It is undefined for a single class.

        With absent classes counted as 0, or with a single class, the best epoch would be one that
        never predicts the absent classes.
        """
        estimates = create_classification_metrics(labeled).compute_point_estimates()
        class_f1 = estimates["class_f1"][~np.isnan(estimates["class_f1"])]
        estimates["macro_f1"] = np.asarray(class_f1.mean() if len(class_f1) > 1 else np.nan)
        return {"loss": float(estimates["loss"])} | {
            name: classification_report.to_json_number(estimates[name]) for name in HEADLINE_METRICS
        }

    def compute_metrics(self, labeled: LabeledPredictions) -> dict[str, Any]:
        if not len(labeled):
            return {"n": 0} | dict.fromkeys(HEADLINE_METRICS)
        metrics = create_classification_metrics(labeled)
        return classification_report.compute_report(metrics, self.classes)

    def compute_baseline_metrics(self, labeled: LabeledPredictions) -> dict[str, Any]:
        """Predicts the majority class, with each class's prevalence as its probability."""
        counts = self._count_classes(labeled.y_true)
        logits = np.tile(np.log(np.maximum(counts, 1e-12)), (len(labeled), 1))
        baseline = replace(labeled, predictions=Predictions(self, logits))
        report = classification_report.compute_baseline_report(
            create_classification_metrics(baseline)
        )
        return {"class": self.classes[counts.argmax()]} | report

    def compute_calibration_metrics(self, labeled: LabeledPredictions) -> dict[str, float]:
        metrics = create_classification_metrics(labeled)
        return classification_report.compute_calibration_report(metrics)

    def compute_metric_distributions(
        self, seeds: Sequence[LabeledPredictions]
    ) -> dict[str, MetricDistribution]:
        seed_metrics = [create_classification_metrics(seed) for seed in seeds]
        estimates = [metrics.compute_point_estimates() for metrics in seed_metrics]
        resamples = [resample_metrics(metrics) for metrics in seed_metrics]
        return {
            name: MetricDistribution.from_seeds(values, [seed[name] for seed in resamples])
            for name in COMPARISON_METRICS
            if np.isfinite(values := np.array([seed[name] for seed in estimates])).all()
        }

    def _count_classes(self, targets: ClassIndices) -> Int[np.ndarray, " K"]:
        return np.bincount(targets, minlength=len(self.classes))


def create_classification_metrics(labeled: LabeledPredictions) -> ClassificationMetrics:
    return ClassificationMetrics(
        labeled.y_true, labeled.y_pred, labeled.predictions.log_probabilities, labeled.group_indices
    )


def compute_training_prior(
    class_counts: Int[np.ndarray, " K"], config: ResolvedConfig
) -> Float[np.ndarray, " K"]:
    """Returns each class's expected fraction of the loss, after sampling and class weights."""
    train, augment = config.train, config.augment
    sampled = class_counts ** (1.0 - (train.balance or train.sampler_power or 0))
    weighted = sampled / class_counts**train.class_weight_power
    # Class weights do not apply to mixed batches.
    mixed_fraction = augment.enabled * (augment.mixup + augment.cutmix)
    return mixed_fraction * _normalize(sampled) + (1 - mixed_fraction) * _normalize(weighted)


def _normalize(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum()

"""Multiclass metrics and their confidence intervals, as the JSON values of `metrics.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from biacnet_jax.metrics.calibration import compute_calibration_curve, compute_class_calibration
from biacnet_jax.metrics.classification import CLASS_PREFIX, ClassificationMetrics, MetricValues
from biacnet_jax.metrics.classification_intervals import resample_baseline, resample_metrics
from biacnet_jax.metrics.confidence_intervals import Resamples

_CLASS_METRICS = {
    "sensitivity": "class_recall",
    "recall": "class_recall",
    "specificity": "class_specificity",
    "precision": "class_precision",
    "f1": "class_f1",
    "auroc": "class_auroc",
    "average_precision": "class_average_precision",
}
"""Maps a key of `per_class` to its name in `MetricValues`."""


def compute_report(metrics: ClassificationMetrics, classes: Sequence[str]) -> dict[str, Any]:
    """Returns every metric, overall and for each class in `y_true` or `y_pred`."""
    estimates = metrics.compute_point_estimates()
    intervals = _compute_intervals(estimates, resample_metrics(metrics))
    actual, predicted = metrics.actual.sum(1), metrics.predicted.sum(1)
    calibration = compute_class_calibration(metrics.y_true, np.exp(metrics.log_probabilities))

    def build_class_report(index: int) -> dict[str, Any]:
        return {
            "n": int(actual[index]),
            "predicted": int(predicted[index]),
            "prevalence": float(calibration.prevalence[index]),
            "mean_probability": float(calibration.mean_probability[index]),
            "ece": float(calibration.ece[index]),
            **_serialize_estimates(
                {key: estimates[name][index] for key, name in _CLASS_METRICS.items()},
                {key: intervals[name][:, index] for key, name in _CLASS_METRICS.items()},
            ),
        }

    return {
        "n": len(metrics.y_true),
        "groups": metrics.group_count,
        **_compute_calibration_errors(metrics),
        **_serialize_estimates(_select_overall_metrics(estimates), intervals),
        "per_class": {
            classes[index]: build_class_report(index)
            for index in np.flatnonzero(actual + predicted).tolist()
        },
    }


def compute_baseline_report(metrics: ClassificationMetrics) -> dict[str, Any]:
    """Returns the overall metrics of a prediction that is the same for every image."""
    estimates = metrics.compute_point_estimates()
    intervals = _compute_intervals(estimates, resample_baseline(metrics))
    return _serialize_estimates(_select_overall_metrics(estimates), intervals)


def compute_calibration_report(metrics: ClassificationMetrics) -> dict[str, float]:
    """Returns the metrics that calibration aims to lower, without intervals."""
    estimates = metrics.compute_point_estimates()
    scoring_rules = {name: float(estimates[name]) for name in ("brier", "loss")}
    return _compute_calibration_errors(metrics) | scoring_rules


def to_json_number(value: np.ndarray) -> float | None:
    """Returns the scalar `value` as a float, or None for NaN, which JSON lacks."""
    return None if np.isnan(value) else float(value)


def _compute_calibration_errors(metrics: ClassificationMetrics) -> dict[str, float]:
    y_true, y_pred = metrics.y_true, metrics.y_pred
    probabilities = np.exp(metrics.log_probabilities)
    confidences = probabilities[np.arange(len(y_pred)), y_pred]
    class_ece = compute_class_calibration(y_true, probabilities).ece
    return {
        "ece": compute_calibration_curve(y_true == y_pred, confidences).ece,
        "classwise_ece": float(class_ece[np.union1d(y_true, y_pred)].mean()),
    }


def _compute_intervals(estimates: MetricValues, resamples: Mapping[str, Resamples]) -> MetricValues:
    return {name: resamples[name].compute_interval(estimates[name]) for name in resamples}


def _select_overall_metrics(values: MetricValues) -> MetricValues:
    return {name: value for name, value in values.items() if not name.startswith(CLASS_PREFIX)}


def _serialize_estimates(estimates: MetricValues, intervals: MetricValues) -> dict[str, Any]:
    return {name: to_json_number(value) for name, value in estimates.items()} | {
        "intervals": {
            name: None if np.isnan(value + intervals[name]).any() else intervals[name].tolist()
            for name, value in estimates.items()
        }
    }

"""The bootstrap distributions from which each multiclass metric's confidence interval is taken.

`confidence_intervals` resamples the groups, and adds a pseudo-group to each resample. Here that
pseudo-group has the true and the predicted class that shift the metric most.
"""

from itertools import product

import numpy as np
from jaxtyping import Float

from biacnet_jax.metrics.bootstrap_corrections import (
    compute_standard_error_factor,
    estimate_average_precision,
    widen_by_bias,
)
from biacnet_jax.metrics.classification import (
    CLASS_PREFIX,
    BootstrapWeights,
    ClassCounts,
    ClassificationMetrics,
    MetricValues,
)
from biacnet_jax.metrics.confidence_intervals import (
    Resamples,
    add_pseudo_group,
    compute_pseudo_counts,
    resample_statistics,
)

ClassResamples = Float[np.ndarray, "K R"]

_RANGES: dict[str, tuple[float, float]] = {"mcc": (-1, 1), "brier": (0, 2), "loss": (0, np.inf)}
"""Every other metric lies in [0, 1]."""
_CONSTANT_FOR_BASELINE = ("balanced_accuracy", "macro_recall", "mcc", "auroc", "average_precision")


def resample_metrics(metrics: ClassificationMetrics) -> dict[str, Resamples]:
    values, counts = _resample_with_counts(metrics)
    class_sizes = metrics.actual.toarray()
    positives = compute_pseudo_counts(class_sizes)
    negatives = compute_pseudo_counts(class_sizes.sum(0) - class_sizes)
    resamples = _add_pseudo_group_to_overall_metrics(metrics, values, counts)
    resamples |= _add_pseudo_group_to_class_metrics(values, counts, positives, negatives)
    biases = _estimate_biases(metrics, values)

    # A pseudo-group within one rare class can outweigh one that is distributed over all classes.
    resamples["mcc"] = _compute_envelope(
        resamples["mcc"], _add_pseudo_group_to_mcc(counts, positives)
    )
    for name, (class_metric, weights) in _get_class_averages(counts).items():
        value, fractions = values[name], weights / weights.sum(0)
        # The pseudo-group shifts the average by d_k through class k. The bound moves by max(d_k).
        # For precisions it moves by sqrt(Σ d_k²): the bootstrap underestimates their error in every
        # small class at once.
        norm_order = 2 if name in ("macro_precision", "average_precision") else np.inf
        decrease, increase = (
            np.linalg.norm(np.nan_to_num(bound - values[class_metric]) * fractions, norm_order, 0)
            for bound in resamples[class_metric]
        )
        shifted = Resamples(value - decrease, value + increase)
        low, high = _compute_envelope(resamples[name], shifted)
        factor = compute_standard_error_factor(class_sizes, fractions.mean(1))
        inflation = (factor - 1) * (value - value.mean())
        resamples[name] = widen_by_bias(Resamples(low + inflation, high + inflation), biases[name])
    name = "class_average_precision"
    resamples[name] = widen_by_bias(resamples[name], biases[name][:, None])

    # Metrics that are always equal get equal intervals.
    resamples["weighted_recall"] = resamples["accuracy"]
    present_class_count = len(metrics.rank_counts)
    if present_class_count == metrics.class_count == 2:
        resamples["auroc"] = Resamples(*(bound[0] for bound in resamples["class_auroc"]))
    if present_class_count == 1:  # Without negatives, any model's average precision is 1.
        resamples["average_precision"] = Resamples(*np.full((2, 1), np.nan))
    return resamples


def resample_baseline(metrics: ClassificationMetrics) -> dict[str, Resamples]:
    """Resamples a constant prediction, whose overall metrics vary only with the prevalences."""
    resamples = _add_pseudo_group_to_overall_metrics(metrics, *_resample_with_counts(metrics))
    estimates = metrics.compute_point_estimates()
    return resamples | {
        name: Resamples(*np.full((2, 1), estimates[name])) for name in _CONSTANT_FOR_BASELINE
    }


def _resample_with_counts(metrics: ClassificationMetrics) -> tuple[MetricValues, ClassCounts]:
    def compute_statistics(weights: BootstrapWeights) -> MetricValues:
        counts = metrics.compute_counts(weights)
        return metrics(weights, counts) | {"counts": np.stack(counts)}

    values = resample_statistics(compute_statistics, metrics.group_count)
    counts = ClassCounts(*values.pop("counts"))
    # Rounding can take a weighted ratio slightly outside its range.
    return {name: value.clip(*_RANGES.get(name, (0, 1))) for name, value in values.items()}, counts


def _estimate_biases(metrics: ClassificationMetrics, values: MetricValues) -> MetricValues:
    """Returns the bias of the resamples' mean: the estimate's bias, which resampling doubles."""
    precisions = np.full(metrics.class_count, np.nan)
    for index in metrics.rank_counts:
        precisions[index] = estimate_average_precision(
            metrics.y_true == index, metrics.log_probabilities[:, index], metrics.group_indices
        )
    estimates = metrics.compute_point_estimates()
    return {name: 2 * (values[name].mean(-1) - estimates[name]) for name in estimates} | {
        "average_precision": values["average_precision"].mean() - np.nanmean(precisions),
        "class_average_precision": values["class_average_precision"].mean(1) - precisions,
    }


def _add_pseudo_group_to_overall_metrics(
    metrics: ClassificationMetrics, values: MetricValues, counts: ClassCounts
) -> dict[str, Resamples]:
    """Adds a pseudo-group with the sample's class distribution."""
    group_sizes = metrics.actual.sum(0)
    total, pseudo_counts = counts.actual.sum(0), compute_pseudo_counts(group_sizes)
    # The loss is unbounded. A misclassified pseudo-group has the mean loss of the second most
    # probable class, or the largest mean loss of any group if that is higher.
    second_log_probabilities = np.sort(metrics.log_probabilities)[:, -2:].min(1)
    max_loss = max(-second_log_probabilities.mean(), (metrics.losses / group_sizes).max())
    ranges = _RANGES | {"loss": (0, max_loss)}
    return {
        name: Resamples(
            *(add_pseudo_group(value, total, pseudo_counts, x) for x in ranges.get(name, (0, 1)))
        )
        for name, value in values.items()
        if not name.startswith(CLASS_PREFIX)
    }


def _add_pseudo_group_to_class_metrics(
    values: MetricValues, counts: ClassCounts, positives: ClassResamples, negatives: ClassResamples
) -> dict[str, Resamples]:
    """Adds a pseudo-group of `positives` images in each class, or `negatives` images outside it."""
    actual, predicted, _ = counts
    actual_negatives, errors = actual.sum(0) - actual, np.maximum(positives, negatives)
    # Each metric's denominator, and what a misclassified and a correct pseudo-group add to it.
    ratios = {
        "class_recall": (actual, positives, positives),
        "class_specificity": (actual_negatives, negatives, negatives),
        "class_precision": (predicted, negatives, positives),
        "class_f1": (actual + predicted, errors, 2 * positives),
        "class_average_precision": (actual, errors, positives),
    }
    resamples = {
        name: Resamples(
            add_pseudo_group(values[name], denominator, misclassified, 0),
            add_pseudo_group(values[name], denominator, correct, 1),
        )
        for name, (denominator, misclassified, correct) in ratios.items()
    }
    # A false negative ranks among the negatives, not below them all: its AUROC is 0.5 lower.
    auroc = values["class_auroc"]
    fraction = np.maximum(
        positives / (actual + positives), negatives / (actual_negatives + negatives)
    )
    resamples["class_auroc"] = Resamples(
        auroc - fraction * np.minimum(auroc, 0.5), auroc + fraction * np.minimum(1 - auroc, 0.5)
    )
    return resamples


def _add_pseudo_group_to_mcc(counts: ClassCounts, positives: ClassResamples) -> Resamples:
    """Tries the pseudo-group in each cell of the two most frequent classes' confusion matrix."""
    class_indices = np.argsort(-(counts.actual + counts.predicted).sum(1))[:2]
    candidates = []
    for true_index, predicted_index in product(class_indices, repeat=2):
        candidate, pseudo_counts = ClassCounts(*(x.copy() for x in counts)), positives[true_index]
        candidate.actual[true_index] += pseudo_counts
        candidate.predicted[predicted_index] += pseudo_counts
        candidate.true_positives[true_index] += pseudo_counts * (true_index == predicted_index)
        candidates.append(candidate.compute_mcc())
    return Resamples(np.min(candidates, 0), np.max(candidates, 0))


def _get_class_averages(counts: ClassCounts) -> dict[str, tuple[str, ClassResamples]]:
    """Maps each average over classes to its per-class metric and the classes' weights."""
    is_true, is_true_or_predicted = counts.actual > 0, counts.actual + counts.predicted > 0
    return {
        "balanced_accuracy": ("class_recall", is_true),
        "auroc": ("class_auroc", is_true),
        "average_precision": ("class_average_precision", is_true),
        "macro_precision": ("class_precision", is_true_or_predicted),
        "macro_recall": ("class_recall", is_true_or_predicted),
        "macro_f1": ("class_f1", is_true_or_predicted),
        "weighted_precision": ("class_precision", counts.actual),
        "weighted_f1": ("class_f1", counts.actual),
    }


def _compute_envelope(first: Resamples, second: Resamples) -> Resamples:
    return Resamples(np.minimum(first.low, second.low), np.maximum(first.high, second.high))

"""Multiclass metrics (Eq. 19–22) as scikit-learn defines them, vectorized over resamples."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

BootstrapWeights = Float[np.ndarray, "G R"]
"""The positive weight of each group in each resample."""
MetricValues = dict[str, np.ndarray]
"""Arrays of shape (R,), or (K, R) if the name starts with `class_`. NaN means undefined."""

CLASS_PREFIX = "class_"
HEADLINE_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "macro_precision",
    "macro_recall",
    "macro_f1",
    "auroc",
)


class ClassCounts(NamedTuple):
    """Each class's weighted count of true, predicted and correctly predicted images."""

    actual: Float[np.ndarray, "K R"]
    predicted: Float[np.ndarray, "K R"]
    true_positives: Float[np.ndarray, "K R"]

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_mcc(self) -> Float[np.ndarray, " R"]:
        """Returns the Matthews correlation: 0 if only one class is true, or only one predicted."""
        actual, predicted = (counts / counts.sum(0) for counts in (self.actual, self.predicted))
        covariance = self.true_positives.sum(0) / self.actual.sum(0) - (actual * predicted).sum(0)
        variances = (1 - (actual**2).sum(0)) * (1 - (predicted**2).sum(0))
        return np.where(variances > 0, covariance / np.sqrt(variances), 0).clip(-1, 1)


class ClassificationMetrics:
    """Computes every metric of a set of predictions, under any weighting of its groups.

    Each metric is a function of counts, and each count is the product of a sparse matrix, built
    once, and the weights.

    Balanced accuracy, AUROC and average precision are one-vs-rest means over the classes in
    `y_true`. The macro averages also include classes that occur only in `y_pred`, and count an
    undefined ratio as 0.
    """

    def __init__(
        self,
        y_true: Int[np.ndarray, " N"],
        y_pred: Int[np.ndarray, " N"],
        log_probabilities: Float[np.ndarray, "N K"],
        group_indices: Int[np.ndarray, " N"],
    ) -> None:
        """Every group index up to the largest must occur in `group_indices`."""
        self.y_true, self.y_pred, self.log_probabilities = y_true, y_pred, log_probabilities
        self.group_indices, self.group_count = group_indices, int(group_indices.max()) + 1
        self.class_count = class_count = log_probabilities.shape[1]
        self.actual = self._count_by_group(y_true, class_count)
        self.predicted = self._count_by_group(y_pred, class_count)
        self.true_positives = self._count_by_group(y_true, class_count, y_pred == y_true)
        losses = -log_probabilities[np.arange(len(y_true)), y_true]
        squared_errors = ((np.exp(log_probabilities) - np.eye(class_count)[y_true]) ** 2).sum(1)
        self.losses = np.bincount(group_indices, losses)
        self.squared_errors = np.bincount(group_indices, squared_errors)
        self.rank_counts = {
            index: self._count_by_rank(y_true == index, log_probabilities[:, index])
            for index in np.unique(y_true)
        }

    def compute_counts(self, weights: BootstrapWeights) -> ClassCounts:
        return ClassCounts(
            self.actual @ weights, self.predicted @ weights, self.true_positives @ weights
        )

    @np.errstate(invalid="ignore", divide="ignore")
    def __call__(
        self, weights: BootstrapWeights, counts: ClassCounts | None = None
    ) -> MetricValues:
        """Returns every metric in each resample. `counts` is `compute_counts(weights)` if known."""
        actual, predicted, true_positives = counts = counts or self.compute_counts(weights)
        total = actual.sum(0)
        ratios = {
            "precision": true_positives / predicted,  # Eq. 20
            "recall": true_positives / actual,  # Eq. 21
            "f1": 2 * true_positives / (actual + predicted),  # Eq. 22
        }
        auroc, average_precision = np.full((2, *actual.shape), np.nan)
        for index, (positives, negatives) in self.rank_counts.items():
            auroc[index], average_precision[index] = _compute_roc_auc_and_average_precision(
                positives @ weights, negatives @ weights
            )

        values = {
            "accuracy": true_positives.sum(0) / total,  # Eq. 19
            "balanced_accuracy": _average_defined_classes(ratios["recall"]),
        }
        for average, class_weights in (("macro", actual + predicted > 0), ("weighted", actual)):
            for name, ratio in ratios.items():
                weighted_sum = (np.nan_to_num(ratio) * class_weights).sum(0)
                values[f"{average}_{name}"] = weighted_sum / class_weights.sum(0)
        return values | {
            "mcc": counts.compute_mcc(),
            "auroc": _average_defined_classes(auroc),
            "average_precision": _average_defined_classes(average_precision),
            "brier": self.squared_errors @ weights / total,
            "loss": self.losses @ weights / total,
            "class_recall": ratios["recall"],
            "class_specificity": 1 - (predicted - true_positives) / (total - actual),
            "class_precision": np.nan_to_num(ratios["precision"]),
            "class_f1": np.where(actual > 0, ratios["f1"], np.nan),
            "class_auroc": auroc,
            "class_average_precision": average_precision,
        }

    def compute_point_estimates(self) -> MetricValues:
        """Returns every metric with unit weights, without the resample axis."""
        values = self(np.ones((self.group_count, 1)))
        return {name: value[..., 0] for name, value in values.items()}

    def _count_by_group(
        self,
        bin_indices: Int[np.ndarray, " N"],
        bin_count: int,
        mask: np.ndarray | slice = slice(None),
    ) -> "scipy.sparse.csr_array":
        """Returns the (`bin_count`, G) counts of the images in `mask`, by bin and group."""
        indices = bin_indices[mask], self.group_indices[mask]
        shape = bin_count, self.group_count
        return scipy.sparse.csr_array((np.ones(len(indices[0])), indices), shape)

    def _count_by_rank(
        self, is_positive: Bool[np.ndarray, " N"], scores: Float[np.ndarray, " N"]
    ) -> "tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]":
        """Counts each group's images relative to the T distinct scores of the positives.

        Returns:
            The positives at each score, of shape (T, G), and the negatives below, at, between and
            above the scores, of shape (2T + 1, G).
        """
        thresholds = np.unique(scores[is_positive])
        left, right = (thresholds.searchsorted(scores, side) for side in ("left", "right"))
        return (
            self._count_by_group(left, len(thresholds), is_positive),
            self._count_by_group(left + right, 2 * len(thresholds) + 1, ~is_positive),
        )


def compute_confusion_matrix(
    y_true: Int[np.ndarray, " N"], y_pred: Int[np.ndarray, " N"], class_count: int
) -> Int[np.ndarray, "K K"]:
    """Returns image counts, with true classes in rows and predicted classes in columns."""
    matrix = np.zeros((class_count, class_count), int)
    np.add.at(matrix, (y_true, y_pred), 1)
    return matrix


def compute_threshold_counts(
    is_positive: Bool[np.ndarray, " N"], scores: Float[np.ndarray, " N"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true and the false positives at each distinct score, from the highest."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(ranks, is_positive).cumsum(), np.bincount(ranks, ~is_positive).cumsum()


def _compute_roc_auc_and_average_precision(
    positives: Float[np.ndarray, "T R"], negatives: Float[np.ndarray, "2*T+1 R"]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns AUROC, in which a tie counts half, and average precision."""
    positive_count, negative_count = positives.sum(0), negatives.sum(0)
    negatives_below, negatives_tied = negatives.cumsum(0)[:-1:2], negatives[1::2]
    true_positives = positives[::-1].cumsum(0)[::-1]
    predicted_positives = true_positives + negative_count - negatives_below
    precision = true_positives / np.maximum(predicted_positives, np.finfo(float).tiny)
    concordant_pairs = (positives * (negatives_below + negatives_tied / 2)).sum(0)
    return (
        concordant_pairs / (positive_count * negative_count),
        (positives * precision).sum(0) / positive_count,
    )


def _average_defined_classes(values: Float[np.ndarray, "K R"]) -> Float[np.ndarray, " R"]:
    return np.nansum(values, 0) / np.isfinite(values).sum(0)

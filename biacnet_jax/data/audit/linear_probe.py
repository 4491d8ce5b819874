"""A cross-validated linear probe, and a significance test of its balanced accuracy."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import solve

from biacnet_jax.data.audit.shortcut_features import ShortcutFeatures

FOLD_COUNT = 5
_RIDGE_PENALTY = 3.0
# The first limit is for all numeric columns together, the second for each categorical column.
_MAX_THRESHOLD_COUNT, _MAX_CATEGORY_COUNT = 180, 128

Indices = Int[np.ndarray, " N"]


def encode_features(features: ShortcutFeatures) -> Float[np.ndarray, "N D"]:
    """Returns the non-constant indicators of quantile thresholds and of frequent categories."""
    threshold_count = min(_MAX_THRESHOLD_COUNT // features.numeric.shape[1], 31)
    quantiles = np.linspace(0, 1, threshold_count + 2)[1:-1]
    blocks = [
        column[:, None] > np.unique(np.quantile(column, quantiles, method="lower"))
        for column in features.numeric.T
    ]
    for column in features.categorical.values():
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        blocks.append(codes[:, None] == np.argsort(-counts, kind="stable")[:_MAX_CATEGORY_COUNT])
    indicators = np.hstack(blocks)
    return indicators[:, np.ptp(indicators.view(np.uint8), axis=0) > 0].astype(np.float32)


def assign_folds(labels: Indices, groups: Indices, rng: np.random.RandomState) -> Indices:
    """Returns the fold of each image in a stratified group k-fold split."""
    group_labels = labels[np.unique(groups, return_index=True)[1]]
    order = np.lexsort((rng.permutation(len(group_labels)), group_labels))
    return np.argsort(order)[groups] % FOLD_COUNT


def predict_out_of_fold(
    inputs: Float[np.ndarray, "N D"], labels: Indices, folds: Indices, *, balanced: bool
) -> Float[np.ndarray, "N K"]:
    """Fits ridge regressions on one-hot labels. If `balanced`, classes have equal total weight."""
    class_count = labels.max() + 1
    inputs = np.hstack([np.ones((len(inputs), 1), np.float32), inputs])
    penalty = np.diag([0, *[_RIDGE_PENALTY] * (inputs.shape[1] - 1)])  # Not on the intercept.
    scores = np.empty((len(labels), class_count), np.float32)
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        train_inputs, train_labels = inputs[~is_held_out], labels[~is_held_out]
        weights = np.ones(len(train_labels), np.float32)
        if balanced:
            weights *= len(weights) / class_count / np.bincount(train_labels)[train_labels]
        sqrt_weights = np.sqrt(weights)[:, None]
        scaled = train_inputs * sqrt_weights
        targets = (train_labels[:, None] == np.arange(class_count)) * sqrt_weights
        coefficients = solve(scaled.T @ scaled + penalty, scaled.T @ targets, assume_a="sym")
        scores[is_held_out] = inputs[is_held_out] @ coefficients
    return scores


def compute_balanced_accuracy_and_z_score(
    labels: Indices | Bool[np.ndarray, " N"],
    predictions: Indices | Bool[np.ndarray, " N"],
    groups: Indices,
) -> tuple[float, float]:
    """Returns the balanced accuracy, and its z-score above 1/K with groups as independent units."""
    counts = np.bincount(labels)
    labels, class_count = labels.astype(int), len(counts)
    weights = 1 / (class_count * counts[labels])
    # The probability that each image is predicted correctly if predictions ignore the label.
    null_probabilities = np.bincount(predictions, weights, class_count)[labels]
    correct = predictions == labels
    excess = np.bincount(groups, weights * (correct - null_probabilities))
    # The empirical variance alone is too small when a rare class has no error in the sample.
    stratum_ids = np.unique(groups * class_count + labels, return_inverse=True)[1]
    null_variances = (null_probabilities * (1 - null_probabilities)).clip(0)
    null_deviations = np.bincount(stratum_ids, weights * np.sqrt(null_variances))
    variance = max(excess @ excess, null_deviations @ null_deviations, 1e-12)
    return float(weights @ correct), float(excess.sum() / np.sqrt(variance))

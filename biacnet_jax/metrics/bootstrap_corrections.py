"""Corrections of the bootstrap for small classes.

A mean over many small classes averages out their sampling noise but not their bias, so one
pseudo-group does not compensate for it.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from biacnet_jax.metrics.confidence_intervals import Resamples


def compute_standard_error_factor(
    class_sizes: Float[np.ndarray, "K G"], class_weights: Float[np.ndarray, " K"]
) -> float:
    """Returns the factor by which the resamples understate a class average's standard error.

    Over n groups, the Bayesian bootstrap's variance is (n - 1) / (n + 1) of the unbiased estimate.
    """
    is_present = class_sizes.any(1)
    sizes = class_sizes[is_present]
    effective_counts = np.maximum(sizes.sum(1) ** 2 / (sizes**2).sum(1), 2)
    variances = class_weights[is_present] ** 2 / effective_counts
    shrinkage = (effective_counts - 1) / (effective_counts + 1)
    return float(np.average(shrinkage, weights=variances) ** -0.5)


def widen_by_bias(resamples: Resamples, bias: np.ndarray) -> Resamples:
    """Lowers `low` by a positive `bias`, or raises `high` by a negative one, within [0, 1]."""
    low, high = resamples.low - np.maximum(bias, 0), resamples.high - np.minimum(bias, 0)
    return Resamples(low.clip(0, 1), high.clip(0, 1))


def estimate_average_precision(
    is_positive: Bool[np.ndarray, " N"],
    scores: Float[np.ndarray, " N"],
    group_indices: Int[np.ndarray, " N"],
) -> float:
    """Returns average precision, with each positive's own group left out of its precision.

    The standard estimate counts each positive toward its own precision. With 5 positives that can
    add 0.1, of which a bootstrap detects about a quarter.
    """
    ranks = np.unique(-scores, return_inverse=True)[1]
    is_outside_top_group = group_indices != group_indices[ranks.argmin()]
    if not is_outside_top_group.any():
        return float(is_positive.mean())
    # A threshold that only the top group reaches is lowered to the next group's score.
    thresholds = np.maximum(ranks[is_positive], ranks[is_outside_top_group].min())
    offsets = group_indices * len(ranks)  # `offsets + ranks` sorts by group, then by rank.

    def count_in_other_groups(mask: np.ndarray | slice) -> np.ndarray:
        keys, starts = np.sort((offsets + ranks)[mask]), offsets[is_positive]
        own_counts = keys.searchsorted(starts + thresholds, "right") - keys.searchsorted(starts)
        return np.sort(ranks[mask]).searchsorted(thresholds, "right") - own_counts

    return float(np.mean(count_in_other_groups(is_positive) / count_in_other_groups(slice(None))))

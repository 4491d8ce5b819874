"""Confidence intervals over training seeds, and paired comparisons of models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from biacnet_jax.metrics.confidence_intervals import RESAMPLE_COUNT, TAIL_PROBABILITY, Resamples

COMPARISON_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auroc")


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval.

    Attributes:
        value: The point estimate.
        low: The lower bound.
        high: The upper bound.
    """

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class MetricDistribution:
    """One metric in [0, 1] of one configuration, over training seeds and resamples.

    Attributes:
        values: The point estimate of each seed.
        resamples: The mean over the seeds in each resample. The same groups always get the same
            weights, so the resamples of two distributions are paired.
    """

    values: Float[np.ndarray, " S"]
    resamples: Resamples

    @classmethod
    def from_seeds(cls, values: Float[np.ndarray, " S"], resamples: Sequence[Resamples]) -> Self:
        return cls(values, Resamples(*np.mean(resamples, 0)))

    def estimate_mean(self) -> Estimate:
        """Returns the mean over the seeds. Without seed variance, the interval is one run's."""
        value = float(self.values.mean())
        lower_margin, upper_margin = _compute_margins(
            value, self.resamples, [self], TAIL_PROBABILITY
        )
        return Estimate(value, max(value - lower_margin, 0.0), min(value + upper_margin, 1.0))

    def estimate_difference(self, other: Self, comparison_count: int = 1) -> Estimate:
        """Returns `self` minus `other`, Bonferroni-corrected for `comparison_count` comparisons.

        One model classifies the pseudo-group correctly and the other does not, so two models that
        agree on every image still get an interval of positive width.
        """
        value = float(self.values.mean() - other.values.mean())
        first, second = self.resamples, other.resamples
        differences = Resamples(first.low - second.high, first.high - second.low)
        lower_margin, upper_margin = _compute_margins(
            value, differences, [self, other], TAIL_PROBABILITY / comparison_count
        )
        return Estimate(value, max(value - lower_margin, -1.0), min(value + upper_margin, 1.0))


def compute_mcnemar_p_value(
    is_first_correct: Bool[np.ndarray, " N"],
    is_second_correct: Bool[np.ndarray, " N"],
    group_indices: Int[np.ndarray, " N"],
) -> float:
    """Returns the two-sided p-value of an exact permutation test of equal accuracy.

    The two models are swapped per group. With one image per group this is McNemar's exact test,
    which would otherwise treat the images of one lesion as independent.
    """
    image_differences = is_first_correct.astype(int) - is_second_correct
    differences = np.bincount(group_indices, image_differences).astype(int)
    # The null distribution of the sum of those magnitudes that favor the first model.
    probabilities = np.ones(1)
    for magnitude in abs(differences[differences != 0]):
        probabilities = (
            np.pad(probabilities, (0, magnitude)) + np.pad(probabilities, (magnitude, 0))
        ) / 2
    statistics = 2 * np.arange(len(probabilities)) - abs(differences).sum()
    return min(float(probabilities[abs(statistics) >= abs(differences.sum())].sum()), 1.0)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def _compute_margins(
    value: float,
    resamples: Resamples,
    distributions: Sequence[MetricDistribution],
    tail_probability: float,
) -> list[float]:
    """Returns the distances from `value` to the lower and the upper confidence bound.

    Each bound of the bootstrap interval implies a variance, to which the variance between seeds is
    added. The margins use Student's t with Welch–Satterthwaite degrees of freedom.
    """
    # A tail beyond the most extreme resample is extrapolated as that of a normal distribution.
    resolved_tail = max(tail_probability, 1 / (RESAMPLE_COUNT + 1))
    bounds = resamples.compute_interval(value, resolved_tail)
    variances = ((bounds - value) / scipy.special.ndtri(resolved_tail)) ** 2
    seed_terms = [
        (distribution.values.var(ddof=1) / seed_count, seed_count - 1)
        for distribution in distributions
        if (seed_count := len(distribution.values)) > 1
    ]
    variances += sum(variance for variance, _ in seed_terms)
    denominator = sum(variance**2 / degrees for variance, degrees in seed_terms)
    degrees_of_freedom = variances**2 / denominator if denominator else np.inf
    quantiles = scipy.special.stdtrit(degrees_of_freedom, 1 - tail_probability)
    return (quantiles * np.sqrt(variances)).tolist()

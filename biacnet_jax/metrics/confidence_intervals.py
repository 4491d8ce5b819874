"""95% confidence intervals, from a Bayesian bootstrap of the groups with one pseudo-group.

A bootstrap cannot produce an error that the sample lacks, as is common with a rare class or few
groups. Each resample therefore gets one more group: a misclassified one for the lower bound, and a
correctly classified one for the upper bound. For a proportion of independent images the two
distributions are Beta(x, n - x + 1) and Beta(x + 1, n - x), which is the Clopper–Pearson interval.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from biacnet_jax.metrics.classification import BootstrapWeights, MetricValues

RESAMPLE_COUNT = 2000
TAIL_PROBABILITY = 0.025
_GROUPS_PER_CHUNK, _MAX_CHUNK_COUNT = 200, 20


class Resamples(NamedTuple):
    """A statistic in each resample, along the last axis, with the pseudo-group at each extreme."""

    low: np.ndarray
    high: np.ndarray

    def compute_interval(
        self, estimate: ArrayLike, tail_probability: float = TAIL_PROBABILITY
    ) -> Float[np.ndarray, "2 ..."]:
        """Returns the percentile interval, extended if necessary to contain `estimate`."""
        low = np.quantile(self.low, tail_probability, axis=-1, method="weibull")
        high = np.quantile(self.high, 1 - tail_probability, axis=-1, method="weibull")
        return np.array([np.minimum(low, estimate), np.maximum(high, estimate)])


def resample_statistics(
    compute_statistics: Callable[[BootstrapWeights], MetricValues], group_count: int
) -> MetricValues:
    """Returns the statistics of each resample, along the last axis.

    The weights depend on `group_count` alone, so the resamples of two models are paired.
    """
    rng = np.random.default_rng(0)
    chunk_count = min(1 + group_count // _GROUPS_PER_CHUNK, _MAX_CHUNK_COUNT)  # Limits the memory.
    chunks = [
        compute_statistics(rng.standard_exponential((group_count, len(indices))))
        for indices in np.array_split(np.arange(RESAMPLE_COUNT), chunk_count)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks], -1) for name in chunks[0]}


def compute_pseudo_counts(counts: Float[np.ndarray, "... G"]) -> Float[np.ndarray, "... R"]:
    """Returns the pseudo-group's weighted image count in each resample, from the groups' `counts`.

    Its size is the size-weighted mean group size, since large groups dominate the variance. Its
    weights are evenly spaced quantiles of the exponential distribution, to reduce sampling noise.
    """
    group_size = np.maximum((counts**2).sum(-1) / np.maximum(counts.sum(-1), 1), 1)
    weights = -np.log((np.arange(RESAMPLE_COUNT) + 0.5) / RESAMPLE_COUNT)
    return np.multiply.outer(group_size, weights)


def add_pseudo_group(
    means: np.ndarray, counts: np.ndarray, pseudo_counts: np.ndarray, pseudo_value: float
) -> np.ndarray:
    """Returns `means` over `counts` images, with `pseudo_counts` images of `pseudo_value` added."""
    return means + (pseudo_value - means) * (pseudo_counts / (counts + pseudo_counts))


def compute_mean_intervals(
    group_sums: Float[np.ndarray, "M G"], group_sizes: Float[np.ndarray, " G"]
) -> Float[np.ndarray, "2 M"]:
    """Returns the intervals of the means over all images of M measures that lie in [0, 1]."""
    totals = resample_statistics(
        lambda weights: {"sum": group_sums @ weights, "count": group_sizes @ weights},
        len(group_sizes),
    )
    means, pseudo_counts = totals["sum"] / totals["count"], compute_pseudo_counts(group_sizes)
    low, high = (add_pseudo_group(means, totals["count"], pseudo_counts, bound) for bound in (0, 1))
    return Resamples(low, high).compute_interval(group_sums.sum(1) / group_sizes.sum())

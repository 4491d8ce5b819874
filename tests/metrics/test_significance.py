import itertools

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from biacnet_jax.metrics.confidence_intervals import Resamples
from biacnet_jax.metrics.significance import (
    MetricDistribution,
    apply_holm_correction,
    compute_mcnemar_p_value,
)
from tests.helpers import make_labeled_predictions


def compute_accuracy_distribution(is_correct):
    logits = np.eye(2)[1 - np.array(is_correct, int)]
    labeled = make_labeled_predictions("a" * len(is_correct), logits, "ab")
    return labeled.task.compute_metric_distributions([labeled])["accuracy"]


def simulate_equal_models(rng, model_count, group_count=80):
    """Returns `is_correct` by model, and the groups. Errors correlate by group and model."""
    groups = np.repeat(np.arange(group_count), rng.integers(1, 6, group_count))
    margins = 1 + rng.normal(size=group_count) + rng.normal(size=(model_count, group_count))
    return margins[:, groups] + 0.3 * rng.normal(size=(model_count, len(groups))) > 0, groups


@pytest.mark.parametrize("seed", range(5))
def test_mcnemar_and_holm_match_statsmodels_and_scipy(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.random((2, 40 * seed + 12)) < [[0.8], [0.7]]
    table = stats.contingency.crosstab(first, second, levels=([False, True],) * 2).count
    p_value = compute_mcnemar_p_value(first, second, np.arange(len(first)))
    assert p_value == pytest.approx(mcnemar(table).pvalue)

    p_values = rng.random(6) ** 3
    expected_p_values = multipletests(p_values, method="holm")[1]
    np.testing.assert_allclose(apply_holm_correction(p_values), expected_p_values)

    is_correct, groups = simulate_equal_models(rng, 2, group_count=10)
    correct_counts = [np.bincount(groups, row) for row in is_correct]
    expected = stats.permutation_test(
        correct_counts, lambda a, b: (a - b).sum(), permutation_type="samples"
    )
    assert compute_mcnemar_p_value(*is_correct, groups) == pytest.approx(expected.pvalue)


def test_difference_interval_is_close_to_paired_t_interval():
    is_correct = np.random.default_rng(0).random((2, 300)) < [[0.8], [0.7]]
    first, second = map(compute_accuracy_distribution, is_correct)
    expected = stats.ttest_rel(*is_correct.astype(float)).confidence_interval()
    assert first.estimate_difference(second)[1:] == pytest.approx(expected, abs=0.008)


def test_difference_interval_from_seed_variance_alone_is_welch_interval():
    values = np.array([[0.70, 0.74, 0.71], [0.65, 0.72, 0.66]])
    first, second = (MetricDistribution(x, Resamples(*np.full((2, 9), x.mean()))) for x in values)
    expected = stats.ttest_ind(*values, equal_var=False).confidence_interval()
    assert first.estimate_difference(second)[1:] == pytest.approx(expected)


def test_difference_interval_of_identical_predictions_has_positive_width():
    distribution = compute_accuracy_distribution(np.arange(50) < 40)
    bound = stats.binomtest(0, 50).proportion_ci().high
    estimate = distribution.estimate_difference(distribution)
    assert estimate == pytest.approx((0, -bound, bound), abs=0.003)


def test_bonferroni_intervals_keep_widening_beyond_resample_resolution():
    is_correct = np.random.default_rng(0).random((2, 300)) < 0.8
    first, second = map(compute_accuracy_distribution, is_correct)
    widths = [np.ptp(first.estimate_difference(second, count)[1:]) for count in (1, 10, 100, 1000)]
    assert (np.diff(widths) > 0.01).all()


@pytest.mark.parametrize("model_count", [2, 4])
def test_familywise_error_rate_is_at_most_5_percent(model_count):
    rng, is_rejected = np.random.default_rng(0), []
    for _ in range(1000):
        is_correct, groups = simulate_equal_models(rng, model_count)
        pairs = itertools.combinations(is_correct, 2)
        p_values = [compute_mcnemar_p_value(first, second, groups) for first, second in pairs]
        is_rejected.append(min(apply_holm_correction(p_values)) < 0.05)
    assert 0.01 < np.mean(is_rejected) <= 0.055

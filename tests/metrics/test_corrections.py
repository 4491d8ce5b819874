import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from biacnet_jax.metrics.bootstrap_corrections import estimate_average_precision


def test_leave_out_average_precision_omits_group_of_each_positive():
    is_positive = np.array([1, 1, 0, 1, 1, 0], bool)
    scores, group_indices = np.array([9, 8, 7, 7, 5, 4]), np.array([0, 0, 1, 2, 1, 3])
    expected = np.mean([1 / 2, 1 / 2, 2 / 3, 3 / 3])
    assert estimate_average_precision(is_positive, scores, group_indices) == pytest.approx(expected)


def test_leave_out_average_precision_matches_sklearn_on_large_sample():
    rng = np.random.default_rng(0)
    is_positive = rng.random(5000) < 0.3
    scores = is_positive + rng.normal(size=5000)
    estimate = estimate_average_precision(is_positive, scores, np.arange(5000))
    assert estimate == pytest.approx(average_precision_score(is_positive, scores), abs=0.002)

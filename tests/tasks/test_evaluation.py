import numpy as np
import pytest

from biacnet_jax.tasks.evaluation import compute_split_metrics
from tests.helpers import make_labeled_predictions


def test_unseen_entry_excludes_leaked_images():
    labeled = make_labeled_predictions("aab", np.eye(2)[[0, 0, 0]], "ab")
    metrics = compute_split_metrics("test", labeled, [False, True, True], {"sex": ["f", "m", "f"]})
    entries = metrics["test"], metrics["test_unseen"]
    assert [entry["accuracy"] for entry in entries] == [2 / 3, 1 / 2]
    assert [entry["by"]["sex"]["f"]["accuracy"] for entry in entries] == [0.5, 0]
    assert list(compute_split_metrics("test", labeled, [True] * 3)) == ["test"]


def test_group_metrics_count_each_group_once_with_mean_probabilities():
    probabilities = [[0.6, 0.4], [0.6, 0.4], [0.1, 0.9], [0.2, 0.8], [0.9, 0.1], [0.1, 0.9]]
    groups = ["p", "p", "p", "q", "mixed", "mixed"]
    labeled = make_labeled_predictions("aaabab", np.log(probabilities), "ab", groups)
    metrics = compute_split_metrics("test", labeled, [True] * 6)["test"]["by_group"]
    assert (metrics["n"], metrics["mixed"], metrics["accuracy"]) == (2, 1, 0.5)
    assert metrics["loss"] == pytest.approx(-np.log([1.3 / 3, 0.8]).mean())

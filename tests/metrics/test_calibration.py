import numpy as np
import pytest
from sklearn.calibration import calibration_curve

from biacnet_jax.metrics.calibration import compute_calibration_curve, compute_class_calibration
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import make_labeled_predictions


def test_ece_weights_each_bin_by_its_image_count():
    is_correct, confidences = np.array([True, True, False, False]), np.array([0.9] * 3 + [0.55])
    expected = 0.75 * (0.9 - 2 / 3) + 0.25 * 0.55
    assert compute_calibration_curve(is_correct, confidences).ece == pytest.approx(expected)


def test_calibration_curve_uses_probability_of_predicted_class():
    labeled = make_labeled_predictions("abbb", np.log([[0.75, 0.25]] * 4), "ab")
    labeled = labeled.apply_calibration(Calibration(offsets=(0, np.log(9))))
    curve = compute_calibration_curve(labeled.is_correct, labeled.predictions.confidences)
    assert (curve.confidence, curve.accuracy) == (pytest.approx([0.25]), pytest.approx([0.25]))
    assert labeled.task.compute_calibration_metrics(labeled)["ece"] == pytest.approx(0)


def test_classwise_ece_detects_prior_shift_that_top_class_ece_misses():
    labels, logits = "a" * 12 + "b" * 7 + "c", np.log([[0.6, 0.1, 0.3]] * 20)
    labeled = make_labeled_predictions(labels, logits, "abc")
    metrics = labeled.task.compute_metrics(labeled)
    assert metrics["ece"] == pytest.approx(0)
    assert metrics["classwise_ece"] == pytest.approx(0.5 / 3)
    values = [metrics["per_class"]["c"][key] for key in ("prevalence", "mean_probability", "ece")]
    assert values == pytest.approx([0.05, 0.3, 0.25])


def test_one_vs_rest_ece_matches_sklearn_calibration_curve():
    rng = np.random.default_rng(0)
    y_true = rng.integers(3, size=300)
    logits = np.eye(3)[y_true] + 2 * rng.normal(size=(300, 3))
    logits[0] = [2000, 0, 0]  # Probabilities of exactly 1 and 0.
    labeled = make_labeled_predictions(np.array(list("abc"))[y_true], logits, "abc")
    ece = compute_class_calibration(y_true, labeled.predictions.probabilities).ece
    for index, probabilities in enumerate(labeled.predictions.probabilities.T):
        observed, predicted = calibration_curve(
            y_true == index, probabilities, n_bins=15, strategy="uniform"
        )
        counts = np.histogram(probabilities, 15, (0, 1))[0]
        expected = np.average(abs(observed - predicted), weights=counts[counts > 0])
        assert ece[index] == pytest.approx(expected)


def test_classwise_ece_averages_over_true_or_predicted_classes():
    labeled = make_labeled_predictions("aab", [[2, 0, 0, 1], [0, 0, 2, 1], [0, 2, 0, 1]], "abcd")
    metrics = labeled.task.compute_metrics(labeled)
    assert list(metrics["per_class"]) == ["a", "b", "c"]
    expected = np.mean([entry["ece"] for entry in metrics["per_class"].values()])
    assert metrics["classwise_ece"] == pytest.approx(expected)

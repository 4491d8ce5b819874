"""Tests `fit_temperature_scaling` through `MulticlassTask.fit_calibration`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from biacnet_jax import Config
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import make_labeled_predictions

TRAIN_COUNTS = np.array([8100, 1600, 300])
TRAIN_TARGETS = np.repeat(range(3), TRAIN_COUNTS)
PREVALENCE = TRAIN_COUNTS / TRAIN_COUNTS.sum()


def fit_calibration(validation, train_targets=TRAIN_TARGETS, balance=None):
    config = resolve_config(Config().override({"train.balance": balance}))
    return validation.task.fit_calibration(validation, train_targets, config)


def simulate_predictions(class_counts, power=0.5, scale=1, seed=0):
    """Simulates a Bayes-optimal model that was trained with weights (1 / class size)^power."""
    y_true = np.repeat(range(3), class_counts)
    features = np.random.default_rng(seed).normal(1.5 * np.eye(3)[y_true])
    logits = scale * (1.5 * features + (1 - power) * np.log(PREVALENCE))
    return make_labeled_predictions(["abc"[index] for index in y_true], logits, "abc")


def compute_prevalence_ratios(calibration, power=0.5, scale=1):
    held_out = simulate_predictions(TRAIN_COUNTS, power, scale, seed=1)
    return held_out.apply_calibration(calibration).predictions.probabilities.mean(0) / PREVALENCE


@pytest.mark.parametrize("scale", [0.4, 3])
@pytest.mark.parametrize("realized_power", [0.3, 1])
def test_fit_recovers_temperature_and_prevalence(scale, realized_power):
    validation = simulate_predictions(TRAIN_COUNTS, realized_power, scale)
    calibration = fit_calibration(validation, balance=1)
    assert calibration.temperature == pytest.approx(scale, rel=0.05)
    ratios = compute_prevalence_ratios(calibration, realized_power, scale)
    assert ratios == pytest.approx(1, abs=0.08)
    assert compute_prevalence_ratios(Calibration(scale), realized_power, scale)[2] > 1.4
    calibrated = validation.apply_calibration(calibration)
    assert calibrated.predictions.labels == validation.predictions.labels


@pytest.mark.parametrize("counts", [(8, 8, 8), (40, 40, 40), (81, 16, 0), (0, 20, 20), (30, 0, 0)])
def test_unrepresentative_validation_split_preserves_prevalence(counts):
    ratios = [
        compute_prevalence_ratios(fit_calibration(simulate_predictions(counts, seed=seed)))
        for seed in range(2, 12)
    ]
    assert np.median(ratios, 0) == pytest.approx(1, abs=0.3)
    assert compute_prevalence_ratios(Calibration())[2] > 2


def test_single_class_validation_split_gives_prior_correction():
    calibration = fit_calibration(simulate_predictions((30, 0, 0)))
    expected = np.log((TRAIN_COUNTS + np.array([30, 0, 0])) / np.sqrt(TRAIN_COUNTS))
    assert calibration.temperature == pytest.approx(1)
    assert log_softmax(calibration.offsets) == pytest.approx(log_softmax(expected))


def test_absent_class_logits_do_not_affect_fit():
    validation = simulate_predictions((81, 16, 0))
    shifted_logits = validation.predictions.logits + np.array([0, 0, 5])
    shifted = make_labeled_predictions(validation.labels, shifted_logits, "abc")
    assert fit_calibration(shifted) == fit_calibration(validation)


def test_few_groups_shrink_offsets():
    logits = np.random.default_rng(0).normal([1, 0], size=(400, 2))
    ungrouped = make_labeled_predictions("ab" * 200, logits, "ab")
    grouped = replace(ungrouped, groups=["first", "second"] * 200)
    ungrouped_range, grouped_range = (
        np.ptp(fit_calibration(labeled, np.arange(2)).offsets) for labeled in (ungrouped, grouped)
    )
    assert grouped_range < ungrouped_range / 4


def test_error_free_validation_split_keeps_confidence_below_one():
    validation = make_labeled_predictions("ab" * 4, np.tile(3 * np.eye(2), (4, 1)), "ab")
    calibrated = validation.apply_calibration(fit_calibration(validation, np.arange(2)))
    assert 0.9 < calibrated.predictions.probabilities.max() < 0.95

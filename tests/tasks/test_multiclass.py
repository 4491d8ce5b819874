import numpy as np
import pytest
from scipy.special import log_softmax

from biacnet_jax import Config
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.augment.mixing import MixupParams, create_identity_mixup
from biacnet_jax.data.batches import create_batch_sampler
from biacnet_jax.tasks.multiclass import MulticlassTask, compute_training_prior
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import make_labeled_predictions

TASK = MulticlassTask(("a", "b", "c"))
TARGETS, CLASS_WEIGHTS = np.array([0, 2, 2, 1]), np.array([1, 2, 5], np.float32)
LOGITS = np.random.default_rng(0).standard_normal((4, 3), np.float32)
LOSSES = -log_softmax(LOGITS, axis=1)
TRAIN_COUNTS = np.array([8100, 1600, 300])
PREVALENCE = TRAIN_COUNTS / TRAIN_COUNTS.sum()


def make_hard_predictions(labels, predicted_labels):
    logits = np.eye(3)[TASK.encode_labels(predicted_labels)]
    return make_labeled_predictions(labels, logits, TASK.classes)


def compute_selection_f1(labels, predicted_labels):
    metrics = TASK.compute_validation_metrics(make_hard_predictions(labels, predicted_labels))
    return metrics[TASK.selection_metric]


def test_weighted_loss_is_normalized_by_batch_weights():
    loss_targets = TASK.compute_loss_targets(TARGETS, CLASS_WEIGHTS, create_identity_mixup(4))
    expected = np.average(LOSSES[range(4), TARGETS], weights=CLASS_WEIGHTS[TARGETS])
    assert TASK.compute_loss(LOGITS, loss_targets) == pytest.approx(expected)


def test_mixed_batch_has_unweighted_soft_label_loss():
    mixup = MixupParams(True, 0.3, np.array([1, 3, 0, 2]))
    loss_targets = TASK.compute_loss_targets(TARGETS, CLASS_WEIGHTS, mixup)
    losses = 0.3 * LOSSES[range(4), TARGETS] + 0.7 * LOSSES[range(4), TARGETS[mixup.permutation]]
    assert TASK.compute_loss(LOGITS, loss_targets) == pytest.approx(losses.mean())


def test_class_weights_are_power_of_inverse_frequency():
    assert TASK.compute_class_weights(TARGETS, 0.5) == pytest.approx(np.sqrt([4, 4, 2]))


def test_selection_f1_averages_over_present_classes():
    assert compute_selection_f1("aaabbb", "aaabbc") == pytest.approx((1 + 0.8) / 2)
    assert compute_selection_f1("aaabbb", "aaabbc") > compute_selection_f1("aaabbb", "aabbba")
    assert compute_selection_f1("aabbcc", "aabbcb") == pytest.approx((1 + 0.8 + 2 / 3) / 3)
    assert compute_selection_f1("aaa", "aaa") is None


def test_baseline_predicts_majority_class():
    baseline = TASK.compute_baseline_metrics(make_hard_predictions("bbbac", "aaaac"))
    assert (baseline["class"], baseline["accuracy"], baseline["mcc"]) == ("b", 0.6, 0)
    assert (baseline["balanced_accuracy"], baseline["auroc"]) == pytest.approx((1 / 3, 0.5))


def test_group_prediction_ignores_calibration_offsets():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.5, 0.5], [0.5, 0.5]])
    labeled = make_labeled_predictions("aabab", np.log(probabilities), "ab", list("yyzxx"))
    groups = labeled.apply_calibration(Calibration(offsets=(0, np.log(9)))).aggregate_groups()
    assert groups.groups == ["y", "z"] and groups.predictions.labels == ["a", "b"]
    assert groups.predictions.probabilities[:, 0] == pytest.approx([(1 / 2 + 2 / 29) / 2, 1 / 37])
    assert groups.select_rows([True, False]).y_pred.tolist() == [0]


@pytest.mark.parametrize(
    ("overrides", "power"),
    [
        ({}, 0.5),
        ({"train.balance": 0}, 0),
        ({"train.balance": 1}, 1),
        ({"train.sampler_power": 0.7}, 0.7),
        ({"train.class_weight_power": 1}, 1),
        ({"train.balance": 0.5, "train.class_weight_power": 0.25}, 0.75),
    ],
)
def test_training_prior_matches_sampler_and_class_weights(overrides, power):
    config = resolve_config(Config().override(overrides))
    expected = PREVALENCE ** (1 - power) / (PREVALENCE ** (1 - power)).sum()
    assert compute_training_prior(TRAIN_COUNTS, config) == pytest.approx(expected)
    targets = np.repeat(range(3), TRAIN_COUNTS)
    sampler = create_batch_sampler(TASK.get_strata(targets), config.train, 200)
    class_weights = TASK.compute_class_weights(targets, config.train.class_weight_power)
    loss_weights = np.bincount(targets[np.concatenate(list(sampler))]) * class_weights
    assert loss_weights / loss_weights.sum() == pytest.approx(expected, abs=0.04)


def test_training_prior_leaves_mixed_batches_unweighted():
    config = Config().override({"train.class_weight_power": 1, "augment.mixup": 0.4})
    prior = compute_training_prior(TRAIN_COUNTS, resolve_config(config))
    assert prior == pytest.approx(0.4 * PREVALENCE + 0.2)

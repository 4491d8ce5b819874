"""The contract of `Task`, checked for every subclass that `biacnet_jax.tasks` imports."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from biacnet_jax import Config
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.augment.mixing import MixupParams, create_identity_mixup
from biacnet_jax.tasks import Task
from biacnet_jax.tasks.evaluation import compute_split_metrics
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Calibration, Predictions

LABELS = list("220110002200")
"""Valid as single labels, as sets of one finding and as grades."""
GROUPS = list("aabccdeeffgh")


def find_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *find_subclasses(child))]


@pytest.fixture(params=find_subclasses(Task), ids=lambda cls: cls.__name__)
def task(request):
    return request.param.from_labels(LABELS)


@pytest.fixture
def logits(task):
    return np.random.default_rng(0).standard_normal((len(LABELS), len(task.classes)), np.float32)


@pytest.fixture
def labeled(task, logits):
    return LabeledPredictions(Predictions(task, logits), LABELS, GROUPS)


def test_task_is_hashable_and_independent_of_label_order(task):
    assert {task} == {type(task).from_labels(reversed(LABELS))}
    assert task != type(task).from_labels([*LABELS, "3"])


def test_decode_targets_inverts_encode_labels(task):
    targets = task.encode_labels(LABELS)
    assert task.decode_targets(targets) == LABELS
    assert task.target_spec == (targets.shape[1:], targets.dtype)


def test_unknown_labels_are_found_and_not_encoded(task):
    assert task.find_unknown_labels([*LABELS, "9", "8", "9"]) == ["8", "9"]
    with pytest.raises(KeyError):
        task.encode_labels(["9"])


def test_strata_are_contiguous_indices(task):
    strata = task.get_strata(task.encode_labels(LABELS))
    assert strata.shape == (len(LABELS),) and np.bincount(strata).all()


def test_class_weights_favor_rare_classes_unless_power_is_zero(task):
    targets = task.encode_labels(LABELS)
    assert task.compute_class_weights(targets, 0).tolist() == [1] * len(task.classes)
    weights = task.compute_class_weights(targets, 1)
    assert weights.dtype == np.float32
    assert weights[task.classes.index("1")] > weights[task.classes.index("0")]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_micro_batch_losses_sum_to_batch_loss(task, logits, is_mixed):
    targets = task.encode_labels(LABELS)
    mixup = MixupParams(is_mixed, 0.3 if is_mixed else 1.0, np.roll(np.arange(len(LABELS)), 1))

    @jax.jit
    def compute_losses(logits, targets, class_weights):
        loss_targets = task.compute_loss_targets(targets, class_weights, mixup)
        slices = slice(None), slice(0, None, 2), slice(1, None, 2)
        return [task.compute_loss(logits[rows], loss_targets[rows]) for rows in slices]

    loss, *partial_losses = compute_losses(logits, targets, task.compute_class_weights(targets, 1))
    assert 0 < loss == pytest.approx(sum(partial_losses))


def test_minimizing_loss_predicts_labels_and_improves_validation_metrics(task, logits, labeled):
    class_weights = task.compute_class_weights(labeled.y_true, 0)

    @jax.jit
    def minimize_loss(logits):
        mixup = create_identity_mixup(len(LABELS))
        loss_targets = task.compute_loss_targets(labeled.y_true, class_weights, mixup)
        compute_gradient = jax.grad(task.compute_loss)
        return jax.lax.fori_loop(
            0, 200, lambda _, x: x - 5 * compute_gradient(x, loss_targets), logits
        )

    predictions = Predictions(task, np.asarray(minimize_loss(logits)))
    assert predictions.labels == LABELS
    before = task.compute_validation_metrics(labeled)
    after = task.compute_validation_metrics(LabeledPredictions(predictions, LABELS, GROUPS))
    assert after["loss"] < before["loss"] and after["accuracy"] == 1
    assert after[task.selection_metric] > before[task.selection_metric]


@pytest.mark.parametrize("scale", [1, 2000])
def test_jax_activation_matches_numpy_probabilities(task, logits, scale):
    calibration = Calibration(1.5, tuple(range(len(task.classes))))
    predictions = Predictions(task, scale * logits, calibration=calibration)
    actual = jax.jit(task.apply_activation)(calibration.scale_logits(predictions.logits))
    np.testing.assert_allclose(actual, predictions.probabilities, atol=1e-6)
    assert np.isfinite(predictions.log_probabilities).all()


def test_aggregated_predictions_have_mean_probabilities(task, labeled):
    predictions, group_indices = labeled.predictions, labeled.group_indices
    expected = [
        predictions.probabilities[group_indices == index].mean(0)
        for index in range(labeled.group_count)
    ]
    actual = task.aggregate_predictions(predictions, group_indices).probabilities
    np.testing.assert_allclose(actual, expected)


def test_fitted_calibration_lowers_loss_and_ignores_previous_calibration(task, logits):
    overconfident = LabeledPredictions(Predictions(task, 20 * logits), LABELS, GROUPS)
    arguments = overconfident.y_true, resolve_config(Config())
    calibration = task.fit_calibration(overconfident, *arguments)
    calibrated = overconfident.apply_calibration(calibration)
    assert task.fit_calibration(calibrated, *arguments) == calibration
    losses = [task.compute_validation_metrics(x)["loss"] for x in (calibrated, overconfident)]
    assert losses[0] < losses[1]


def test_split_metrics_are_json_serializable_with_required_keys(labeled):
    is_unseen, columns = [False] * len(LABELS), {"site": ["x", "y"] * 6}
    metrics = compute_split_metrics("test", labeled, is_unseen, columns)
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert metrics["test"].keys() > {"intervals", "per_class", "baseline", "by_group", "by"}
    assert (metrics["test"]["n"], metrics["test"]["groups"]) == (12, 8)
    assert metrics["test_unseen"]["n"] == 0


def test_single_seed_distribution_matches_reported_metrics(task, labeled):
    metrics, distributions = (
        task.compute_metrics(labeled),
        task.compute_metric_distributions([labeled]),
    )
    assert task.selection_metric in distributions
    for name, distribution in distributions.items():
        expected = (metrics[name], *metrics["intervals"][name])
        assert distribution.estimate_mean() == pytest.approx(expected)


def test_import_loads_neither_jax_nor_scipy_submodules():
    code = "import sys, biacnet_jax.tasks.comparison; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "scipy.optimize", "scipy.sparse", "scipy.special"} & set(modules)

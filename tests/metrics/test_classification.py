import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from biacnet_jax.metrics.classification import compute_confusion_matrix, compute_threshold_counts
from biacnet_jax.metrics.formatting import format_metrics
from biacnet_jax.tasks.multiclass import create_classification_metrics
from tests.helpers import make_labeled_predictions

CLASSES = ("d", "a", "c", "b")


def compute_sklearn_metrics(labeled, sample_weight):
    y_true, y_pred = labeled.y_true, labeled.y_pred
    probabilities, options = labeled.predictions.probabilities, {"sample_weight": sample_weight}
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(y_true, y_pred, **options),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y_true, y_pred, **options),
        "mcc": sklearn_metrics.matthews_corrcoef(y_true, y_pred, **options),
        "loss": sklearn_metrics.log_loss(y_true, probabilities, labels=range(4), **options),
        "brier": sklearn_metrics.brier_score_loss(
            y_true, probabilities, labels=range(4), **options
        ),
    }
    for average in ("macro", "weighted"):
        values = sklearn_metrics.precision_recall_fscore_support(
            y_true, y_pred, average=average, **options
        )
        names = (f"{average}_{name}" for name in ("precision", "recall", "f1"))
        expected |= dict(zip(names, values[:3], strict=True))
    if len(set(y_true)) > 1:
        area_functions = {
            "auroc": sklearn_metrics.roc_auc_score,
            "average_precision": sklearn_metrics.average_precision_score,
        }
        for name, compute_area in area_functions.items():
            expected[name] = np.mean(
                [compute_area(y_true == k, probabilities[:, k], **options) for k in set(y_true)]
            )
    return expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.sampled_from(CLASSES), min_size=1, max_size=30), st.integers(0, 1000))
def test_overall_metrics_match_sklearn_with_and_without_weights(labels, seed):
    rng = np.random.default_rng(seed)
    tied_logits = rng.normal(size=(9, 4))[rng.integers(9, size=len(labels))]
    groups = [str(index) for index in rng.integers(12, size=len(labels))]
    labeled = make_labeled_predictions(labels, tied_logits, CLASSES, groups)
    weights = rng.integers(1, 4, (labeled.group_count, 1)).astype(float)
    resampled = create_classification_metrics(labeled)(weights)
    for actual, sample_weight in (
        (labeled.task.compute_metrics(labeled), None),
        ({name: x[..., 0] for name, x in resampled.items()}, weights[labeled.group_indices, 0]),
    ):
        expected = compute_sklearn_metrics(labeled, sample_weight)
        assert {name: float(actual[name]) for name in expected} == pytest.approx(expected)


def test_per_class_metrics_and_curves_match_sklearn():
    rng = np.random.default_rng(0)
    y_true = rng.integers(4, size=200)
    logits = rng.normal(size=(9, 4))[y_true + rng.integers(6, size=200)]
    labeled = make_labeled_predictions([CLASSES[index] for index in y_true], logits, CLASSES)
    np.testing.assert_array_equal(
        compute_confusion_matrix(y_true, labeled.y_pred, 4),
        sklearn_metrics.confusion_matrix(y_true, labeled.y_pred),
    )
    per_class = labeled.task.compute_metrics(labeled)["per_class"]
    for index, class_name in enumerate(CLASSES):
        is_positive, is_predicted = y_true == index, labeled.y_pred == index
        scores, actual = labeled.predictions.probabilities[:, index], per_class[class_name]
        expected = {
            "sensitivity": sklearn_metrics.recall_score(is_positive, is_predicted),
            "specificity": sklearn_metrics.recall_score(~is_positive, ~is_predicted),
            "precision": sklearn_metrics.precision_score(
                is_positive, is_predicted, zero_division=0
            ),
            "f1": sklearn_metrics.f1_score(is_positive, is_predicted),
            "auroc": sklearn_metrics.roc_auc_score(is_positive, scores),
            "average_precision": sklearn_metrics.average_precision_score(is_positive, scores),
        }
        assert {name: actual[name] for name in expected} == pytest.approx(expected)
        for name in expected:
            assert actual["intervals"][name][0] <= actual[name] <= actual["intervals"][name][1]
        true_positives, false_positives = compute_threshold_counts(is_positive, scores)
        roc_curve = sklearn_metrics.roc_curve(is_positive, scores, drop_intermediate=False)
        np.testing.assert_allclose(
            [false_positives / false_positives[-1], true_positives / true_positives[-1]],
            np.array(roc_curve)[:2, 1:],
        )


def test_unpredicted_and_absent_classes_are_reported():
    labeled = make_labeled_predictions("ab", np.eye(4)[[1, 2]], CLASSES)  # Predicts a and c.
    metrics = labeled.task.compute_metrics(labeled)
    assert metrics["per_class"]["b"]["precision"] == 0
    assert metrics["per_class"]["c"]["recall"] is None
    text = format_metrics({"test": metrics})
    assert "precision 0: b" in text and "recall undefined: c" in text


def test_auroc_is_undefined_for_single_class():
    labeled = make_labeled_predictions("a", np.eye(4)[[1]], CLASSES)
    assert labeled.task.compute_metrics(labeled)["auroc"] is None

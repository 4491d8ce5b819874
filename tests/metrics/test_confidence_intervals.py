import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from benchmarks import interval_coverage
from biacnet_jax.metrics import confidence_intervals
from biacnet_jax.tasks.multiclass import create_classification_metrics
from tests.helpers import make_labeled_predictions

RANGES = {"mcc": (-1, 1), "brier": (0, 2), "loss": (0, np.inf)}
MIN_COVERAGE = 0.92


def compute_metrics(labeled):
    return labeled.task.compute_metrics(labeled)


def compute_accuracy_interval(group_count, error_count, group_size=1):
    y_pred = (np.arange(group_count) < error_count).astype(int).repeat(group_size)
    groups = [str(index // group_size) for index in range(len(y_pred))]
    labeled = make_labeled_predictions("a" * len(y_pred), np.eye(2)[y_pred], "ab", groups)
    return compute_metrics(labeled)["intervals"]["accuracy"]


def make_binary_predictions(true_positives, false_negatives, false_positives, true_negatives):
    """The positive class is `b`."""
    counts = [true_positives, false_negatives, false_positives, true_negatives]
    logits = 6 * np.eye(2)[np.repeat([1, 0, 1, 0], counts)]
    return make_labeled_predictions(np.repeat(list("bbaa"), counts), logits, "ab")


def compute_clopper_pearson(success_count, trial_count):
    return list(binomtest(success_count, trial_count).proportion_ci())


@pytest.mark.parametrize(("sensitivity", "specificity"), [(0.85, 0.995), (0.6, 0.99), (0.95, 0.97)])
def test_every_interval_reaches_coverage_with_5_positives(sensitivity, specificity):
    """The coverage is summed over the possible confusion matrices, so it has no sampling noise."""
    expected_counts = np.array(
        [[5 * sensitivity], [5 - 5 * sensitivity], [100 - 100 * specificity], [100 * specificity]]
    )
    expected = create_classification_metrics(make_binary_predictions(1, 1, 1, 1))(expected_counts)
    coverage = dict.fromkeys(expected, 0)
    for false_negatives, false_positives in np.ndindex(6, 9):
        probability = binom.pmf(
            [false_negatives, false_positives], [5, 100], [1 - sensitivity, 1 - specificity]
        ).prod()
        if probability < 0.002:
            continue
        counts = 5 - false_negatives, false_negatives, false_positives, 100 - false_positives
        metrics = compute_metrics(make_binary_predictions(*counts))
        intervals = metrics["intervals"] | {
            f"class_{name}": x for name, x in metrics["per_class"]["b"]["intervals"].items()
        }
        for name, value in expected.items():
            low, high = intervals[name]
            coverage[name] += probability * (low <= value.flat[-1] <= high)
    assert len(coverage) == 19
    assert {name: value for name, value in coverage.items() if value < MIN_COVERAGE} == {}


@pytest.mark.parametrize(
    "scenario_name",
    ["5 groups, accurate, one label each", "5 positives, 100 negatives, accurate, fixed counts"],
)
def test_group_and_difference_intervals_reach_coverage(scenario_name, monkeypatch):
    monkeypatch.setattr(confidence_intervals, "RESAMPLE_COUNT", 200)
    monkeypatch.setattr(interval_coverage, "_POPULATION_IMAGE_COUNT", 20_000)
    coverage = interval_coverage.measure_coverage(interval_coverage.SCENARIOS[scenario_name], 50)
    assert {"mcc", "auroc of class 1", "macro_f1 difference"} < coverage.keys()
    assert {name: value for name, value in coverage.items() if value < MIN_COVERAGE} == {}


def test_mean_average_precision_interval_reaches_coverage_despite_bias(monkeypatch):
    """With 12 classes of 3 images the estimate is about two standard errors too high."""
    monkeypatch.setattr(confidence_intervals, "RESAMPLE_COUNT", 200)
    rng, scenario = np.random.default_rng(0), interval_coverage.Scenario((3,) * 12, (0.6,) * 12)
    population = create_classification_metrics(scenario.simulate(rng, 300)[0])
    expected = population.compute_point_estimates()["average_precision"]
    intervals = [
        compute_metrics(scenario.simulate(rng)[0])["intervals"]["average_precision"]
        for _ in range(25)
    ]
    assert np.mean([low <= expected <= high for low, high in intervals]) >= MIN_COVERAGE


def test_large_sample_widths_are_close_to_percentile_bootstrap():
    scenario = interval_coverage.Scenario((1400, 600), (0.9, 0.85))
    widths = interval_coverage.measure_relative_widths(scenario)
    assert {name: width for name, width in widths.items() if not 0.9 < width < 1.3} == {}


@pytest.mark.parametrize("error_count", [0, 1, 30, 100])
def test_accuracy_interval_of_independent_images_matches_clopper_pearson(error_count):
    expected = compute_clopper_pearson(100 - error_count, 100)
    assert compute_accuracy_interval(100, error_count) == pytest.approx(expected, abs=0.007)


def test_per_class_proportion_intervals_match_clopper_pearson():
    metrics = compute_metrics(make_binary_predictions(4, 1, 7, 93))
    intervals = metrics["per_class"]["b"]["intervals"]
    for name, counts in {"recall": (4, 5), "precision": (4, 11), "specificity": (93, 100)}.items():
        assert intervals[name] == pytest.approx(compute_clopper_pearson(*counts), abs=0.025)


def test_mean_intervals_match_clopper_pearson_over_groups():
    intervals = confidence_intervals.compute_mean_intervals(
        np.array([[3.0] * 20, [0.0] * 20]), np.full(20, 3)
    )
    expected = [compute_clopper_pearson(20, 20), compute_clopper_pearson(0, 20)]
    np.testing.assert_allclose(intervals.T, expected, atol=0.01)


@pytest.mark.parametrize("error_count", [0, 10])
def test_duplicates_within_group_do_not_narrow_interval(error_count):
    expected = compute_accuracy_interval(40, error_count)
    assert compute_accuracy_interval(40, error_count, group_size=9) == pytest.approx(expected)


def test_constant_baseline_metrics_have_zero_width_intervals():
    labeled = make_labeled_predictions("a" * 30 + "b" * 10, np.zeros((40, 2)), "ab")
    intervals = labeled.task.compute_baseline_metrics(labeled)["intervals"]
    assert intervals["auroc"] == intervals["balanced_accuracy"] == [0.5, 0.5]
    assert intervals["accuracy"] == pytest.approx(compute_clopper_pearson(30, 40), abs=0.015)


@pytest.mark.filterwarnings("error")
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 25), st.integers(1, 4), st.sampled_from([0, 1, 2000]), st.integers(0, 1000))
def test_intervals_are_valid_and_independent_of_row_order(image_count, class_count, scale, seed):
    rng, classes = np.random.default_rng(seed), "abcd"[:class_count]
    labels = rng.choice(list(classes), image_count)
    groups = rng.integers(8, size=image_count).astype(str)
    logits = scale * rng.normal(size=(image_count, class_count))
    metrics, shuffled_metrics = (
        compute_metrics(
            make_labeled_predictions(labels[order], logits[order], classes, list(groups[order]))
        )
        for order in (np.arange(image_count), rng.permutation(image_count))
    )
    json.dumps(metrics, allow_nan=False)
    entries = ([x, *x["per_class"].values()] for x in (metrics, shuffled_metrics))
    for entry, shuffled_entry in zip(*entries, strict=True):
        for name, interval in entry["intervals"].items():
            assert shuffled_entry["intervals"][name] == pytest.approx(interval)
            if interval:
                minimum, maximum = RANGES.get(name, (0, 1))
                assert minimum <= interval[0] <= entry[name] <= interval[1] <= maximum
            else:
                assert entry[name] is None or (name, len(set(labels))) == ("average_precision", 1)

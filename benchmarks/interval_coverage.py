"""How often the 95% intervals contain the population's value, on simulated test sets."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from biacnet_jax.metrics.classification import MetricValues
from biacnet_jax.metrics.significance import COMPARISON_METRICS
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.evaluation import MetricsDict
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.multiclass import create_classification_metrics
from biacnet_jax.tasks.predictions import Predictions

_POPULATION_IMAGE_COUNT = 200_000


@dataclass(frozen=True)
class Scenario:
    group_counts: tuple[int, ...]
    """The number of groups in each class."""
    recalls: tuple[float, ...]
    """Per class. With normal logits, the probability of outranking one other class."""
    has_fixed_counts: bool = True
    """Otherwise `group_counts` are the expected counts."""
    has_confident_errors: bool = False
    """A misclassified image looks like one of the predicted class. Otherwise logits are normal."""
    mean_group_size: float = 1
    """Above 1, sizes are geometrically distributed."""
    correlation: float = 0.8
    """The correlation between the noise of two images in a group."""
    has_mixed_labels: bool = False
    """Each image draws its own label."""
    failure_rate: float = 0
    """The fraction of groups that the first model misclassifies wholly."""

    def simulate(
        self, rng: np.random.Generator, scale: int = 1
    ) -> tuple[LabeledPredictions, LabeledPredictions]:
        """Two models' predictions for `scale` times the groups. The second has more noise."""
        counts = np.array(self.group_counts) * scale
        class_count, group_count, prevalence = len(counts), counts.sum(), counts / counts.sum()
        sizes = rng.geometric(1 / self.mean_group_size, group_count)
        groups = np.repeat(np.arange(group_count), sizes)
        if not self.has_fixed_counts:
            counts = rng.multinomial(group_count, prevalence)
        labels = rng.permutation(np.repeat(np.arange(class_count), counts))[groups]
        if self.has_mixed_labels:
            labels = rng.choice(class_count, len(groups), p=prevalence)

        def sample_noise() -> np.ndarray:
            group_noise = rng.normal(size=(group_count, class_count + 2))[groups]
            image_noise = rng.normal(size=group_noise.shape)
            return (
                np.sqrt(self.correlation) * group_noise
                + np.sqrt(1 - self.correlation) * image_noise
            )

        task = MulticlassTask(tuple(map(str, range(class_count))))
        names = labels.astype(str).tolist(), groups.astype(str).tolist()
        noise = sample_noise()
        has_failed = (rng.random(group_count) < self.failure_rate)[groups]
        first = self._compute_logits(labels, noise)
        first[has_failed] = np.roll(first[has_failed], 1, axis=1)
        second = self._compute_logits(labels, noise + 0.5 * sample_noise())
        return (
            LabeledPredictions(Predictions(task, first), *names),
            LabeledPredictions(Predictions(task, second), *names),
        )

    def _compute_logits(self, labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
        one_hot, margins = np.eye(len(self.recalls)), ndtri(self.recalls)[labels]
        if not self.has_confident_errors:
            return 2 * (np.sqrt(2) * margins[:, None] * one_hot[labels] + noise[:, 2:])
        offsets = 1 + (ndtr(noise[:, 1]) * (len(one_hot) - 1)).astype(int)
        y_pred = (labels + offsets * (noise[:, 0] > margins)) % len(one_hot)
        return 6 * one_hot[y_pred] + 0.5 * noise[:, 2:]


_SEVEN_CLASSES = (120, 40, 25, 10, 5, 5, 3)
SCENARIOS = {
    **{
        f"{count} positives, 100 negatives, {description}": scenario
        for count in (3, 5, 10, 30)
        for description, scenario in {
            "accurate, fixed counts": Scenario(
                (100, count), (0.995, 0.85), has_confident_errors=True
            ),
            "accurate, random counts": Scenario((100, count), (0.99, 0.95), has_fixed_counts=False),
            "mediocre, random counts": Scenario((100, count), (0.8, 0.7), has_fixed_counts=False),
        }.items()
    },
    "7 classes, accurate, fixed counts": Scenario(
        _SEVEN_CLASSES, (0.99,) * 4 + (0.8,) * 3, has_confident_errors=True
    ),
    "7 classes, mediocre, random counts": Scenario(
        _SEVEN_CLASSES, (0.9,) * 2 + (0.75,) * 5, has_fixed_counts=False
    ),
    "12 classes of 4 images": Scenario((4,) * 12, (0.75,) * 12, has_confident_errors=True),
    **{
        f"{sum(counts)} groups, {description}": replace(scenario, mean_group_size=12)
        for counts in ((3, 2), (7, 3), (14, 6))
        for description, scenario in {
            "accurate, one label each": Scenario(counts, (0.95, 0.85), has_confident_errors=True),
            "mediocre, mixed labels": Scenario(counts, (0.8, 0.7), has_mixed_labels=True),
        }.items()
    },
    "30 groups, 8% wholly misclassified": Scenario(
        (18, 12), (0.95, 0.9), mean_group_size=20, correlation=0, failure_rate=0.08
    ),
    "150 groups, 3 classes": Scenario(
        (75, 45, 30), (0.92,) * 3, has_fixed_counts=False, mean_group_size=3
    ),
}
LARGE_SCENARIOS = {
    "8 equal classes": Scenario((250,) * 8, (0.97,) * 8),
    "7 classes, 18 groups in the rarest": Scenario(
        (1030, 170, 170, 78, 50, 22, 18), (0.98,) + (0.9,) * 6, mean_group_size=1.3
    ),
    "2 classes, 200 groups": Scenario((140, 60), (0.9, 0.85), mean_group_size=10),
}
"""Each has about 2,000 images."""


def measure_coverage(scenario: Scenario, trial_count: int, seed: int = 0) -> dict[str, float]:
    """Returns each interval's coverage: overall, per class, by group, and for model differences."""
    rng = np.random.default_rng(seed)
    image_count = sum(scenario.group_counts) * scenario.mean_group_size
    population = scenario.simulate(rng, int(_POPULATION_IMAGE_COUNT / image_count))
    expected, expected_second = (
        create_classification_metrics(x).compute_point_estimates() for x in population
    )
    has_group_metrics = scenario.mean_group_size > 1 and not scenario.has_mixed_labels
    expected_by_group = (
        create_classification_metrics(population[0].aggregate_groups()).compute_point_estimates()
        if has_group_metrics
        else {}
    )
    outcomes = defaultdict(list)
    for _ in range(trial_count):
        first, second = scenario.simulate(rng)
        intervals = list(_iterate_intervals(first.task.compute_metrics(first), expected))
        if has_group_metrics:
            by_group = _iterate_intervals(
                first.task.compute_metrics(first.aggregate_groups()), expected_by_group
            )
            intervals += [(f"{name} by group", *rest) for name, *rest in by_group]
        second_samples = first.task.compute_metric_distributions([second])
        for name, sample in first.task.compute_metric_distributions([first]).items():
            _, low, high = sample.estimate_difference(second_samples[name])
            intervals.append(
                (f"{name} difference", low, high, expected[name] - expected_second[name])
            )
        for name, low, high, value in intervals:
            outcomes[name].append(low <= value <= high)
    return {name: float(np.mean(x)) for name, x in outcomes.items()}


def _iterate_intervals(metrics: MetricsDict, expected: MetricValues) -> Iterator[tuple]:
    """Each defined interval's name, bounds and population value."""
    for name, interval in metrics["intervals"].items():
        if interval:
            yield name, *interval, expected[name]
    for label, class_metrics in metrics["per_class"].items():
        for name, interval in class_metrics["intervals"].items():
            if interval and name != "sensitivity":  # It repeats recall.
                yield f"{name} of class {label}", *interval, expected[f"class_{name}"][int(label)]


def measure_relative_widths(scenario: Scenario, seed: int = 0) -> dict[str, float]:
    """Returns interval widths on one test set, relative to a percentile bootstrap of its groups."""
    rng = np.random.default_rng(seed)
    first, second = scenario.simulate(rng)
    group_count = first.group_count
    group_weights = rng.multinomial(group_count, np.full(group_count, 1 / group_count), 2000).T
    resamples, second_resamples = (
        create_classification_metrics(x)(group_weights.astype(float)) for x in (first, second)
    )
    intervals, samples = (
        first.task.compute_metrics(first)["intervals"],
        [first.task.compute_metric_distributions([x]) for x in (first, second)],
    )
    for name in COMPARISON_METRICS:
        intervals[f"{name} difference"] = samples[0][name].estimate_difference(samples[1][name])[1:]
        resamples[f"{name} difference"] = resamples[name] - second_resamples[name]
    return {
        name: float(np.ptp(interval) / np.ptp(np.nanpercentile(resamples[name], (2.5, 97.5))))
        for name, interval in intervals.items()
    }


def make_custom_scenario(group_count: int, class_fractions: Sequence[float]) -> Scenario:
    """Returns a test set of this size, with three images per group on average."""
    counts = np.rint(group_count * np.divide(class_fractions, sum(class_fractions)))
    group_counts, recalls = tuple(map(int, counts)), (0.92,) * len(counts)
    return Scenario(group_counts, recalls, has_fixed_counts=False, mean_group_size=3)


def print_coverage(scenarios: Mapping[str, Scenario], trial_count: int, seed: int) -> None:
    print("| Scenario | MCC | Median interval | Lowest | Of |\n" + "| --- " * 5 + "|")
    for title, scenario in scenarios.items():
        coverage = measure_coverage(scenario, trial_count, seed)
        lowest = min(coverage, key=coverage.__getitem__)
        values = (coverage["mcc"], np.median(list(coverage.values())), coverage[lowest])
        cells = [title, *(f"{100 * x:.1f}" for x in values), lowest]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_widths(seed: int) -> None:
    columns = [measure_relative_widths(x, seed) for x in LARGE_SCENARIOS.values()]
    print(f"| Metric | {' | '.join(LARGE_SCENARIOS)} |\n" + "| --- " * (len(columns) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{x[name]:.2f}' for x in columns)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--scenario", default="", help="only those whose name contains this")
    parser.add_argument("--widths", action="store_true", help="print widths instead of coverage")
    parser.add_argument("--groups", type=int, help="simulate one test set with this many groups")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.7, 0.24, 0.06], help="its class fractions"
    )
    options = parser.parse_args()
    if options.widths:
        print_widths(options.seed)
    elif options.groups:
        custom = make_custom_scenario(options.groups, options.shares)
        print_coverage({f"{options.groups} groups": custom}, options.trials, options.seed)
    else:
        selected = {name: x for name, x in SCENARIOS.items() if options.scenario in name}
        print_coverage(selected, options.trials, options.seed)

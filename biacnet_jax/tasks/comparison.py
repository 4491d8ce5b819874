"""Metric distributions from prediction tables, which may lack probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

from biacnet_jax.metrics.significance import MetricDistribution
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions

_PROBABILITY_METRICS = ("auroc",)


class ModelPredictions(NamedTuple):
    """One model's predictions, as a table gives them.

    Attributes:
        hard_labels: The table's predicted labels, as one-hot logits.
        probabilities: The table's probabilities, if it has them. Their argmax need not be the
            predicted label.
    """

    hard_labels: LabeledPredictions
    probabilities: LabeledPredictions | None


def compute_metric_distributions(
    seeds: Sequence[ModelPredictions],
) -> dict[str, MetricDistribution]:
    """Computes AUROC from the probabilities, and the other metrics from the hard labels."""
    task = seeds[0].hard_labels.task
    probabilities = [seed.probabilities for seed in seeds if seed.probabilities]
    soft = task.compute_metric_distributions(probabilities) if probabilities else {}
    if all(
        x.probabilities and (x.probabilities.y_pred == x.hard_labels.y_pred).all() for x in seeds
    ):
        return soft  # A second bootstrap would give the same result.
    hard = task.compute_metric_distributions([seed.hard_labels for seed in seeds])
    return {name: hard[name] for name in hard if name not in _PROBABILITY_METRICS} | {
        name: soft[name] for name in soft if name in _PROBABILITY_METRICS
    }

"""What the labels mean: targets, loss, activation, decision rule, calibration and metrics."""

from collections.abc import Iterable

from biacnet_jax.tasks.base import Task
from biacnet_jax.tasks.multiclass import MulticlassTask

__all__ = ["MulticlassTask", "Task", "create_task"]


def create_task(labels: Iterable[str]) -> Task:
    """Returns the task of a dataset, given the label of each example."""
    return MulticlassTask.from_labels(labels)

"""Predictions with their ground truth and their groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from jaxtyping import Bool, Int

from biacnet_jax.tasks.base import Targets, Task
from biacnet_jax.tasks.predictions import Calibration, Predictions


class LabeledExample(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def group(self) -> str: ...


@dataclass(frozen=True)
class LabeledPredictions:
    """The input of every metric.

    Attributes:
        predictions: One row per image.
        labels: The true label of each image, matched to the task's classes by name.
        groups: The patient, lesion or video of each image: the unit of the bootstrap.
    """

    predictions: Predictions
    labels: Sequence[str]
    groups: Sequence[str]

    @classmethod
    def from_examples(cls, examples: Sequence[LabeledExample], predictions: Predictions) -> Self:
        labels = [example.label for example in examples]
        return cls(predictions, labels, [example.group for example in examples])

    @property
    def task(self) -> Task:
        return self.predictions.task

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @cached_property
    def y_true(self) -> Targets:
        return self.task.encode_labels(self.labels)

    @cached_property
    def y_pred(self) -> Targets:
        return self.predictions.class_indices

    @property
    def is_correct(self) -> Bool[np.ndarray, " N"]:
        return _are_rows_equal(self.y_true, self.y_pred)

    @cached_property
    def group_indices(self) -> Int[np.ndarray, " N"]:
        """Indices into the sorted group names, so that the row order changes no interval."""
        index_by_name = {name: index for index, name in enumerate(sorted(set(self.groups)))}
        return np.array([index_by_name[name] for name in self.groups], int)

    @property
    def group_count(self) -> int:
        return len(set(self.groups))

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, mask: Sequence[bool] | np.ndarray) -> Self:
        indices = np.flatnonzero(mask).tolist()
        return type(self)(
            self.predictions.select_rows(indices),
            [self.labels[index] for index in indices],
            [self.groups[index] for index in indices],
        )

    def apply_calibration(self, calibration: Calibration) -> Self:
        """Returns a copy with `calibration` in place of the current one."""
        return replace(self, predictions=replace(self.predictions, calibration=calibration))

    def remove_calibration(self) -> Self:
        return self.apply_calibration(Calibration())

    def aggregate_groups(self) -> Self:
        """Returns one row per group, except for groups whose images have different labels."""
        first_indices = np.unique(self.group_indices, return_index=True)[1].tolist()
        has_first_label = _are_rows_equal(
            self.y_true, self.y_true[first_indices][self.group_indices]
        )
        groups = type(self)(
            self.task.aggregate_predictions(self.predictions, self.group_indices),
            [self.labels[index] for index in first_indices],
            [self.groups[index] for index in first_indices],
        )
        return groups.select_rows(np.bincount(self.group_indices, ~has_first_label) == 0)


def _are_rows_equal(first: Targets, second: Targets) -> Bool[np.ndarray, " N"]:
    return (first == second).all(axis=tuple(range(1, first.ndim)))

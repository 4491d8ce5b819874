"""A model's logits, with the calibration and the decision rule that interpret them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Float, Int

from biacnet_jax.tasks.base import Task

if TYPE_CHECKING:
    import jax

Logits = TypeVar("Logits", np.ndarray, "jax.Array")


@dataclass(frozen=True)
class Calibration:
    """The probabilities are the task's activation of `logits / temperature + offsets`.

    Attributes:
        temperature: A positive divisor.
        offsets: One value per class, or empty for zeros.
        prevalence: The class frequencies that `offsets` were fitted for, or empty. No output
            depends on it.
    """

    temperature: float = 1.0
    offsets: tuple[float, ...] = ()
    prevalence: tuple[float, ...] = ()

    def scale_logits(self, logits: Logits) -> Logits:
        """Returns the calibrated logits, in the dtype of `logits`."""
        return logits / self.temperature + np.asarray(self.offsets or 0, logits.dtype)


@dataclass(frozen=True)
class DecisionRule:
    """A model's settings for `Task.apply_decision_rule`.

    Attributes:
        type: `argmax_logits`, which selects the largest logit before calibration.

    Raises:
        ValueError: `type` is unknown.
    """

    type: str = "argmax_logits"

    def __post_init__(self) -> None:
        if self.type != "argmax_logits":
            raise ValueError(f"decision_rule.type must be argmax_logits, not {self.type!r}")


@dataclass(frozen=True)
class Predictions:
    """A model's outputs for N images and K classes.

    Attributes:
        task: The model's task.
        logits: The logits before calibration, of shape (N, K).
        calibration: Converts `logits` to `probabilities`.
        decision_rule: Selects `labels`.
        paths: The file of each image, or None for an image that was passed in memory.
        fixed_indices: Overrides `decision_rule` for rows that aggregate several images.
    """

    task: Task
    logits: Float[np.ndarray, "N K"]
    calibration: Calibration = field(default=Calibration(), kw_only=True)
    decision_rule: DecisionRule = field(default=DecisionRule(), kw_only=True)
    paths: Sequence[str | None] = field(default=(), kw_only=True)
    fixed_indices: Int[np.ndarray, " N"] | None = field(default=None, kw_only=True)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the columns of `logits` and `probabilities`."""
        return self.task.classes

    @property
    def log_probabilities(self) -> Float[np.ndarray, "N K"]:
        """The logarithm of `probabilities`, which stays finite where they underflow."""
        logits = self.calibration.scale_logits(self.logits.astype(np.float64))
        return self.task.compute_log_probabilities(logits)

    @property
    def probabilities(self) -> Float[np.ndarray, "N K"]:
        """The calibrated probabilities, in float64."""
        return np.exp(self.log_probabilities)

    @property
    def class_indices(self) -> Int[np.ndarray, " N"]:
        """The predicted class of each row, which need not have the largest probability."""
        if self.fixed_indices is not None:
            return self.fixed_indices
        return self.task.apply_decision_rule(self)

    @property
    def labels(self) -> list[str]:
        """The predicted label of each row."""
        return self.task.decode_targets(self.class_indices)

    @property
    def confidences(self) -> Float[np.ndarray, " N"]:
        """The probability of each row's predicted class."""
        return self.probabilities[np.arange(len(self)), self.class_indices]

    def __len__(self) -> int:
        return len(self.logits)

    def select_rows(self, indices: Sequence[int]) -> "Predictions":
        """Returns the rows at `indices`, without `paths`."""
        return Predictions(
            self.task,
            self.logits[indices],
            calibration=self.calibration,
            decision_rule=self.decision_rule,
            fixed_indices=None if self.fixed_indices is None else self.fixed_indices[indices],
        )

    @staticmethod
    def get_column_names(classes: Sequence[str]) -> list[str]:
        """Returns the CSV header for `format_rows`."""
        return ["prediction", *(f"p_{name}" for name in classes)]

    def format_rows(self) -> Iterator[list[str]]:
        """Yields the CSV cells of each row: the predicted label, then the probabilities."""
        for label, probabilities in zip(self.labels, self.probabilities, strict=True):
            yield [label, *(f"{probability:.8f}" for probability in probabilities)]

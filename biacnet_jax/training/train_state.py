"""Everything that a run needs in order to continue."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array

from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.models.weights import Weights, is_batch_statistic
from biacnet_jax.training.optimizer import OptState


class TrainState(NamedTuple):
    step: Array
    params: Weights
    """The parameters, including those that only `train.freeze_epochs` holds constant."""
    batch_stats: Weights
    opt_state: OptState
    frozen_weights: Weights
    """The parameters and batch statistics that `train.trainable_blocks` freezes. They are in no
    other field, and are never donated, so snapshots share them."""

    @property
    def weights(self) -> Weights:
        """The state dict of the model."""
        return self.frozen_weights | self.trained_weights

    @property
    def trained_weights(self) -> Weights:
        """The weights that a step may change."""
        return self.params | self.batch_stats

    def copy_mutable_arrays(self, copy_tree: Callable[[Any], Any]) -> "TrainState":
        """Returns a state that the next step does not overwrite."""
        copied = copy_tree(self._replace(frozen_weights={}))
        return copied._replace(frozen_weights=self.frozen_weights)


def split_weights(weights: Weights) -> tuple[Weights, Weights]:
    """Returns the parameters and the batch statistics in a state dict."""
    batch_stats = {name: value for name, value in weights.items() if is_batch_statistic(name)}
    return {name: value for name, value in weights.items() if name not in batch_stats}, batch_stats


@dataclasses.dataclass
class TrainingProgress:
    """The part of a run's state that stays on the host."""

    selection_metric: str
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """One row of `history.csv` per finished epoch."""
    epoch_losses: list[float] = dataclasses.field(default_factory=list)
    """The loss of each step of the unfinished epoch."""
    epoch_seconds: float = 0.0
    """The duration of those steps."""

    @property
    def best_epoch(self) -> int:
        return find_best_epoch(self.history, self.selection_metric)["epoch"]

    def is_at_best_epoch(self) -> bool:
        """Returns whether the current weights are the best ones."""
        is_at_epoch_end = bool(self.history) and not self.epoch_losses
        return is_at_epoch_end and self.best_epoch == len(self.history)


class Checkpoint(NamedTuple):
    state: TrainState
    progress: TrainingProgress
    best_weights: Weights | None
    """None until the first epoch ends."""

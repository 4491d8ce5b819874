"""Converts a `Checkpoint` to and from the plain trees that `artifacts.checkpoints` stores."""

from collections.abc import Callable

import jax
import numpy as np
import optax

from biacnet_jax.artifacts.checkpoints import (
    AdamState,
    StoredCheckpoint,
    StoredProgress,
    StoredState,
    read_checkpoint,
    read_legacy_best_weights,
    write_checkpoint,
)
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.training.optimizer import BACKBONE, HEAD, get_adam_states, replace_adam_states
from biacnet_jax.training.train_state import Checkpoint, TrainingProgress, TrainState


def save_checkpoint(run: RunDirectory, checkpoint: Checkpoint) -> None:
    """Stores the best weights separately only if they differ from the current ones."""
    state, progress, best_weights = checkpoint
    if best_weights is not None:
        best_weights = {name: best_weights[name] for name in state.trained_weights}
    stored = StoredCheckpoint(
        _to_stored_state(state),
        StoredProgress(progress.history, progress.epoch_losses, progress.epoch_seconds),
        None if progress.is_at_best_epoch() else best_weights,
    )
    write_checkpoint(run, stored)


def restore_checkpoint(
    run: RunDirectory, get_abstract_state: Callable[[int], TrainState], selection_metric: str
) -> Checkpoint:
    """Returns the newest checkpoint. `get_abstract_state` gives the shapes after a step count."""
    frozen_keys = get_abstract_state(1).frozen_weights.keys()
    stored = read_checkpoint(
        run, lambda step: _to_stored_state(get_abstract_state(step)), frozen_keys
    )
    state = _from_stored_state(stored.state, get_abstract_state(int(stored.state.step)))
    progress = TrainingProgress(selection_metric, *stored.progress)
    best_weights = stored.best_weights
    if progress.is_at_best_epoch():
        best_weights = jax.tree.map(np.array, state.trained_weights)
    elif progress.history and best_weights is None:
        best_weights = read_legacy_best_weights(run)
    return Checkpoint(state, progress, best_weights and state.frozen_weights | best_weights)


def _to_stored_state(state: TrainState) -> StoredState:
    adam_states = {group: AdamState(*x) for group, x in get_adam_states(state.opt_state).items()}
    return StoredState(state.step, state.weights, adam_states[HEAD], adam_states.get(BACKBONE))


def _from_stored_state(stored: StoredState, abstract_state: TrainState) -> TrainState:
    groups = {HEAD: stored.head_adam_state, BACKBONE: stored.backbone_adam_state}
    adam_states = {group: optax.ScaleByAdamState(*x) for group, x in groups.items() if x}
    params, batch_stats, frozen_weights = (
        {name: stored.weights[name] for name in names}
        for names in (
            abstract_state.params,
            abstract_state.batch_stats,
            abstract_state.frozen_weights,
        )
    )
    opt_state = replace_adam_states(abstract_state.opt_state, adam_states)
    return TrainState(stored.step, params, batch_stats, opt_state, frozen_weights)

"""The training step, as a pure function: augment, differentiate, update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.data.augment import augment_batch
from biacnet_jax.data.augment.mixing import create_identity_mixup
from biacnet_jax.data.batches import Batch, FeatureBatch
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.weights import Weights
from biacnet_jax.training.gradients import compute_loss_and_gradients
from biacnet_jax.training.optimizer import (
    compute_global_norm,
    create_optimizer,
    get_trained_groups,
    select_parameter_groups,
)
from biacnet_jax.training.train_state import TrainState


@dataclass(frozen=True)
class StepSpec:
    """The static arguments of a step. Each value is a different compiled program."""

    config: ResolvedConfig
    metadata: ModelMetadata
    options: ComputeOptions
    image_size: int
    """The input size, which is below the model's during progressive resizing."""
    device_count: int
    max_micro_batch_size: int | None
    """The number of images per device, or None for no gradient accumulation."""
    unroll: bool = False
    """Whether gradient accumulation must do without a loop."""

    def get_accumulation_steps(self, batch_size: int) -> int:
        """Returns the smallest number of equal micro-batches that meets the limit."""
        per_device_size = batch_size // self.device_count
        max_size = min(self.max_micro_batch_size or per_device_size, per_device_size)
        size = next(size for size in range(max_size, 0, -1) if per_device_size % size == 0)
        return per_device_size // size


class StepConstants(NamedTuple):
    """Values that are fixed for a run, but are runtime arguments of the step.

    Runs with different seeds then share a program, and the blocks of a model share their kernels.
    """

    seed: ArrayLike
    layer_scales: Sequence[ArrayLike]
    frozen_weights: Weights
    """`TrainState.frozen_weights`, which is passed here so that it is not donated."""


def train_step(
    spec: StepSpec,
    state: TrainState,
    batch: Batch | FeatureBatch,
    learning_rate: Float[Array, ""],
    class_weights: Float[Array, " K"],
    constants: StepConstants,
) -> tuple[TrainState, Float[Array, ""]]:
    """Returns the next state and the loss. The loss is NaN if the gradient is not finite."""
    config, metadata, groups = spec.config, spec.metadata, get_trained_groups(state.opt_state)
    key = jax.random.fold_in(jax.random.key(constants.seed), state.step)
    augment_key, dropout_key = jax.random.split(key)

    if isinstance(batch, FeatureBatch):
        inputs, targets = map(jnp.asarray, batch)
        mixup = create_identity_mixup(len(inputs))
    else:
        pixels, original_shapes, targets = map(jnp.asarray, batch)
        preprocessing = replace(metadata.preprocessing, image_size=spec.image_size)
        inputs, mixup = augment_batch(
            augment_key, pixels, original_shapes, config.augment, preprocessing
        )

    loss, gradients, batch_stats = compute_loss_and_gradients(
        metadata,
        constants.frozen_weights | state.weights,
        inputs,
        metadata.task.compute_loss_targets(targets, class_weights, mixup),
        dropout_key,
        options=spec.options,
        groups=groups,
        accumulation_steps=spec.get_accumulation_steps(len(inputs)),
        drop_path_rate=config.train.stochastic_depth,
        patch_dropout_rate=config.train.patch_dropout,
        trainable_blocks=config.train.trainable_blocks,
        is_hidden_state=isinstance(batch, FeatureBatch),
        unroll=spec.unroll,
    )

    trained_params = select_parameter_groups(state.params, groups)
    gradient_norm = compute_global_norm(gradients)
    updates, opt_state = create_optimizer(config.train, metadata.architecture, groups).update(
        gradients,
        state.opt_state,
        trained_params,
        gradient_norm=gradient_norm,
        learning_rate=learning_rate,
        layer_scales=constants.layer_scales,
    )
    params = state.params | optax.apply_updates(trained_params, updates)
    next_state = TrainState(state.step + 1, params, batch_stats, opt_state, state.frozen_weights)
    return next_state, jnp.where(jnp.isfinite(gradient_norm), loss, jnp.nan)


def run_steps(
    spec: StepSpec,
    state: TrainState,
    batches: Batch | FeatureBatch,
    learning_rates: Float[Array, " S"],
    step_count: Array,
    class_weights: Float[Array, " K"],
    constants: StepConstants,
) -> tuple[TrainState, Float[Array, " S"]]:
    """Applies `train_step` to the first `step_count` of S stacked batches, in one dispatch.

    Every step runs the same loop body, so the result does not depend on how a run is divided into
    dispatches, and resuming is exact.
    """

    def run_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, losses = carry
        batch = jax.tree.map(lambda array: array[index], batches)
        learning_rate = learning_rates[index]
        state, loss = train_step(spec, state, batch, learning_rate, class_weights, constants)
        return state, losses.at[index].set(loss)

    return jax.lax.fori_loop(0, step_count, run_step, (state, jnp.zeros_like(learning_rates)))


def run_single_step(
    spec: StepSpec,
    state: TrainState,
    batches: Batch | FeatureBatch,
    learning_rates: Float[Array, " 1"],
    step_count: Array,
    class_weights: Float[Array, " K"],
    constants: StepConstants,
) -> tuple[TrainState, Float[Array, " 1"]]:
    """Like `run_steps` for a stack of one batch, but without a loop. `step_count` is always 1."""
    batch = jax.tree.map(lambda array: array[0], batches)
    state, loss = train_step(spec, state, batch, learning_rates[0], class_weights, constants)
    return state, loss[None]

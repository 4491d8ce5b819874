"""Specializes the training step to the devices, and creates the state that it updates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.data.batches import Batch, FeatureBatch
from biacnet_jax.data.cache import get_precrop_size
from biacnet_jax.errors import UserError
from biacnet_jax.models.flops import count_parameters
from biacnet_jax.models.freezing import split_frozen_weights, validate_trainable_blocks
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import Weights, copy_to_device, get_abstract_state
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh
from biacnet_jax.runtime.memory import check_memory_limit, count_bytes, wrap_with_heap_trimming
from biacnet_jax.runtime.tuning import get_step_compiler_options
from biacnet_jax.training.feature_extractor import get_frozen_layers
from biacnet_jax.training.optimizer import (
    BACKBONE,
    HEAD,
    create_optimizer,
    get_adam_states,
    get_layer_scales,
    get_trained_groups,
    replace_adam_states,
    select_parameter_groups,
)
from biacnet_jax.training.schedule import Phase
from biacnet_jax.training.train_state import TrainState, split_weights
from biacnet_jax.training.train_step import StepConstants, StepSpec, run_single_step, run_steps

RunSteps = Callable[
    [TrainState, Batch | FeatureBatch, np.ndarray, np.int32, Array], tuple[TrainState, Array]
]
"""`run_steps`, compiled, without its first and its last argument. It donates the state."""

_MAX_STEPS_PER_DISPATCH = 16
# In parameters × pixels: about a second on a CPU, and a fifth of that on a current GPU. Signals
# and checkpoints are handled between dispatches.
_CPU_WORK_PER_DISPATCH, _ACCELERATOR_WORK_PER_DISPATCH = 5 * 10**12, 25 * 10**14
# The limits for the frozen features of one dispatch, per device. Several dispatches are prefetched.
_CPU_FEATURE_BYTES, _ACCELERATOR_FEATURE_BYTES = 2**23, 2**26
_POOLED_MICRO_BATCH_SIZE = 64


@dataclass(frozen=True)
class TrainStepBuilder:
    """Builds the step's programs. They depend on neither the images nor their number."""

    config: ResolvedConfig
    metadata: ModelMetadata

    def __post_init__(self) -> None:
        config, name = self.config.train, self.metadata.architecture.backbone
        backbone = get_backbone_config(self.metadata.architecture)
        validate_trainable_blocks(self.metadata.architecture, config.trainable_blocks)
        if config.micro_batch_size and self._updates_batch_statistics:
            raise UserError(
                f"train.micro_batch_size would change the BatchNorm statistics of {name}. Set it "
                "to none, and set train.rematerialise=true or lower train.batch_size."
            )
        if config.stochastic_depth and not backbone.supports_drop_path:
            raise UserError(f"{name} does not support train.stochastic_depth. Set it to none.")
        if config.patch_dropout and not backbone.supports_patch_dropout:
            raise UserError(
                f"train.patch_dropout needs a ViT without rotary positions, which {name} is not. "
                "Set it to 0."
            )

    @cached_property
    def mesh(self) -> DataParallelMesh:
        return DataParallelMesh.from_batch_size(self.config.train.batch_size)

    @property
    def constants(self) -> StepConstants:
        layer_scales = get_layer_scales(self.config.train, self.metadata.architecture)
        return StepConstants(np.int32(self.config.train.seed), layer_scales, frozen_weights={})

    @property
    def trained_parameter_count(self) -> int:
        params, _, _ = self._split_weights(get_abstract_state(self.metadata.architecture))
        return sum(array.size for array in params.values())

    @cached_property
    def steps_per_dispatch(self) -> int:
        if not self._can_use_loops:
            return 1
        architecture, is_cpu = self.metadata.architecture, devices.is_cpu()
        image_count = self.config.train.batch_size // self.mesh.device_count
        budget = _CPU_WORK_PER_DISPATCH if is_cpu else _ACCELERATOR_WORK_PER_DISPATCH
        step_budget = budget // (image_count * architecture.image_size**2)
        if self.config.view_count is None:
            step_count = step_budget // count_parameters(architecture)
        else:
            max_bytes = _CPU_FEATURE_BYTES if is_cpu else _ACCELERATOR_FEATURE_BYTES
            step_bytes = count_bytes(self._get_abstract_batch((image_count,)))
            step_count = min(step_budget // self.trained_parameter_count, max_bytes // step_bytes)
        return min(max(step_count, 1), _MAX_STEPS_PER_DISPATCH)

    def get_abstract_state(self, phase: Phase) -> TrainState:
        """Returns the state during `phase`, with a shape and dtype in place of each array."""
        architecture = self.metadata.architecture
        params, batch_stats, frozen_weights = self._split_weights(get_abstract_state(architecture))
        groups = (HEAD,) if phase.is_frozen else (BACKBONE, HEAD)
        optimizer = create_optimizer(self.config.train, architecture, groups)
        opt_state = jax.eval_shape(optimizer.init, select_parameter_groups(params, groups))
        step: Any = jax.ShapeDtypeStruct((), np.int32)
        return TrainState(step, params, batch_stats, opt_state, frozen_weights)

    def create_state(self, weights: Weights, phase: Phase) -> TrainState:
        """Returns the state before the first step, which belongs to `phase`."""
        params, batch_stats, frozen_weights = self._split_weights(weights)
        opt_state = _create_zeros(self.get_abstract_state(phase).opt_state)
        return TrainState(
            jax.device_put(np.int32(0)), params, batch_stats, opt_state, frozen_weights
        )

    def unfreeze_backbone_if_due(self, state: TrainState, phase: Phase) -> TrainState:
        """Adds the backbone's optimizer state if the backbone starts training in `phase`."""
        if phase.is_frozen or BACKBONE in get_trained_groups(state.opt_state):
            return state
        abstract_opt_state = self.get_abstract_state(phase).opt_state
        adam_states = get_adam_states(state.opt_state)
        adam_states[BACKBONE] = _create_zeros(get_adam_states(abstract_opt_state)[BACKBONE])
        return state._replace(opt_state=replace_adam_states(abstract_opt_state, adam_states))

    def create_spec(self, image_size: int) -> StepSpec:
        """Selects the kernels and the micro-batch size for the current devices."""
        config, architecture = self.config.train, self.metadata.architecture
        options = select_compute_options(
            architecture, config.precision, for_training=True, remat=config.rematerialise
        )
        max_size = config.micro_batch_size
        can_accumulate = not self._updates_batch_statistics
        if max_size is None and devices.is_cpu() and can_accumulate and self._can_use_loops:
            max_size = self._get_default_micro_batch_size(image_size)
        device_count = self.mesh.device_count
        unroll = not self._can_use_loops
        return StepSpec(
            self.config, self.metadata, options, image_size, device_count, max_size, unroll
        )

    def lower_steps(self, phase: Phase) -> jax.stages.Lowered:
        """Traces `run_steps` for `phase`, from shapes alone."""
        replicated = self.mesh.replicated_sharding
        state = self.get_abstract_state(phase)
        # A loop would copy each batch of features out of the stack.
        is_loop_redundant = self.config.view_count and self.steps_per_dispatch == 1
        run = run_steps if self._can_use_loops and not is_loop_redundant else run_single_step
        return jax.jit(
            partial(run, self.create_spec(phase.image_size)),
            in_shardings=(replicated, self.mesh.stacked_batch_sharding, *[replicated] * 4),
            out_shardings=replicated,
            donate_argnums=0,
            compiler_options=get_step_compiler_options(),
        ).lower(
            state._replace(frozen_weights={}),
            self._get_abstract_batch((self.steps_per_dispatch, self.config.train.batch_size)),
            np.zeros(self.steps_per_dispatch, np.float32),
            np.int32(0),
            np.zeros(len(self.metadata.classes), np.float32),
            self.constants._replace(frozen_weights=state.frozen_weights),
        )

    def bind_constants(self, program: jax.stages.Compiled) -> RunSteps:
        """Binds `constants` to the compiled result of `lower_steps`."""
        constants = self.mesh.replicate(self.constants)
        if devices.is_cpu():
            check_memory_limit(program)
        run_program = wrap_with_heap_trimming(program) if devices.is_cpu() else program

        def run_dispatch(state: TrainState, *arguments: Any) -> tuple[TrainState, Array]:
            frozen_weights = state.frozen_weights
            state, losses = run_program(
                state._replace(frozen_weights={}),
                *arguments,
                constants._replace(frozen_weights=frozen_weights),
            )
            return state._replace(frozen_weights=frozen_weights), losses

        return run_dispatch

    def _get_default_micro_batch_size(self, image_size: int) -> int:
        """Small micro-batches only add overhead if no matmul is applied to every position."""
        architecture = self.metadata.architecture
        block_counts = (0, 1) if architecture.class_token else (0,)
        is_pooled = (
            architecture.is_backbone_only and self.config.train.trainable_blocks in block_counts
        )
        if self.config.view_count and is_pooled:
            return _POOLED_MICRO_BATCH_SIZE
        return devices.get_default_micro_batch_size(image_size)

    def _split_weights(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        """Returns the fields `params`, `batch_stats` and `frozen_weights` of a state."""
        architecture, trainable_blocks = (
            self.metadata.architecture,
            self.config.train.trainable_blocks,
        )
        frozen_weights, trained = split_frozen_weights(architecture, weights, trainable_blocks)
        return *split_weights(trained), frozen_weights

    @property
    def _updates_batch_statistics(self) -> bool:
        _, batch_stats, _ = self._split_weights(get_abstract_state(self.metadata.architecture))
        return bool(batch_stats)

    @property
    def _can_use_loops(self) -> bool:
        """Inside a loop, XLA's CPU backend computes convolution gradients 10 to 40 times slower."""
        backbone = get_backbone_config(self.metadata.architecture)
        is_backbone_skipped = self.config.view_count and self.config.train.trainable_blocks == 0
        return bool(is_backbone_skipped) or not (backbone.has_convolutions and devices.is_cpu())

    def _get_abstract_batch(self, batch_shape: tuple[int, ...]) -> Batch | FeatureBatch:
        def create_field(shape: tuple[int, ...], dtype: Any) -> Any:
            return jax.ShapeDtypeStruct((*batch_shape, *shape), dtype)

        config, labels = self.config.train, create_field(*self.metadata.task.target_spec)
        if config.trainable_blocks is not None and config.has_fixed_views:
            layers = get_frozen_layers(self.metadata.architecture, config.trainable_blocks)
            return FeatureBatch(create_field(layers.hidden_shape, config.precision), labels)
        image_size = self.metadata.preprocessing.image_size
        size = get_precrop_size(image_size) if self.config.augment.enabled else image_size
        return Batch(create_field((size, size, 3), np.uint8), create_field((2,), np.int32), labels)


def _create_zeros(abstract_tree: Any) -> Any:
    """Returns an initial optimizer state. Unlike `optimizer.init`, it compiles no program."""
    return jax.tree.map(lambda x: copy_to_device(np.zeros(x.shape, x.dtype)), abstract_tree)

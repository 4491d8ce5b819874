"""AdamW with gradient clipping and layer-wise learning-rate decay."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from biacnet_jax.config import ModelConfig, TrainConfig
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX
from biacnet_jax.models.registry import get_layer_decay_exponent
from biacnet_jax.models.weights import Weights, get_abstract_state, is_kernel

BACKBONE, HEAD = "backbone", "head"
"""The parameter groups. `HEAD` has every layer after the backbone, including the streams."""

OptState = dict[str, Any]
"""The state of each transformation of `create_optimizer`, by its name."""


def create_optimizer(
    config: TrainConfig, architecture: ModelConfig, groups: Collection[str] = (BACKBONE, HEAD)
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer for the parameters of `groups`. A frozen group has no state.

    `update` takes three keyword arguments: `gradient_norm`, from `compute_global_norm`;
    `learning_rate`; and `layer_scales`, from `get_layer_scales`. The last two are runtime values,
    so that one compiled program serves every schedule.
    """

    def get_group_labels(params: Weights) -> dict[str, str]:
        return {name: get_parameter_group(name) for name in params}

    def get_decay_mask(params: Weights) -> dict[str, bool]:
        return {name: config.weight_decay_on == "all" or is_kernel(name) for name in params}

    # Each group counts its own steps, so an unfrozen backbone starts Adam afresh, as in PyTorch.
    adam = optax.partition({group: optax.scale_by_adam() for group in groups}, get_group_labels)
    return optax.named_chain(
        ("clip", _clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()),
        ("adam", adam),
        ("weight_decay", optax.add_decayed_weights(config.weight_decay, get_decay_mask)),
        ("learning_rate", _scale_by_layer_learning_rate(architecture)),
    )


def get_parameter_group(name: str) -> str:
    return BACKBONE if name.startswith(BACKBONE_PREFIX) else HEAD


def select_parameter_groups(params: Weights, groups: Collection[str]) -> Weights:
    return {name: value for name, value in params.items() if get_parameter_group(name) in groups}


def get_layer_scales(config: TrainConfig, architecture: ModelConfig) -> list[np.float32]:
    """Returns the factor of the learning rate for each value of `get_layer_decay_exponent`."""
    # The decay protects pretrained layers. Randomly initialized ones need the full rate.
    decay = config.layer_decay if architecture.pretrained else 1.0
    names = get_abstract_state(architecture)
    max_exponent = max(get_layer_decay_exponent(name, architecture) for name in names)
    return [np.float32(decay**exponent) for exponent in range(max_exponent + 1)]


def compute_global_norm(gradients: Weights) -> jax.Array:
    """Returns the L2 norm of all `gradients`, with fewer kernels than `optax.tree.norm`.

    The vectors, two thirds of the arrays, are concatenated and share one reduction.
    """
    vectors = jnp.concatenate([x.ravel() for x in gradients.values() if x.ndim <= 1])
    arrays = [vectors, *(x for x in gradients.values() if x.ndim > 1)]
    return jnp.sqrt(jnp.stack([jnp.square(x).sum() for x in arrays]).sum())


def get_trained_groups(opt_state: OptState) -> list[str]:
    return list(opt_state["adam"].inner_states)


def get_adam_states(opt_state: OptState) -> dict[str, optax.ScaleByAdamState]:
    """Returns Adam's state for each trained group, with the moments of only that group."""
    adam_states = {}
    for group, masked_state in opt_state["adam"].inner_states.items():
        count, *moments = masked_state.inner_state
        mu, nu = (select_parameter_groups(moment, [group]) for moment in moments)
        adam_states[group] = optax.ScaleByAdamState(count, mu, nu)
    return adam_states


def replace_adam_states(
    opt_state: OptState, adam_states: Mapping[str, optax.ScaleByAdamState]
) -> OptState:
    """Inverts `get_adam_states`. `opt_state` gives only the structure, and may be abstract."""
    # Adam's are the only leaves of `opt_state`, and both trees order them by group and name.
    return jax.tree.unflatten(jax.tree.structure(opt_state), jax.tree.leaves(dict(adam_states)))


def _clip_by_global_norm(max_norm: float) -> optax.GradientTransformationExtraArgs:
    """Like `optax.clip_by_global_norm`, but as one factor that XLA fuses into Adam's update.

    Optax divides each array, which XLA runs as a separate pass over memory.
    """

    def update(
        updates: Any, state: Any, params: Any = None, *, gradient_norm: ArrayLike, **_: Any
    ) -> tuple[Any, Any]:
        scale = jax.lax.optimization_barrier(jnp.minimum(1, max_norm / gradient_norm))
        return optax.tree.scale(scale, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _scale_by_layer_learning_rate(
    architecture: ModelConfig,
) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        learning_rate: jax.Array,
        layer_scales: Sequence[ArrayLike],
        **_: Any,
    ) -> tuple[Any, Any]:
        step_sizes = [-learning_rate * scale for scale in layer_scales]
        scaled = {
            name: step_sizes[get_layer_decay_exponent(name, architecture)] * value
            for name, value in updates.items()
        }
        return scaled, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)

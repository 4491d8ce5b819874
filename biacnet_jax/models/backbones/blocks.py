"""Calls a backbone's residual block, with the barrier and the checkpointing of `ComputeOptions`."""

from functools import partial
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from biacnet_jax.models.options import ComputeOptions


def call_block(
    block: nnx.Module, options: ComputeOptions, hidden: Array, *inputs: Any, **static_inputs: Any
) -> Array:
    """Returns `block(hidden, *inputs, **static_inputs)`. The block must not update its state."""
    if options.block_barriers:
        hidden = jax.lax.optimization_barrier(hidden)
    graph, state = nnx.split(block)
    call = jax.checkpoint(_call_graph, static_argnums=(0, 1)) if options.remat else _call_graph
    return call(graph, tuple(static_inputs.items()), state, hidden, *inputs)


@partial(jax.jit, static_argnums=(0, 1))
def _call_graph(
    graph: nnx.GraphDef[Any], static_inputs: tuple[Any, ...], state: nnx.State, *inputs: Any
) -> Array:
    """Shares one trace among equal blocks. XLA inlines it, so unlike a scan it copies nothing."""
    return nnx.merge(graph, state)(*inputs, **dict(static_inputs))

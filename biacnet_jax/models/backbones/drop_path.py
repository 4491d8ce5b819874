"""Stochastic depth (drop path), shared by the backbones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

DropPathMask = Float[Array, "depth branches B"]
"""The factor on each residual branch of each block, per image: 0, or 1 / keep probability."""


def sample_drop_path_mask(
    keys: PRNGKeyArray, rate: float, depth: int, branch_count: int
) -> DropPathMask:
    """The drop probability grows linearly from 0 in the first block to `rate` in the last."""
    keep_probabilities = 1 - jnp.linspace(0, rate, depth)[:, None]

    def sample_image_mask(key: PRNGKeyArray) -> Array:
        key = jax.random.fold_in(key, 1)  # The head's dropout uses the key itself.
        is_kept = jax.random.bernoulli(key, keep_probabilities, (depth, branch_count))
        return is_kept / keep_probabilities

    return jax.vmap(sample_image_mask, out_axes=-1)(keys)

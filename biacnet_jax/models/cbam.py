"""The global stream: a Convolutional Block Attention Module (Section 3.3)."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array

from biacnet_jax.models.layers import MLP, FeatureMap, kernel_init


class CBAM(nnx.Module):
    """Channel attention (Eq. 7), then spatial attention (Eq. 8), always in float32."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.channel = MLP(
            channels, channels // 16, use_bias=False, activation=jax.nn.relu, rngs=rngs
        )
        self.spatial = nnx.Conv(2, 1, (7, 7), use_bias=False, kernel_init=kernel_init, rngs=rngs)

    def __call__(self, features: FeatureMap) -> FeatureMap:
        tokens = rearrange(features, "B h w C -> B (h w) C")
        scores = self.channel(tokens.mean(1)) + self.channel(_reduce_max(tokens, 1))  # (B, C)
        features = jax.nn.sigmoid(scores)[:, None, None] * features  # Eq. 7

        pooled = jnp.stack([features.mean(-1), _reduce_max(features, 3)], axis=-1)  # (B, h, w, 2)
        spatial_gate = jax.nn.sigmoid(self.spatial(pooled))  # (B, h, w, 1)
        return spatial_gate * features  # Eq. 8


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _reduce_max(values: Array, axis: int) -> Array:
    return values.max(axis)


@_reduce_max.defjvp
def _reduce_max_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Averages the tangents of the maxima, which always include the element at `argmax`.

    JAX's own rule locates the maxima by equality alone. XLA may compute `values` twice with
    different rounding, and then no element equals the maximum.
    """
    [values], [value_tangents] = primals, tangents
    is_max = values == values.max(axis, keepdims=True)
    is_max |= jax.nn.one_hot(values.argmax(axis), values.shape[axis], axis=axis, dtype=bool)
    return values.max(axis), value_tangents.mean(axis, where=is_max)

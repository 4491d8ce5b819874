"""Adaptive gated fusion (Section 3.5)."""

import jax
import jax.numpy as jnp
from flax import nnx

from biacnet_jax.models.layers import FeatureMap, Linear
from biacnet_jax.models.options import ComputeOptions


class GatedFusion(nnx.Module):
    """A convex combination of the streams, with a weight per position and channel."""

    def __init__(self, channels: int, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.gate = Linear(2 * channels, channels, use_bias=False, options=options, rngs=rngs)

    def __call__(
        self, global_map: FeatureMap, local_map: FeatureMap
    ) -> tuple[FeatureMap, FeatureMap]:
        """Returns the fused feature map and the gate M."""
        concatenated = jnp.concatenate([global_map, local_map], axis=-1)  # (B, h, w, 2C)
        gate = jax.nn.sigmoid(self.gate(concatenated).astype(concatenated.dtype))  # Eq. 12
        return gate * global_map + (1 - gate) * local_map, gate  # Eq. 13


def merge_streams(global_map: FeatureMap, local_map: FeatureMap, rule: str) -> FeatureMap:
    """Fuses the streams without a gate. `rule` is the value of `model.merge`."""
    if rule == "concatenate":
        return jnp.concatenate([global_map, local_map], axis=-1)
    return (global_map + local_map) / (2 if rule == "mean" else 1)

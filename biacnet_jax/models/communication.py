"""Bidirectional communication between the streams (Section 3.4)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from biacnet_jax.config import ModelConfig
from biacnet_jax.models.layers import MLP, FeatureMap
from biacnet_jax.models.options import ComputeOptions

Streams = tuple[FeatureMap, FeatureMap]
"""The global and the local stream."""


class Communication(nnx.Module):
    """T steps in which each stream receives a projection φ of the other (Eq. 10, 11)."""

    def __init__(
        self, channels: int, config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        self.steps, self.is_released = config.steps, config.is_released
        self.phi = MLP(channels, channels // 4, use_bias=False, options=options, rngs=rngs)
        # A fixed coefficient is a Python float, so the optimizer does not update it.
        self.alpha = nnx.Param(jnp.zeros(())) if config.alpha is None else config.alpha
        self.beta = nnx.Param(jnp.zeros(())) if config.beta is None else config.beta

    def get_coefficients(self) -> tuple[Array, Array]:
        """Returns α and β, whether they are learned or fixed."""
        alpha, beta = (
            coefficient[...] if isinstance(coefficient, nnx.Param) else jnp.float32(coefficient)
            for coefficient in (self.alpha, self.beta)
        )
        return alpha, beta

    def __call__(
        self,
        streams: Streams,
        features: FeatureMap,
        apply_streams: Callable[[FeatureMap, FeatureMap], Streams],
    ) -> Streams:
        """Returns the streams after T steps. Both updates of a step read the previous step.

        Only the `released` variant uses `features` and `apply_streams`: in each step, it runs the
        stream modules again on the backbone's feature map plus the message.
        """
        alpha, beta = self.get_coefficients()

        def exchange_messages(_: int, streams: Streams) -> Streams:
            global_map, local_map = streams
            to_global, to_local = alpha * self.phi(local_map), beta * self.phi(global_map)
            if self.is_released:
                return apply_streams(features + to_global, features + to_local)
            return global_map + to_global, local_map + to_local  # Eq. 10, 11

        return jax.lax.fori_loop(0, self.steps, exchange_messages, streams)


def get_communication_coefficients(
    config: ModelConfig, weights: Mapping[str, Any]
) -> tuple[float, float] | None:
    """Returns α and β from a model's state dict, or None if it has no communication.

    Building the module to read them would take as long as a validation pass on a GPU.
    """
    if not (config.communication and config.steps):
        return None
    alpha = weights.get("communication.alpha", config.alpha)
    return float(alpha), float(weights.get("communication.beta", config.beta))

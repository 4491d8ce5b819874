"""The local stream: a depthwise separable convolution (Section 3.3)."""

import jax.numpy as jnp
from flax import nnx

from biacnet_jax.models.layers import FeatureMap, Linear, gelu, kernel_init
from biacnet_jax.models.options import ComputeOptions


class Depthwise3x3(nnx.Module):
    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(kernel_init(rngs.params(), (3, 3, 1, channels)))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, features: FeatureMap) -> FeatureMap:
        # A sum of nine shifted products: XLA's grouped convolution has a far slower CPU gradient.
        _, height, width, _ = features.shape
        padded = jnp.pad(features, ((0, 0), (1, 1), (1, 1), (0, 0)))
        return self.bias[...] + sum(
            self.kernel[row, column] * padded[:, row : row + height, column : column + width]
            for row in range(3)
            for column in range(3)
        )


class DepthwiseSeparable(nnx.Module):
    """Eq. 9, which has no activation. The `released` variant applies a GELU between the layers."""

    def __init__(
        self, channels: int, *, use_gelu: bool, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        self.use_gelu = use_gelu
        self.depthwise = Depthwise3x3(channels, rngs=rngs)
        self.pointwise = Linear(channels, channels, options=options, rngs=rngs)

    def __call__(self, features: FeatureMap) -> FeatureMap:
        hidden = self.depthwise(features)
        output = self.pointwise(gelu(hidden) if self.use_gelu else hidden)  # Eq. 9
        return output.astype(features.dtype)

    def initialize_identity(self) -> None:
        """Sets both kernels to the identity. The biases are initialized to zero already."""
        self.depthwise.kernel[...] = jnp.zeros_like(self.depthwise.kernel[...]).at[1, 1].set(1)
        self.pointwise.kernel[...] = jnp.eye(self.pointwise.in_features)

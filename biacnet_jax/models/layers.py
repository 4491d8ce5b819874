"""Layers and array types shared by the backbones and the streams."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from biacnet_jax.models.matmul import matmul_in_dtype
from biacnet_jax.models.options import PORTABLE_OPTIONS, ComputeOptions

Images = Float[Array, "B H W 3"]
FeatureMap = Float[Array, "B h w C"]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# PyTorch's default, so that new layers start at the same scale as in the reference implementation.
kernel_init = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def with_full_precision(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Disables TF32, in which a GPU computes float32 matmuls and convolutions by default."""

    @functools.wraps(method)
    def call_method(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return method(*args, **kwargs)

    return call_method


def gelu(x: Array) -> Array:
    """Computes the exact GELU in float32. `jax.nn.gelu` defaults to the tanh approximation."""
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 2**-0.5))).astype(x.dtype)


def create_layer_norm(num_features: int, epsilon: float, *, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x²] − E[x]², loses precision on the large activations of trained models.
    return nnx.LayerNorm(num_features, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class Linear(nnx.Linear):
    """Float32 weights, applied in `options.dtype`. On a feature map, this is a 1×1 convolution."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        options: ComputeOptions = PORTABLE_OPTIONS,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features, out_features, use_bias=use_bias, kernel_init=kernel_init, rngs=rngs
        )
        self.options = options

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        dtype = self.options.dtype
        # With several leading axes, XLA transposes every activation for the kernel's gradient.
        rows = inputs.reshape(-1, self.in_features)
        rows = matmul_in_dtype(rows, self.kernel[...], dtype, self.options.matmul)
        if self.bias is not None:
            # Added in float32: summing its gradient in bfloat16 takes a sixth of a step on a CPU.
            rows = (rows + self.bias[...]).astype(dtype)
        return rows.reshape(*inputs.shape[:-1], self.out_features)


class MLP(nnx.Module):
    """Two linear layers with an activation between them."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        use_bias: bool,
        activation: Callable[[Array], Array] = gelu,
        options: ComputeOptions = PORTABLE_OPTIONS,
        rngs: nnx.Rngs,
    ) -> None:
        create_linear = functools.partial(Linear, use_bias=use_bias, options=options, rngs=rngs)
        self.hidden = create_linear(features, hidden_features)
        self.activation = activation
        self.output = create_linear(hidden_features, features)

    def __call__(self, x: Float[Array, "... C"]) -> Float[Array, "... C"]:
        return self.output(self.activation(self.hidden(x)))

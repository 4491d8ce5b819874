"""BatchNorm as PyTorch defines it, and the ReLU that follows it.

Of a convolution, BatchNorm and ReLU, the backward pass keeps two tensors in `options.dtype`: the
input of the BatchNorm and the output of the ReLU.
"""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from biacnet_jax.models.layers import FeatureMap
from biacnet_jax.models.options import ComputeOptions

Vector = Float[Array, " C"]
Statistics = tuple[Vector, Vector]
"""The mean and the biased variance of each channel."""
Tree = TypeVar("Tree")

_EPSILON = 1e-5
_AXES = (0, 1, 2)


class BatchNorm(nnx.BatchNorm):
    """PyTorch's BatchNorm, which unlike Flax's tracks the unbiased variance and a batch count.

    Its result is float32, so that the sum with a shortcut and the ReLU round only once.
    """

    def __init__(self, channels: int, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, epsilon=_EPSILON, rngs=rngs)
        self.options = options
        self.num_batches_tracked = nnx.BatchStat(jnp.zeros((), jnp.int32))

    def __call__(  # type: ignore[override]
        self, x: FeatureMap, statistics: Statistics | None = None
    ) -> FeatureMap:
        """Normalizes `x`. `statistics` is `compute_statistics(x)`, if the caller has it already."""
        assert self.scale is not None and self.bias is not None
        scale, bias = self.scale[...], self.bias[...]
        if self.use_running_average:
            return _normalize(x, (self.mean[...], self.var[...]), scale, bias)
        mean, variance = statistics or compute_statistics(x, self.options)
        count = x.size // self.num_features
        unbiased_variance = variance * (count / max(count - 1, 1))
        for average, value in ((self.mean, mean), (self.var, unbiased_variance)):
            average[...] = self.momentum * average[...] + (1 - self.momentum) * value
        self.num_batches_tracked[...] += 1
        return _normalize_batch(self.options, x, (mean, variance), scale, bias)


@partial(jax.jit, static_argnums=1)
def compute_statistics(x: FeatureMap, options: ComputeOptions) -> Statistics:
    """Returns the batch statistics, without a gradient: that of `BatchNorm` accounts for them."""
    x = _isolate_on_cpu(jax.lax.stop_gradient(x), options)
    mean = x.astype(jnp.float32).mean(_AXES)
    x, center = _isolate_on_cpu((x, mean), options)
    return mean, jnp.square(x - center).mean(_AXES)


def apply_relu(x: FeatureMap, options: ComputeOptions) -> FeatureMap:
    """Applies ReLU, and converts the result to `options.dtype`."""
    return _compute_relu(x, options)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_relu(x: FeatureMap, options: ComputeOptions) -> FeatureMap:
    return _isolate_on_cpu(jnp.maximum(x, 0).astype(options.dtype), options)


@_compute_relu.defjvp
def _compute_relu_jvp(
    options: ComputeOptions, primals: tuple[FeatureMap], tangents: tuple[FeatureMap]
) -> tuple[FeatureMap, FeatureMap]:
    """Reads the output, which the next convolution keeps anyway. `jax.nn.relu` reads the input."""
    y = _compute_relu(*primals, options)
    return y, jnp.where(y > 0, tangents[0].astype(y.dtype), 0)


def _normalize(x: FeatureMap, statistics: Statistics, scale: Vector, bias: Vector) -> FeatureMap:
    mean, variance = statistics
    return (x - mean) * (scale * jax.lax.rsqrt(variance + _EPSILON)) + bias


@partial(jax.jit, static_argnums=0)
def _compute_cotangents(
    options: ComputeOptions, residuals: tuple[FeatureMap, Statistics, Vector], cotangent: FeatureMap
) -> tuple[FeatureMap, None, Vector, Vector]:
    """Differentiates `_normalize`, given that `statistics` are those of `x`."""
    x, (mean, variance), scale = residuals
    count, inverse_deviation = x.size // len(mean), jax.lax.rsqrt(variance + _EPSILON)
    cotangent = _isolate_on_cpu(cotangent.astype(x.dtype), options)
    bias_cotangent = cotangent.astype(jnp.float32).sum(_AXES)
    x, mean, cotangent = _isolate_on_cpu((x, mean, cotangent), options)
    scale_cotangent = (cotangent * (x - mean)).sum(_AXES) * inverse_deviation
    x, mean, cotangent, slope = _isolate_on_cpu(
        (x, mean, cotangent, scale_cotangent * inverse_deviation / count), options
    )
    x_cotangent = cotangent - bias_cotangent / count - (x - mean) * slope
    x_cotangent *= scale * inverse_deviation
    return x_cotangent.astype(x.dtype), None, scale_cotangent, bias_cotangent


_normalize_batch = jax.custom_vjp(lambda _, *x: _normalize(*x), nondiff_argnums=(0,))
_normalize_batch.defvjp(lambda _, *x: (_normalize(*x), x[:3]), _compute_cotangents)


def _isolate_on_cpu(arrays: Tree, options: ComputeOptions) -> Tree:
    """Keeps the operations on the result distinct from equal ones on `arrays`.

    XLA's CPU backend fuses a conversion or a broadcast into a sum only if nothing else uses it.
    Otherwise, it stores the whole operand in float32.
    """
    return jax.lax.optimization_barrier(arrays) if options.convolution == "cpu" else arrays

"""Depthwise convolution with stride 1 and an odd kernel size, which preserves the map's size."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from biacnet_jax.models.layers import FeatureMap
from biacnet_jax.models.options import ComputeOptions

DepthwiseKernel = Float[Array, "k k 1 C"]


def convolve_depthwise(
    x: FeatureMap, kernel: DepthwiseKernel, options: ComputeOptions
) -> FeatureMap:
    """Returns a float32 map. A CPU computes it in float32, other devices in `options.dtype`."""
    if options.convolution == "cpu":
        # XLA's grouped convolution takes 25 times as long on a CPU, its gradient 60 times or more.
        return _convolve_by_shifts(x.astype(jnp.float32), kernel.astype(jnp.float32))
    return jax.lax.conv_general_dilated(
        x.astype(options.dtype),
        kernel.astype(options.dtype),
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
        precision=None if options.dtype == "float32" else "default",
    ).astype(jnp.float32)


@jax.custom_vjp
def _convolve_by_shifts(x: FeatureMap, kernel: DepthwiseKernel) -> FeatureMap:
    return _sum_shifted_products(_pad_map(x, len(kernel)), kernel)


def _compute_residuals(
    x: FeatureMap, kernel: DepthwiseKernel
) -> tuple[FeatureMap, tuple[FeatureMap, DepthwiseKernel]]:
    padded = _pad_map(x, len(kernel))
    return _sum_shifted_products(padded, kernel), (padded, kernel)


def _compute_cotangents(
    residuals: tuple[FeatureMap, DepthwiseKernel], cotangent: FeatureMap
) -> tuple[FeatureMap, DepthwiseKernel]:
    """Automatic differentiation would pad k² products, and reduce the whole map k² times."""
    padded, kernel = residuals
    flipped_kernel = jax.lax.optimization_barrier(kernel[::-1, ::-1])
    return (
        _sum_shifted_products(_pad_map(cotangent, len(kernel)), flipped_kernel),
        _compute_kernel_gradient(padded, cotangent),
    )


_convolve_by_shifts.defvjp(_compute_residuals, _compute_cotangents)


def _pad_map(x: FeatureMap, kernel_size: int) -> FeatureMap:
    """The barrier keeps XLA from recomputing `x` and its padding for each of the k² shifts."""
    padding = (kernel_size // 2, kernel_size // 2)
    return jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), padding, padding, (0, 0))))


@jax.jit
def _sum_shifted_products(padded: FeatureMap, kernel: DepthwiseKernel) -> FeatureMap:
    """Compiles to one vectorized loop. The barrier keeps each consumer from repeating it."""
    kernel_size = len(kernel)
    height, width = (size - kernel_size + 1 for size in padded.shape[1:3])
    output = sum(
        kernel[row, column] * padded[:, row : row + height, column : column + width]
        for row in range(kernel_size)
        for column in range(kernel_size)
    )
    return jax.lax.optimization_barrier(output)


def _compute_kernel_gradient(padded: FeatureMap, cotangent: FeatureMap) -> DepthwiseKernel:
    """Loops over the rows and unrolls the columns, so that the operands stay in the cache."""
    batch_size, height, width, channels = cotangent.shape
    kernel_size = padded.shape[1] - height + 1

    def accumulate_row(row: Array, total: Float[Array, "B k k C"]) -> Array:
        inputs = jax.lax.dynamic_slice_in_dim(padded, row, kernel_size, axis=1)  # (B, k, w+k-1, C)
        factors = jax.lax.dynamic_slice_in_dim(cotangent, row, 1, axis=1)  # (B, 1, w, C)
        inputs, factors = jax.lax.optimization_barrier((inputs, factors))
        return total + sum(
            inputs[:, :, column : column + kernel_size] * factors[:, :, column : column + 1]
            for column in range(width)
        )

    # The batch axis is summed last, so that a sharded batch needs one all-reduce.
    zeros = jnp.zeros((batch_size, kernel_size, kernel_size, channels))
    return jax.lax.fori_loop(0, height, accumulate_row, zeros).sum(0)[:, :, None]

"""Spatial pooling, with channels last."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce
from flax import nnx
from jaxtyping import Array, Int8

from biacnet_jax.models.layers import FeatureMap
from biacnet_jax.models.options import ComputeOptions


def apply_average_pool(x: FeatureMap) -> FeatureMap:
    """Applies 2×2 average pooling. As in PyTorch, an odd last row and column are dropped."""
    _, height, width, _ = x.shape
    return reduce(x[:, : height // 2 * 2, : width // 2 * 2], "B (h 2) (w 2) C -> B h w C", "mean")


def apply_max_pool(x: FeatureMap, options: ComputeOptions) -> FeatureMap:
    """Applies 3×3 max pooling with stride 2 and padding 1, in `options.dtype`."""
    x = x.astype(options.dtype)
    if options.convolution == "native":
        return nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    return _pool_slices(x, x.shape[1:3])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _pool_slices(x: FeatureMap, size: tuple[int, ...]) -> FeatureMap:
    """Max pooling in elementwise operations: XLA's CPU backend does not vectorize its own."""
    return _find_maxima(x, size)[0]


def _find_maxima(x: FeatureMap, size: tuple[int, ...]) -> tuple[FeatureMap, Int8[Array, "B h w C"]]:
    """Returns each window's maximum, and the row-major index of its first occurrence."""
    height, width = size
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
    x = jax.lax.optimization_barrier(x)  # Fused, the producer would be computed for each use.
    dtype, x = x.dtype, x.astype(jnp.float32)  # XLA rounds after each bfloat16 operation.
    slices = [x[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3)]
    maxima = functools.reduce(jnp.maximum, slices)
    indices = jnp.zeros(maxima.shape, jnp.int8)
    for index in reversed(range(9)):
        indices = jnp.where(slices[index] == maxima, index, indices)
    return maxima.astype(dtype), indices


def _compute_cotangent(
    size: tuple[int, ...], indices: Int8[Array, "B h w C"], cotangent: FeatureMap
) -> tuple[FeatureMap]:
    """Gathers, for each 2×2 tile of the input, from the four windows that overlap it."""
    _, height, width, _ = cotangent.shape
    indices, cotangent = jax.lax.optimization_barrier(
        [jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))) for x in (indices, cotangent)]
    )
    total = jnp.zeros((), jnp.float32)
    for i, j in itertools.product((0, 1), repeat=2):
        # The tile's coordinates in that window are negative outside of it.
        rows, columns = np.ogrid[1 - 2 * i : 3 - 2 * i, 1 - 2 * j : 3 - 2 * j]
        tile_indices = np.where((rows < 0) | (columns < 0), -1, 3 * rows + columns).astype(np.int8)
        window = np.s_[:, i : i + height, None, j : j + width, None]
        total += jnp.where(indices[window] == tile_indices[:, None, :, None], cotangent[window], 0)
    return (
        rearrange(total.astype(cotangent.dtype), "B h i w j C -> B (h i) (w j) C")[
            :, : size[0], : size[1]
        ],
    )


_pool_slices.defvjp(_find_maxima, _compute_cotangent)

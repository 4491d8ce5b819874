"""Winograd's F(2×2, 3×3) convolution, which needs 16 multiplications where the direct one needs 36.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). In float32 its rounding
error is about that of the direct convolution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from biacnet_jax.models.layers import FeatureMap

_INPUT_TRANSFORM = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], "f")
_KERNEL_TRANSFORM = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], "f") / 2
_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], "f")


def convolve_winograd(x: FeatureMap, kernel: Float[Array, "3 3 I O"]) -> FeatureMap:
    """Computes a float32 convolution with stride 1 and padding 1, in output tiles of 2×2."""
    batch_size, height, width, in_channels = x.shape
    tiles = jnp.pad(x, ((0, 0), (1, 1 + height % 2), (1, 1 + width % 2), (0, 0)))
    tiles = _transform_input_axis(_transform_input_axis(tiles, axis=-2), axis=-3)
    products = tiles.reshape(16, -1, in_channels) @ _transform_positions(_KERNEL_TRANSFORM, kernel)
    y = _transform_positions(_OUTPUT_TRANSFORM, products.reshape(4, 4, *products.shape[1:]))
    y = rearrange(y, "(i j) (B h w) O -> B (h i) (w j) O", i=2, B=batch_size, h=tiles.shape[-3])
    return y[:, :height, :width]


def _transform_input_axis(x: Array, axis: int) -> Array:
    """Transforms windows of 4 with stride 2 along `axis`, into a new leading axis of size 4."""
    x = jax.lax.optimization_barrier(x)  # Fused, the producer would be computed for each use.
    columns = _INPUT_TRANSFORM.T.reshape(4, 4, *[1] * x.ndim)
    terms = [
        column * jax.lax.slice_in_dim(x, index, x.shape[axis] - 3 + index, 2, axis % x.ndim)
        for index, column in enumerate(columns)
    ]
    return sum(terms[1:], terms[0])


def _transform_positions(matrix: np.ndarray, x: Float[Array, "n n M N"]) -> Float[Array, "P M N"]:
    """Multiplies each of the first two axes by `matrix`, and merges them."""
    return (np.kron(matrix, matrix) @ x.reshape(len(x) ** 2, -1)).reshape(-1, *x.shape[2:])

"""The positions of a ViT's patches: resampling of learned embeddings, and rotary embeddings."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from biacnet_jax.models.attention import Heads

_CUBIC_COEFFICIENT = -0.75  # PyTorch's without antialiasing. `jax.image.resize` uses -0.5.


def resample_pos_embed(
    pos_embed: Float[Array, "1 N C"],
    grid_size: int,
    prefix_count: int = 1,
    library: Literal["timm", "transformers"] = "timm",
) -> Float[Array, "1 M C"]:
    """Resizes the rows after the first `prefix_count` to `grid_size`², as `library` does."""
    old_grid_size = math.isqrt(pos_embed.shape[1] - prefix_count)
    if old_grid_size == grid_size:
        return pos_embed
    grid = rearrange(pos_embed[:, prefix_count:], "1 (h w) C -> h w C", h=old_grid_size)
    if library == "timm":
        grid = jax.image.resize(grid, (grid_size, grid_size, grid.shape[-1]), "bicubic")
    else:
        matrix = _create_cubic_matrix(old_grid_size, grid_size)
        grid = jnp.einsum("yh,hwc,xw->yxc", matrix, grid, matrix, precision="highest")
    patch_rows = rearrange(grid, "h w C -> 1 (h w) C")
    return jnp.concatenate([pos_embed[:, :prefix_count], patch_rows], axis=1)


def apply_rope(heads: Heads, prefix_count: int, temperature: float) -> Heads:
    """Rotates each channel pair (d, d + D/2) of the patch tokens by an angle, as DINOv3 does.

    The angles of the first D/4 pairs are proportional to the patch's row, the others to its column.
    """
    token_count, head_dim = heads.shape[1], heads.shape[3]
    grid_size = math.isqrt(token_count - prefix_count)
    centers = (2 * np.arange(grid_size) + 1) / grid_size - 1  # In (-1, 1) at every image size.
    wavelengths = temperature ** np.linspace(0, 1, head_dim // 4, endpoint=False)
    coordinates = np.stack(np.meshgrid(centers, centers, indexing="ij"), axis=-1)
    angles = rearrange(2 * np.pi * coordinates[..., None] / wavelengths, "h w a f -> (h w) 1 (a f)")
    angles = np.pad(angles, ((prefix_count, 0), (0, 0), (0, 0)))  # Prefix tokens are not rotated.
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(heads, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)


def _create_cubic_matrix(old_size: int, new_size: int) -> Float[np.ndarray, "new old"]:
    """Returns the weights of cubic convolution with four taps and replicated borders."""
    centers = (np.arange(new_size)[:, None] + 0.5) * old_size / new_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    x, a = np.abs(centers - taps), _CUBIC_COEFFICIENT
    weights = np.where(x <= 1, (x - 1) * ((a + 2) * x**2 - x - 1), a * (x - 1) * (x - 2) ** 2)
    one_hot_taps = np.eye(old_size)[taps.clip(0, old_size - 1)]
    return np.einsum("nt,nto->no", weights, one_hot_taps).astype(np.float32)

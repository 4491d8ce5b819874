"""The geometry of Swin's attention windows: partition, shift mask and relative position bias."""

import math
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from biacnet_jax.models.layers import FeatureMap

Windows = Float[Array, "B windows N C"]
BiasTable = Float[Array, "offsets H"]
"""A bias for each head and each of the (2 × window size − 1)² offsets between two positions."""

_MASKED_SCORE = -100.0  # Finite, as in the published models.
_MIN_SPACING_RATIO, _MAX_SPACING_RATIO, _SPACING_TOLERANCE = 1.01, 1.5, 1e-6


@dataclass(frozen=True)
class WindowLayout:
    """The windows of one block.

    As in timm, the map is shifted first and then padded with zeros, which are attended to.
    """

    grid_size: int
    window_size: int
    shift: int

    @classmethod
    def from_grid(cls, grid_size: int, window_size: int, *, is_shifted: bool) -> Self:
        """A map that fits into one window is its own window, and is not shifted."""
        if grid_size <= window_size:
            return cls(grid_size, grid_size, shift=0)
        return cls(grid_size, window_size, window_size // 2 if is_shifted else 0)

    @property
    def padded_size(self) -> int:
        return math.ceil(self.grid_size / self.window_size) * self.window_size

    def partition_map(self, x: FeatureMap) -> Windows:
        padding = (0, self.padded_size - self.grid_size)
        x = jnp.roll(x, -self.shift, axis=(1, 2)) if self.shift else x
        x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
        size = self.window_size
        return rearrange(x, "B (h p) (w q) C -> B (h w) (p q) C", p=size, q=size)

    def merge_windows(self, windows: Windows) -> FeatureMap:
        """Inverts `partition_map`."""
        size, count = self.window_size, self.padded_size // self.window_size
        x = rearrange(windows, "B (h w) (p q) C -> B (h p) (w q) C", h=count, p=size)
        x = x[:, : self.grid_size, : self.grid_size]
        return jnp.roll(x, self.shift, axis=(1, 2)) if self.shift else x

    def compute_attention_bias(self, table: BiasTable) -> Float[Array, "#windows H N N"]:
        """Returns the position bias, plus a mask between positions that only the shift joined."""
        size = self.window_size
        rows, columns = np.divmod(np.arange(size**2), size)
        row_offsets, column_offsets = (x[:, None] - x + size - 1 for x in (rows, columns))
        bias = table.T[None, :, row_offsets * (2 * size - 1) + column_offsets]
        if not self.shift:
            return bias
        is_wrapped = np.arange(self.padded_size) >= self.padded_size - self.shift
        region_map = 2 * is_wrapped[:, None] + is_wrapped
        # Compared on the device: as a constant, the mask would be N times larger.
        regions = rearrange(jnp.asarray(region_map), "(h p) (w q) -> (h w) 1 (p q)", p=size, q=size)
        return bias + jnp.where(regions[..., None] == regions[..., None, :], 0, _MASKED_SCORE)


def resample_bias_table(table: BiasTable, window_size: int) -> BiasTable:
    """Resizes `table` for `window_size` as timm does: bilinearly, from geometric spacing."""
    old_radius, radius = math.isqrt(len(table)) // 2, window_size - 1
    if old_radius == radius:
        return table
    old_offsets, offsets = _get_geometric_offsets(old_radius, radius), range(-radius, radius + 1)
    basis = np.eye(len(old_offsets))
    weights = np.stack([np.interp(offsets, old_offsets, x) for x in basis], 1).astype(np.float32)
    grid = rearrange(table, "(h w) H -> h w H", h=len(old_offsets))
    grid = jnp.einsum("ph,qw,hwH->pqH", weights, weights, grid, precision="highest")
    return rearrange(grid, "p q H -> (p q) H")


def _get_geometric_offsets(count: int, radius: int) -> np.ndarray:
    """Returns 0 and `count` offsets on each side, whose gaps 1, r, r², ... add up to `radius`.

    The ratio r is bounded, so a smaller window receives nearly the center of the table.
    """
    low, high, gaps = _MIN_SPACING_RATIO, _MAX_SPACING_RATIO, np.zeros(0)
    while high - low > _SPACING_TOLERANCE:
        ratio = (low + high) / 2
        gaps = ratio ** np.arange(count)
        low, high = (low, ratio) if gaps.sum() > radius else (ratio, high)
    return np.concatenate([-gaps.cumsum()[::-1], [0], gaps.cumsum()])

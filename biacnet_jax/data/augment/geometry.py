"""Random resized crop, flips and rotation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from biacnet_jax.data.augment.sampler import UniformSampler

ChannelsFirstImage = Float[Array, "3 H W"]
Range = tuple[float, float]

_ATTEMPT_COUNT = 10


class Box(NamedTuple):
    corner: Float[Array, "2"]
    """The top and left coordinates, in pixels."""
    extent: Float[Array, "2"]
    """The height and width, in pixels."""


def sample_box_extents(
    sampler: UniformSampler, shape: Array, area_range: Range, ratio_range: Range
) -> Float[Array, "T 2"]:
    """Returns candidate heights and widths.

    The area is a uniform fraction of that of `shape`. The ratio of width to height is log-uniform.
    """
    (min_area, max_area), (min_log_ratio, max_log_ratio) = area_range, map(math.log, ratio_range)
    areas = shape.prod() * sampler.sample_uniform(_ATTEMPT_COUNT, low=min_area, high=max_area)
    ratios = jnp.exp(sampler.sample_uniform(_ATTEMPT_COUNT, low=min_log_ratio, high=max_log_ratio))
    return jnp.sqrt(jnp.stack([areas / ratios, areas * ratios], axis=1)).round()


def sample_box_corner(sampler: UniformSampler, shape: Array, extent: Array) -> Float[Array, "2"]:
    max_corner = shape - extent
    return jnp.minimum(jnp.floor(sampler.sample_uniform(2) * (max_corner + 1)), max_corner)


def sample_crop_box(
    sampler: UniformSampler, shape: Float[Array, "2"], area_range: Range, ratio_range: Range
) -> Box:
    """Returns the first candidate that fits, or else the largest center crop in `ratio_range`."""
    extents = sample_box_extents(sampler, shape, area_range, ratio_range)
    is_valid = ((extents > 0) & (extents <= shape)).all(1)
    max_extent = jnp.stack([shape[1] / ratio_range[0], shape[0] * ratio_range[1]]).round()
    fallback_extent = jnp.minimum(shape, max_extent)
    extent = jnp.where(is_valid.any(), extents[is_valid.argmax()], fallback_extent)
    corner = jnp.where(
        is_valid.any(), sample_box_corner(sampler, shape, extent), (shape - extent) // 2
    )
    return Box(corner, extent)


def crop_and_resize(image: ChannelsFirstImage, box: Box, output_size: int) -> ChannelsFirstImage:
    """Resamples `box`, which may have fractional edges, with an antialiased bilinear filter."""
    row_weights, column_weights = (
        _build_resampling_matrix(input_size, box.corner[axis], box.extent[axis], output_size)
        for axis, input_size in enumerate(image.shape[1:])
    )
    return jnp.einsum("chw,yh,xw->cyx", image, row_weights, column_weights, precision="highest")


def _build_resampling_matrix(
    input_size: int, start: Array, length: Array, output_size: int
) -> Float[Array, "output_size input_size"]:
    step = length / output_size
    input_centers = jnp.arange(input_size) + 0.5
    output_centers = start + step * (jnp.arange(output_size) + 0.5)
    distances = jnp.abs(input_centers - output_centers[:, None])
    weights = jax.nn.relu(1 - distances / jnp.maximum(step, 1))
    weights *= (input_centers + 0.5 > start) & (input_centers - 0.5 < start + length)
    return weights / weights.sum(1, keepdims=True)


def flip_image(
    image: ChannelsFirstImage, horizontal: ArrayLike, vertical: ArrayLike
) -> ChannelsFirstImage:
    image = jnp.where(horizontal, image[:, :, ::-1], image)
    return jnp.where(vertical, image[:, ::-1], image)


def rotate_image(image: ChannelsFirstImage, degrees: ArrayLike) -> ChannelsFirstImage:
    """Rotates counterclockwise about the center, with nearest-neighbor sampling and zero fill."""
    _, height, width = image.shape
    center_row, center_column = (height - 1) / 2, (width - 1) / 2
    y, x = jnp.arange(height)[:, None] - center_row, jnp.arange(width) - center_column
    sine, cosine = jnp.sin(jnp.deg2rad(degrees)), jnp.cos(jnp.deg2rad(degrees))
    rows = (sine * x + cosine * y + center_row).round().astype(int)
    columns = (cosine * x - sine * y + center_column).round().astype(int)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return is_inside * image.reshape(3, -1).take(rows * width + columns, axis=1, mode="clip")


def create_box_mask(box: Box, height: int, width: int) -> Bool[Array, "H W"]:
    rows = jnp.arange(height)[:, None] - box.corner[0]
    columns = jnp.arange(width) - box.corner[1]
    return (rows >= 0) & (rows < box.extent[0]) & (columns >= 0) & (columns < box.extent[1])

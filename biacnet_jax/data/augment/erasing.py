"""Random erasing, which is applied after normalization."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from biacnet_jax.config import AugmentConfig
from biacnet_jax.data.augment.geometry import (
    Box,
    create_box_mask,
    sample_box_corner,
    sample_box_extents,
)
from biacnet_jax.data.augment.sampler import UniformSampler

ChannelsLastImage = Float[Array, "H W 3"]


def sample_erasing_box(sampler: UniformSampler, image_size: int, config: AugmentConfig) -> Box:
    """Returns a box, which is empty with probability 1 - `config.erase` or if no candidate fits."""
    shape = jnp.full(2, float(image_size))
    # In torchvision's RandomErasing, the ratio is that of height to width.
    extents = sample_box_extents(sampler, shape, config.erase_area, config.erase_ratio)[:, ::-1]
    is_valid = (extents < shape).all(1)
    extent = extents[is_valid.argmax()] * (is_valid.any() & sampler.sample_bernoulli(config.erase))
    return Box(sample_box_corner(sampler, shape, extent), extent)


def erase_box(
    image: ChannelsLastImage, box: Box, fill_value: Float[Array, "... 3"]
) -> ChannelsLastImage:
    return jnp.where(create_box_mask(box, *image.shape[:2])[..., None], fill_value, image)

"""Color jitter and grayscale conversion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from biacnet_jax.config import AugmentConfig
from biacnet_jax.data.augment.geometry import ChannelsFirstImage
from biacnet_jax.data.augment.sampler import UniformSampler

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


class ColorJitterParams(NamedTuple):
    order: Int[Array, "4"]
    """The order in which the four adjustments are applied."""
    factors: Float[Array, "4"]
    """The brightness, contrast and saturation factors, and the hue shift."""


def sample_color_jitter(sampler: UniformSampler, config: AugmentConfig) -> ColorJitterParams:
    jitter_range = jnp.array([config.brightness, config.contrast, config.saturation, config.hue])
    factors = jnp.array([1, 1, 1, 0]) + jitter_range * sampler.sample_uniform(4, low=-1)
    return ColorJitterParams(sampler.sample_uniform(4).argsort(), factors)


def apply_color_jitter(image: ChannelsFirstImage, params: ColorJitterParams) -> ChannelsFirstImage:
    # Under `vmap` each image has its own order. To run the expensive hue shift only once, there are
    # three blends before it and three after it, and the inactive ones get the factor 1.
    hue_position = jnp.argmax(params.order == HUE)

    def apply_blends(
        image: ChannelsFirstImage, positions: range, is_active: Array
    ) -> ChannelsFirstImage:
        for position in positions:
            adjustment = params.order[position]
            factor = jnp.where(is_active[position], params.factors[adjustment], 1)
            image = _blend_image(image, adjustment, factor)
        return image

    image = apply_blends(image, range(3), jnp.arange(4) < hue_position)
    image = shift_hue(image, params.factors[HUE])
    return apply_blends(image, range(1, 4), jnp.arange(4) > hue_position)


def to_grayscale(image: ChannelsFirstImage) -> Float[Array, "H W"]:
    red, green, blue = image
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _blend_image(image: ChannelsFirstImage, adjustment: Array, factor: Array) -> ChannelsFirstImage:
    """Blends with black (brightness), the mean gray level (contrast) or grayscale (saturation)."""
    grayscale = to_grayscale(image)
    baseline = (adjustment == CONTRAST) * grayscale.mean() + (adjustment == SATURATION) * grayscale
    return jnp.clip(factor * image + (1 - factor) * baseline, 0, 1)


def shift_hue(image: ChannelsFirstImage, hue_shift: ArrayLike) -> ChannelsFirstImage:
    """Rotates the HSV hue by `hue_shift`, a fraction of the full circle."""
    red, green, blue = image
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    divisor = jnp.where(chroma > 0, chroma, 1)
    hue_sector = jnp.where(
        value == red,
        (green - blue) / divisor,
        jnp.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    phase = hue_sector + 6 * hue_shift + jnp.array([5, 3, 1])[:, None, None]
    phase -= 6 * jnp.floor(phase / 6)
    return value - chroma * jnp.clip(jnp.minimum(phase, 4 - phase), 0, 1)

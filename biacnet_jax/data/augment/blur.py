"""Gaussian blur."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from biacnet_jax.data.augment.geometry import ChannelsFirstImage


def apply_gaussian_blur(
    image: ChannelsFirstImage, kernel_size: int, sigma: ArrayLike
) -> ChannelsFirstImage:
    """Applies a separable Gaussian filter with reflection padding. `kernel_size` must be odd."""
    _, height, width = image.shape
    radius = kernel_size // 2
    weights = jax.nn.softmax(-0.5 * (jnp.arange(-radius, radius + 1) / sigma) ** 2)
    padded = jnp.pad(image, ((0, 0), (radius, radius), (radius, radius)), "reflect")
    rows = jnp.asarray(sum(weights[i] * padded[:, i : i + height] for i in range(kernel_size)))
    return jnp.asarray(sum(weights[i] * rows[:, :, i : i + width] for i in range(kernel_size)))

"""Composes the transforms in the paper's order."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from biacnet_jax.config.resolved import ResolvedAugmentConfig
from biacnet_jax.data.augment.blur import apply_gaussian_blur
from biacnet_jax.data.augment.color import apply_color_jitter, sample_color_jitter, to_grayscale
from biacnet_jax.data.augment.erasing import ChannelsLastImage, erase_box, sample_erasing_box
from biacnet_jax.data.augment.geometry import (
    Box,
    crop_and_resize,
    flip_image,
    rotate_image,
    sample_crop_box,
)
from biacnet_jax.data.augment.mixing import MixupParams, create_identity_mixup, mix_images
from biacnet_jax.data.augment.sampler import UniformSampler
from biacnet_jax.data.preprocessing import Preprocessing


def augment_batch(
    key: PRNGKeyArray,
    pixels: UInt8[Array, "B H W 3"],
    original_shapes: Int[Array, "B 2"],
    config: ResolvedAugmentConfig,
    preprocessing: Preprocessing,
) -> tuple[Float[Array, "B S S 3"], MixupParams]:
    """Returns the augmented and normalized model input, and how its examples were mixed.

    `original_shapes` holds the height and width of each image before it was resized to `pixels`.
    """
    if not config.enabled:
        shape = (len(pixels), preprocessing.image_size, preprocessing.image_size, 3)
        pixels = jax.image.resize(pixels.astype(float), shape, "bilinear", precision="highest")
        return preprocessing.normalise(pixels), create_identity_mixup(len(pixels))
    image_key, mixing_key = jax.random.split(key)
    images = augment_images(image_key, pixels, original_shapes, config, preprocessing)
    if not (config.mixup or config.cutmix):
        return images, create_identity_mixup(len(pixels))
    return mix_images(mixing_key, images, config)


def augment_images(
    key: PRNGKeyArray,
    pixels: UInt8[Array, "B H W 3"],
    original_shapes: Int[Array, "B 2"],
    config: ResolvedAugmentConfig,
    preprocessing: Preprocessing,
) -> Float[Array, "B S S 3"]:
    """Applies the per-image transforms, which are all but mixup and CutMix."""
    size = preprocessing.image_size
    horizontal_probability, vertical_probability = config.flip_probabilities

    # Gaussian noise costs more than all other transforms, so the batch shares one noise image.
    sampler_key, noise_key = jax.random.split(key)
    if config.erase_value:
        fill_value = jnp.array(config.erase_value)
    else:
        fill_value = jax.random.normal(noise_key, (size, size, 3))

    def augment_image(key: PRNGKeyArray, pixels: Array, original_shape: Array) -> ChannelsLastImage:
        sampler = UniformSampler(key)
        image = rearrange(pixels, "H W C -> C H W") / 255

        # The box is sampled in the original aspect ratio, and scaled to the square cached image.
        box = sample_crop_box(sampler, original_shape, config.crop_area, config.crop_ratio)
        scale = len(pixels) / original_shape
        image = crop_and_resize(image, Box(box.corner * scale, box.extent * scale), size)
        image = flip_image(
            image,
            horizontal=sampler.sample_bernoulli(horizontal_probability),
            vertical=sampler.sample_bernoulli(vertical_probability),
        )
        rotation_fraction = sampler.sample_uniform(low=-1)
        if config.rotation:
            image = rotate_image(image, config.rotation * rotation_fraction)
        image = apply_color_jitter(image, sample_color_jitter(sampler, config))
        if config.grey:
            image = jnp.where(sampler.sample_bernoulli(config.grey), to_grayscale(image), image)
        if config.blur:
            sigma = sampler.sample_uniform(low=config.blur_sigma[0], high=config.blur_sigma[1])
            image = apply_gaussian_blur(image, config.blur_kernel, sigma)

        image = preprocessing.normalise(255 * rearrange(image, "C H W -> H W C"))
        if config.erase:
            image = erase_box(image, sample_erasing_box(sampler, size, config), fill_value)
        return image

    keys = jax.random.split(sampler_key, len(pixels))
    return jax.vmap(augment_image)(keys, pixels, original_shapes.astype(float))

"""Fixed views: augmentations that depend only on an image's content and the view's number."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8, UInt32

from biacnet_jax.config.resolved import ResolvedAugmentConfig
from biacnet_jax.data.augment.pipeline import augment_images
from biacnet_jax.data.preprocessing import Preprocessing


def to_key_data(checksums: np.ndarray) -> UInt32[np.ndarray, "B 2"]:
    """Returns the first 64 bits of each hexadecimal checksum."""
    return np.array([[int(x[:8], 16), int(x[8:16], 16)] for x in checksums], np.uint32)


@partial(jax.jit, static_argnames=("config", "preprocessing"))
def augment_views(
    eval_images: Float[Array, "B S S 3"],
    pixels: UInt8[Array, "B H W 3"],
    original_shapes: Int[Array, "B 2"],
    key_data: UInt32[Array, "B 2"],
    views: Int[Array, " B"],
    config: ResolvedAugmentConfig,
    preprocessing: Preprocessing,
) -> Float[Array, "B S S 3"]:
    """Returns the normalized `eval_images` for view 0, and otherwise the augmented `pixels`."""

    def augment_view(pixels: Array, original_shape: Array, key_data: Array, view: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), view)
        return augment_images(key, pixels[None], original_shape[None], config, preprocessing)[0]

    images = jax.vmap(augment_view)(pixels, original_shapes, key_data, views)
    return jnp.where(views[:, None, None, None] == 0, eval_images, images)

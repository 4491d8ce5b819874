"""Mixup and CutMix, which combine each image of a batch with another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from biacnet_jax.config import AugmentConfig
from biacnet_jax.data.augment.geometry import Box, create_box_mask

Images = Float[Array, "B S S 3"]


class MixupParams(NamedTuple):
    """How a batch was mixed. The loss applies the same mixing to the targets."""

    is_active: Bool[Array, ""]
    mixing_weight: Float[Array, ""]
    """λ, the weight of the original example. It is 1 in a batch that is not mixed."""
    permutation: Int[Array, " B"]
    """The index of the example that each example is mixed with."""

    def blend_batch(self, batch: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
        """Mixes a batch of images or of one-hot labels."""
        return self.mixing_weight * batch + (1 - self.mixing_weight) * batch[self.permutation]


def mix_images(
    key: PRNGKeyArray, images: Images, config: AugmentConfig
) -> tuple[Images, MixupParams]:
    """Applies mixup with probability `config.mixup`, CutMix with `config.cutmix`, or neither."""
    method_key, weight_key, permutation_key, box_key = jax.random.split(key, 4)
    method_sample, alpha = jax.random.uniform(method_key), config.mixup_alpha
    mixing_weight = jax.random.beta(weight_key, alpha, alpha) if alpha else 1.0
    params = MixupParams(
        method_sample < config.mixup + config.cutmix,
        jnp.where(method_sample < config.mixup, mixing_weight, 1.0),
        jax.random.permutation(permutation_key, len(images)),
    )
    if not config.cutmix:
        return params.blend_batch(images), params
    image_size = images.shape[1]
    box = sample_cutmix_box(box_key, image_size, config.cutmix_alpha)
    mask = create_box_mask(box, image_size, image_size)
    mask &= params.is_active & (method_sample >= config.mixup)
    images = jnp.where(mask[..., None], images[params.permutation], params.blend_batch(images))
    return images, params._replace(mixing_weight=params.mixing_weight - mask.mean())


def sample_cutmix_box(key: PRNGKeyArray, image_size: int, alpha: float) -> Box:
    """Returns a square of relative area 1 − λ around a random pixel. It may cross the border."""
    weight_key, center_key = jax.random.split(key)
    radius = image_size * jnp.sqrt(1 - jax.random.beta(weight_key, alpha, alpha)) // 2
    center = jax.random.randint(center_key, (2,), 0, image_size)
    return Box(center - radius, jnp.full(2, 2 * radius))


def create_identity_mixup(batch_size: int) -> MixupParams:
    return MixupParams(jnp.array(False), jnp.array(1.0), jnp.arange(batch_size))

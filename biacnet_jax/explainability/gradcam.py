"""Grad-CAM (Section 3.5) and Grad-CAM++, on one of the network's feature maps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from biacnet_jax.models import BIACNet
from biacnet_jax.models.biacnet import FeatureMaps, Logits
from biacnet_jax.models.layers import FeatureMap

SaliencyMaps = Float[Array, "B h w"]
ChannelWeights = Float[Array, "B 1 1 C"]
TargetIndex = Int[Array, ""] | int
"""The index of the class to explain, or `PREDICTED_CLASS` for each image's own prediction."""
PREDICTED_CLASS = -1


def compute_target_score(logits: Logits, target: TargetIndex) -> Float[Array, ""]:
    """Returns the target's logit, summed over the batch.

    The images of a batch are independent, so the gradient of the sum holds each image's gradient.
    """
    class_indices = jnp.where(target == PREDICTED_CLASS, logits.argmax(-1), target)
    return (jax.nn.one_hot(class_indices, logits.shape[-1]) * logits).sum()


def compute_grad_cam(
    model: BIACNet,
    maps: FeatureMaps,
    layer: str = "fused",
    method: str = "gradcam",
    target: TargetIndex = PREDICTED_CLASS,
) -> SaliencyMaps:
    """Returns each image's unnormalized map at `layer`, from the feature maps of a forward pass."""
    # Each layer's activations, and the part of the network between them and the fused map.
    layers: dict[str, tuple[FeatureMap, Callable[[FeatureMap], FeatureMap]]] = {
        "fused": (maps.fused, lambda x: x),
        "global": (maps.global_stream, lambda x: model.fuse_streams(x, maps.local_stream)[0]),
        "local": (maps.local_stream, lambda x: model.fuse_streams(maps.global_stream, x)[0]),
        "backbone": (maps.features, lambda x: model.refine_features(x).fused),
    }
    activations, to_fused = layers[layer]

    def compute_score(x: FeatureMap) -> Float[Array, ""]:
        return compute_target_score(model.forward_head(to_fused(x)), target)

    gradients = jax.grad(compute_score)(activations)
    if method == "gradcam++":
        weights = _compute_plus_plus_weights(activations, gradients)
    else:
        weights = gradients.mean((1, 2), keepdims=True)  # Eq. 17
    return jax.nn.relu((weights * activations).sum(-1))  # Eq. 18


def _compute_plus_plus_weights(activations: FeatureMap, gradients: FeatureMap) -> ChannelWeights:
    denominator = 2 * gradients**2 + (activations * gradients**3).sum((1, 2), keepdims=True)
    coefficients = gradients**2 / jnp.where(denominator == 0, 1, denominator)
    return (coefficients * jax.nn.relu(gradients)).sum((1, 2), keepdims=True)

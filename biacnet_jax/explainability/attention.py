"""Gradient × value saliency, for backbones with attention.

All tokens of a fine-tuned ViT's last block carry the class, the background tokens most strongly, so
Grad-CAM on them misses the lesion. This method scores the patches that attention reads it from.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from biacnet_jax.explainability.gradcam import SaliencyMaps, TargetIndex, compute_target_score
from biacnet_jax.models import BIACNet
from biacnet_jax.models.biacnet import FeatureMaps
from biacnet_jax.models.layers import Images


def compute_attention_cam(
    model: BIACNet, images: Images, target: TargetIndex
) -> tuple[SaliencyMaps, FeatureMaps]:
    """Returns ReLU(Σ_d V · ∂y/∂V) for each patch's values V, and the forward pass's feature maps.

    The result is summed over the heads of the blocks that the backbone's value scales cover.
    """

    def compute_score(value_scales: dict[int, Array]) -> tuple[Array, FeatureMaps]:
        feature_maps = model.feature_maps(images, value_scales=value_scales)
        return compute_target_score(model.forward_head(feature_maps.fused), target), feature_maps

    # At s = 1, the gradient with respect to a scale s on V is Σ_d V · ∂y/∂V.
    unit_scales = model.backbone.make_value_scales(len(images))  # (B, heads, N) for each block
    gradients, feature_maps = jax.grad(compute_score, has_aux=True)(unit_scales)
    relevance = jax.nn.relu(jnp.stack(list(gradients.values()))).sum((0, 2))  # (B, N)
    return model.backbone.to_patch_grid(relevance), feature_maps

"""Selects the saliency method for a model and an `ExplainConfig`, and runs it."""

from typing import NamedTuple, Self

from jaxtyping import Array, Float

from biacnet_jax.config import ExplainConfig, ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.explainability.attention import compute_attention_cam
from biacnet_jax.explainability.gradcam import SaliencyMaps, TargetIndex, compute_grad_cam
from biacnet_jax.models import BIACNet
from biacnet_jax.models.biacnet import Logits
from biacnet_jax.models.layers import Images
from biacnet_jax.models.registry import get_backbone_config

_METHOD_TITLES = {"gradcam": "Grad-CAM", "gradcam++": "Grad-CAM++"}
_LAYER_DESCRIPTIONS = {
    "fused": "the fused map",
    "global": "the global stream",
    "local": "the local stream",
    "backbone": "the backbone's map",
}


class SaliencyMethod(NamedTuple):
    """`explain.layer` and `explain.method` with `auto` resolved. `str` gives a description.

    Attributes:
        layer: `attention`, `fused`, `global`, `local` or `backbone`.
        method: `gradcam` or `gradcam++`, or None for the layer `attention`.
    """

    layer: str
    method: str | None

    @classmethod
    def from_config(cls, config: ExplainConfig, model: ModelConfig) -> Self:
        """Resolves `auto` to the backbone's default, or to the reference's for `released`.

        Raises:
            UserError: If the model does not support the requested layer or method.
        """
        layer, method, backbone = config.layer, config.method, get_backbone_config(model)
        if layer == "auto":
            layer = backbone.default_saliency_layer
            if model.is_released or (layer == "attention" and method != "auto"):
                layer = "fused"
        if layer != "attention":
            if model.class_token:
                raise UserError(
                    "This model classifies from its class token, so it has no feature map for "
                    "Grad-CAM. Leave the layer and the method unset."
                )
            default_method = "gradcam++" if model.is_released else "gradcam"
            return cls(layer, default_method if method == "auto" else method)
        if not backbone.has_attention:
            raise UserError(f"{model.backbone} has no attention. Select another layer.")
        if method != "auto":
            raise UserError(f"{method} needs a feature map. Select a layer other than attention.")
        return cls(layer, None)

    def __str__(self) -> str:
        if self.method is None:
            return "gradient × value in the attention of the upper half of the ViT's blocks"
        return f"{_METHOD_TITLES[self.method]} on {_LAYER_DESCRIPTIONS[self.layer]}"

    @property
    def title(self) -> str:
        """The title of the heatmap's panel in a figure."""
        if self.method is None:
            return "Attention's values × gradient"
        return f"{_METHOD_TITLES[self.method]}, {self.layer}"

    def compute_maps(
        self, model: BIACNet, images: Images, target: TargetIndex
    ) -> tuple[SaliencyMaps, Logits, Float[Array, "B h w"]]:
        """Returns the raw maps, the logits, and the gate's mean over the channels."""
        if self.method is None:
            raw_maps, feature_maps = compute_attention_cam(model, images, target)
        else:
            feature_maps = model.feature_maps(images)
            raw_maps = compute_grad_cam(model, feature_maps, self.layer, self.method, target)
        return raw_maps, model.forward_head(feature_maps.fused), feature_maps.gate.mean(-1)

"""The `model` section of the config."""

import dataclasses
from typing import Annotated, Literal, Self

from pydantic import Field

from biacnet_jax.config.backbone_args import BackboneArgs
from biacnet_jax.config.validation import (
    NonNegativeInt,
    PathString,
    PositiveInt,
    ProperFraction,
    config_section,
)
from biacnet_jax.errors import UserError

STREAM_SWITCHES = ("global_stream", "local_stream", "communication", "gate")
"""The fields of `ModelConfig` that enable the parts which BIAC-Net adds to its backbone."""

Variant = Literal["paper", "released"]


@config_section("model.")
class ModelConfig:
    """The architecture and its initial weights.

    Raises:
        UserError: A key is unknown, a value is invalid, or two settings conflict.
    """

    backbone: PathString = "vit_base_patch16_224"
    """Backbone: [a timm name, a hub repository, a weights file or a model
    directory](weights.md#backbones)."""
    backbone_args: BackboneArgs = BackboneArgs()
    """[Backbone arguments](weights.md#backbone-arguments) that replace those of the named
    architecture or of the checkpoint, as a mapping or as `num_heads=12,act_layer=quick_gelu`."""
    pretrained: bool = True
    """Pretrained weights. If false, the backbone is initialized randomly."""
    variant: Variant | None = None
    """Model variant: `paper` or [`released`](parity.md#the-two-variants). If unset, it is the
    variant of a BIAC-Net given as the backbone, and otherwise `paper`."""
    image_size: PositiveInt = 224
    """Input resolution in pixels. For a ViT it must be a multiple of the patch size, such as 14 for
    DINOv2, and the position embedding is interpolated. For other backbones, prefer a multiple of
    32."""
    num_classes: Annotated[int, Field(ge=2)] | None = None
    """Number of classes. Training takes it from the data; set it only to [build the module
    yourself](python.md#your-own-loop)."""
    global_stream: bool = True
    """Global stream (CBAM). If false, the stream is the backbone's feature map."""
    local_stream: bool = True
    """Local stream (depthwise separable convolution). If false, the stream is the backbone's
    feature map."""
    communication: bool = True
    """Bidirectional communication between the global and the local stream."""
    steps: NonNegativeInt | None = None
    """Number of communication steps, T. If unset, it is 4, or 1 for the `released` variant."""
    alpha: float | None = None
    """Communication coefficient α, from the local to the global stream. A number fixes it; if
    unset, it is learned, starting at 0."""
    beta: float | None = None
    """Communication coefficient β, from the global to the local stream. A number fixes it; if
    unset, it is learned, starting at 0."""
    gate: bool = True
    """Gated fusion of the two streams. If false, `merge` selects the fusion."""
    merge: Literal["mean", "sum", "concatenate"] = "mean"
    """Fusion of the streams if `gate` is false: `mean`, `sum` or `concatenate`."""
    class_token: bool = False
    """Class-token pooling, for a ViT that has a class token. `global_stream`, `local_stream`,
    `communication` and `gate` must be false."""
    dropout: ProperFraction = 0.2
    """Dropout rate before the classifier."""

    def __post_init__(self) -> None:
        if self.merge != "mean" and self.gate:
            raise UserError("model.merge replaces the gate. Set model.gate=false with it.")
        enabled = [name for name in STREAM_SWITCHES if getattr(self, name)]
        if self.class_token and not self.is_backbone_only:
            settings = [f"model.{name}=false" for name in enabled] or ["model.merge=mean"]
            raise UserError(
                "model.class_token leaves no feature map to refine. Set model.class_token=false "
                f"and train.patch_dropout=0 or, to keep the token, {', '.join(settings)}."
            )

    @property
    def is_released(self) -> bool:
        """Whether the variant is that of the reference implementation."""
        return self.variant == "released"

    @property
    def is_backbone_only(self) -> bool:
        """Whether the classifier reads the backbone's own output, as in timm."""
        return self.merge == "mean" and not any(getattr(self, name) for name in STREAM_SWITCHES)

    def resolve_defaults(self) -> Self:
        """Returns a copy in which `variant` and `steps` are set."""
        steps = (1 if self.is_released else 4) if self.steps is None else self.steps
        return dataclasses.replace(self, variant=self.variant or "paper", steps=steps)

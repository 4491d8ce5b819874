"""The Backbone interface: a frozen config that describes an architecture, and its Flax module."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self, get_type_hints

import pydantic
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError, suggest_name
from biacnet_jax.models.layers import FeatureMap, Images, with_full_precision
from biacnet_jax.models.options import ComputeOptions
from weights_conversion import KeyMapping

BACKBONE_PREFIX = "backbone."
"""The prefix of the backbone's weights in a state dict."""

ValueScales = Float[Array, "B H N"]
"""A factor on the attention values of each head and token, in one block."""

_RESIZING_STEP, _MIN_RESIZED_IMAGE_SIZE = 16, 64


class Backbone(nnx.Module):
    """A Flax module that maps images to a feature map.

    A subclass implements `forward_features`; the other methods belong to optional capabilities of
    its `BackboneConfig`. Its variables must be `nnx.Param` or the statistics of `nnx.BatchNorm`.
    Their attribute paths are the keys of the saved weights. As in Flax, name a matrix `kernel`:
    by default only kernels get weight decay, and in bfloat16 inference only they are cast.
    """

    @with_full_precision
    def __call__(self, images: Images, **inputs: Any) -> FeatureMap:
        """Calls `forward_features` with TF32 disabled, so that a GPU gives a CPU's results."""
        return self.forward_features(images, **inputs)

    def forward_features(self, images: Images) -> FeatureMap:
        """Computes the feature map F (Eq. 6).

        Args:
            images: Normalized images, of shape (B, H, W, 3).

        Returns:
            A float32 array of shape (B, grid_size, grid_size, num_features).
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward_features.")

    def normalize_pooled(self, pooled: Float[Array, "B C"]) -> Float[Array, "B C"]:
        """Applies a normalization that the architecture has between its pooling and its classifier.

        It is called only if `ModelConfig.is_backbone_only`. The streams need normalized input, so
        for any other model `forward_features` applies that layer to each position instead.

        Args:
            pooled: The spatial mean of the feature map.

        Returns:
            The classifier's input. By default, `pooled` itself.
        """
        return pooled

    def sample_drop_path_mask(self, keys: PRNGKeyArray, rate: float) -> Any:
        """Samples the residual branches to drop. Needed if `supports_drop_path` is set.

        Args:
            keys: One PRNG key per image.
            rate: The drop probability in the last block.

        Returns:
            The `drop_path_mask` keyword argument of `forward_features`.

        Raises:
            UserError: If the backbone has no stochastic depth.
        """
        raise UserError(f"{type(self).__name__} does not support stochastic depth.")

    def make_value_scales(self, batch_size: int) -> dict[int, ValueScales]:
        """Creates the inputs that attention saliency differentiates. Needed with `has_attention`.

        Args:
            batch_size: The number of images.

        Returns:
            The `value_scales` keyword argument of `forward_features`: ones of shape
            (batch_size, num_heads, token_count), by the index of each block to be explained.

        Raises:
            UserError: If the backbone has no attention.
        """
        raise UserError(f"{type(self).__name__} has no attention.")

    def to_patch_grid(self, tokens: Float[Array, "B N ..."]) -> Float[Array, "B h w ..."]:
        """Arranges per-token values by image position. Needed with `has_attention`.

        Args:
            tokens: An array of shape (B, token_count, ...).

        Returns:
            The values of the patch tokens, of shape (B, grid_size, grid_size, ...).

        Raises:
            UserError: If the backbone has no attention.
        """
        raise UserError(f"{type(self).__name__} has no attention.")


@dataclass(frozen=True)
class BackboneConfig(ABC):
    """The hyperparameters and capabilities of one backbone architecture.

    A subclass is a frozen dataclass that defines `num_features`, `output_stride` and
    `create_module`. The defaults of the other members describe a convolutional network that takes
    any image size, and has neither BatchNorm, stochastic depth nor pretrained weights.

    Attributes:
        pretrained_tag: timm's tag of the default pretrained weights. It needs a `key_mapping`.
        has_convolutions: Whether the module has spatial convolutions, whose gradients a CPU
            must compute outside of any compiled loop.
        has_batch_statistics: Whether the module has BatchNorm, which rules out gradient
            accumulation.
        supports_drop_path: Whether the module implements stochastic depth.
        default_drop_path_rate: The value of an unset `train.stochastic_depth` in a long run, if
            the module implements it.
        has_class_token: Whether the module returns its class token as a 1×1 feature map if
            `model.class_token` is set.
        has_attention: Whether the module consists of transformer blocks, and implements
            `make_value_scales` and `to_patch_grid`.
        default_saliency_layer: What `explain.layer=auto` selects for the `paper` variant:
            "attention", or "fused" for Grad-CAM.
    """

    pretrained_tag: str | None = field(default=None, kw_only=True)

    has_convolutions: ClassVar[bool] = True
    has_batch_statistics: ClassVar[bool] = False
    supports_drop_path: ClassVar[bool] = False
    default_drop_path_rate: ClassVar[float] = 0.2
    has_class_token: ClassVar[bool] = False
    has_attention: ClassVar[bool] = False
    default_saliency_layer: ClassVar[Literal["attention", "fused"]] = "fused"

    @property
    @abstractmethod
    def num_features(self) -> int:
        """The channel count of the feature map. CBAM needs 16 or more."""

    @property
    @abstractmethod
    def output_stride(self) -> int:
        """The distance in pixels between two positions of the feature map."""

    @abstractmethod
    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> Backbone:
        """Creates the module with random float32 weights.

        Args:
            model_config: The config of the whole model, for its `image_size` and `class_token`.
            options: The dtype and the kernels to compute with. A backbone may ignore them.
            rngs: The random streams for initialization.

        Returns:
            The module.
        """

    @property
    def family_name(self) -> str:
        """The family's name in messages, such as "ViT". By default, taken from the class name."""
        return type(self).__name__.removesuffix("Config")

    @property
    def image_size_multiple(self) -> int:
        """The number by which every valid image size is divisible."""
        return 1

    @property
    def block_count(self) -> int:
        """The number of blocks or stages that `train.trainable_blocks` counts.

        It is 0 unless the module is a `StagedBackbone`: any other trains or freezes as a whole.
        """
        return 0

    @property
    def supports_patch_dropout(self) -> bool:
        """Whether the module implements `StagedBackbone.drop_patches`."""
        return False

    @property
    def key_mapping(self) -> KeyMapping | None:
        """The PyTorch names of the weights, for pretrained weights and `.pth` files."""
        return None

    def replace_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Applies `model.backbone_args`.

        Args:
            arguments: New values of this dataclass's fields.

        Returns:
            A copy with those values, converted to the types of their fields.

        Raises:
            UserError: If a name is not a field, or a value is invalid.
        """
        if not arguments:
            return self
        names = [x.name for x in fields(self) if x.name != "pretrained_tag"]
        types, values = get_type_hints(type(self), include_extras=True), {}
        for name, value in arguments.items():
            if name not in names:
                raise UserError(
                    f"model.backbone_args has {name}, which is not an argument of a "
                    f"{self.family_name}. {suggest_name(name, names)}"
                )
            try:
                values[name] = pydantic.TypeAdapter(types[name]).validate_python(value)
            except pydantic.ValidationError as error:
                reason = error.errors()[0]["msg"]
                raise UserError(
                    f"{name} in model.backbone_args cannot be {value!r}. {reason}."
                ) from None
        return replace(self, **values)

    def get_grid_size(self, image_size: int) -> int:
        """Computes the height and width of the feature map.

        Args:
            image_size: The height and width of the input, in pixels.

        Returns:
            `image_size / output_stride`, rounded up.

        Raises:
            UserError: If `image_size` is not divisible by `image_size_multiple`.
        """
        multiple = self.image_size_multiple
        if image_size % multiple:
            raise UserError(
                f"model.image_size={image_size} must be a multiple of {multiple} for this "
                f"{self.family_name}. Try {max(round(image_size / multiple), 1) * multiple}."
            )
        return math.ceil(image_size / self.output_stride)

    def round_image_size(self, image_size: float) -> int:
        """Rounds a reduced image size, for progressive resizing.

        Args:
            image_size: The requested size, in pixels.

        Returns:
            The nearest multiple of `image_size_multiple` (of 16 if any size is valid) that is 64
            or more.
        """
        step = self.image_size_multiple if self.image_size_multiple > 1 else _RESIZING_STEP
        return step * max(round(image_size / step), math.ceil(_MIN_RESIZED_IMAGE_SIZE / step))

    def get_layer_decay_exponent(self, weight_name: str) -> int:
        """Locates a weight in depth, for layer-wise learning-rate decay.

        Args:
            weight_name: The weight's attribute path in the module, such as "blocks.0.mlp.bias".

        Returns:
            The power of `train.layer_decay` that scales its learning rate: 0 after the last block,
            1 in it, `block_count` in the first, and `block_count + 1` in the stem. With
            `train.trainable_blocks=N`, weights above N are frozen. By default, it is always 1.
        """
        return 1

    def resample_weight(self, weight_name: str, weight: Array, image_size: int) -> Array:
        """Adapts a weight whose shape depends on the image size, such as a position embedding.

        Args:
            weight_name: The weight's attribute path in the module.
            weight: Its value for any image size. It may be a tracer.
            image_size: The new image size.

        Returns:
            The value for `image_size`. By default, `weight` itself.
        """
        return weight

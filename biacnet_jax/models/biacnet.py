"""BIAC-Net: backbone, two streams, communication, fusion and head (Figure 2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BackboneConfig
from biacnet_jax.models.cbam import CBAM
from biacnet_jax.models.communication import Communication, Streams
from biacnet_jax.models.fusion import GatedFusion, merge_streams
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.layers import FeatureMap, Images, Linear, with_full_precision
from biacnet_jax.models.local import DepthwiseSeparable
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.pooling import apply_average_pool
from biacnet_jax.models.registry import get_backbone_config

Logits = Float[Array, "B K"]


class FeatureMaps(NamedTuple):
    """The intermediate feature maps of a forward pass, each of shape (B, h, w, C).

    Attributes:
        features: The backbone's output F (Eq. 6).
        global_stream: The global stream after communication.
        local_stream: The local stream after communication.
        fused: The input of the head (Eq. 13). It has 2C channels if `merge` is "concatenate".
        gate: The weight M of the global stream in `fused` (Eq. 12), or 0.5 without a gate.
    """

    features: FeatureMap
    global_stream: FeatureMap
    local_stream: FeatureMap
    fused: FeatureMap
    gate: FeatureMap


class BIACNet(nnx.Module):
    """The BIAC-Net module, which maps normalized images to logits.

    The weights are initialized randomly, and are always float32. A disabled stream is the identity.
    The `released` variant connects the same layers as the reference implementation does.

    Args:
        config: The architecture, with `num_classes` set.
        dtype: The dtype of matrix multiplications and convolutions.
        options: The dtype and the kernels; it takes precedence over `dtype`. By default, the
            fastest kernels for `dtype` on the current device.
        rngs: The random streams for initialization and dropout.

    Raises:
        UserError: If `num_classes` is unset, or the backbone is unknown or does not support
            `image_size` or `class_token`.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        options: ComputeOptions | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config = config.resolve_defaults()
        if config.num_classes is None:
            raise UserError("BIACNet needs the number of classes. Set model.num_classes.")
        backbone_config = get_backbone_config(config)
        _validate_backbone_support(config, backbone_config)
        options = options or select_compute_options(config, dtype)
        channels = backbone_config.num_features

        # The order of construction determines which initial weights a seed gives.
        self.backbone = backbone_config.create_module(config, options=options, rngs=rngs)
        self.global_stream = CBAM(channels, rngs=rngs) if config.global_stream else None
        self.local_stream = (
            DepthwiseSeparable(channels, use_gelu=config.is_released, options=options, rngs=rngs)
            if config.local_stream
            else None
        )
        self.communication = (
            Communication(channels, config, options=options, rngs=rngs)
            if config.communication and config.steps
            else None
        )
        self.fusion = GatedFusion(channels, options=options, rngs=rngs) if config.gate else None
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        fused_channels = 2 * channels if config.merge == "concatenate" else channels
        self.classifier = Linear(fused_channels, config.num_classes, rngs=rngs)

    def __call__(
        self, images: Images, dropout_keys: PRNGKeyArray | None = None, drop_path_rate: float = 0
    ) -> Logits:
        """Computes the logits.

        Args:
            images: Normalized images, of shape (B, image_size, image_size, 3).
            dropout_keys: One PRNG key per image. By default, dropout uses the module's own stream.
            drop_path_rate: The stochastic depth rate of the backbone's last block. A positive rate
                needs `dropout_keys`.

        Returns:
            The logits, of shape (B, num_classes).

        Raises:
            UserError: If `images` has another shape, or stochastic depth cannot be applied.
        """
        backbone_inputs = self.sample_backbone_inputs(dropout_keys, drop_path_rate)
        return self.forward_head(self.feature_maps(images, **backbone_inputs).fused, dropout_keys)

    def sample_backbone_inputs(
        self, dropout_keys: PRNGKeyArray | None, drop_path_rate: float
    ) -> dict[str, Any]:
        """Samples the random inputs of the backbone.

        Args:
            dropout_keys: One PRNG key per image.
            drop_path_rate: The stochastic depth rate of the backbone's last block.

        Returns:
            The keyword argument `drop_path_mask`, or none if the rate is 0.

        Raises:
            UserError: If stochastic depth cannot be applied.
        """
        if not drop_path_rate:
            return {}
        if dropout_keys is None:
            raise UserError(f"drop_path_rate={drop_path_rate} needs dropout_keys.")
        return {"drop_path_mask": self.backbone.sample_drop_path_mask(dropout_keys, drop_path_rate)}

    def feature_maps(self, images: Images, **backbone_inputs: Any) -> FeatureMaps:
        """Computes everything before the head (Eq. 6–13).

        Args:
            images: Normalized images, of shape (B, image_size, image_size, 3).
            **backbone_inputs: Keyword arguments for the backbone's `forward_features`.

        Returns:
            The backbone's output, both streams, the fused feature map and the gate.

        Raises:
            UserError: If `images` or the backbone's output has another shape.
        """
        size = self.config.image_size
        if images.shape[1:] != (size, size, 3):
            raise UserError(
                f"The images have shape {images.shape}. Pass (batch, {size}, {size}, 3), with the "
                "channels last, or change model.image_size."
            )
        features = self.backbone(images, **backbone_inputs)  # Eq. 6
        validate_feature_shape(self.config, features.shape)
        return self.refine_features(features)

    @with_full_precision
    def refine_features(self, features: FeatureMap) -> FeatureMaps:
        """Applies the streams, communication and fusion (Eq. 7–13).

        Args:
            features: The backbone's output, of shape (B, h, w, C).

        Returns:
            `features`, both streams, the fused feature map and the gate.
        """
        global_map, local_map = self._compute_streams(features)
        if self.config.is_released:
            coarse_global, coarse_local = self._compute_streams(apply_average_pool(features))
            global_map += jax.image.resize(coarse_global, features.shape, "bilinear")
            local_map += jax.image.resize(coarse_local, features.shape, "bilinear")
        fused, gate = self.fuse_streams(global_map, local_map)
        return FeatureMaps(features, global_map, local_map, fused, gate)

    @with_full_precision
    def fuse_streams(
        self, global_map: FeatureMap, local_map: FeatureMap
    ) -> tuple[FeatureMap, FeatureMap]:
        """Fuses the streams with the gate (Eq. 12, 13) or, without one, by `config.merge`.

        Args:
            global_map: The global stream, of shape (B, h, w, C).
            local_map: The local stream, of the same shape.

        Returns:
            The fused feature map and the gate.
        """
        if self.fusion:
            return self.fusion(global_map, local_map)
        fused = merge_streams(global_map, local_map, self.config.merge)
        return fused, jnp.full_like(global_map, 0.5)

    def pool_features(self, fused: FeatureMap) -> Float[Array, "B C"]:
        """Applies global average pooling (Eq. 14).

        Args:
            fused: The fused feature map, of shape (B, h, w, C).

        Returns:
            The classifier's input, of shape (B, C).
        """
        pooled = fused.mean((1, 2))
        return self.backbone.normalize_pooled(pooled) if self.config.is_backbone_only else pooled

    @with_full_precision
    def forward_head(self, fused: FeatureMap, dropout_keys: PRNGKeyArray | None = None) -> Logits:
        """Applies global average pooling, dropout and the classifier (Eq. 14, 15).

        Args:
            fused: The fused feature map, of shape (B, h, w, C).
            dropout_keys: One PRNG key per image. By default, dropout uses the module's own stream.

        Returns:
            The logits, of shape (B, num_classes).
        """
        pooled = self.pool_features(fused)
        if dropout_keys is None:
            pooled = self.dropout(pooled)
        else:
            pooled = jax.vmap(self.dropout)(pooled, rngs=dropout_keys)
        return self.classifier(pooled)  # Eq. 15

    def initialize_new_layers(self) -> None:
        """Sets the classifier's kernel to zero and the local stream's kernels to the identity.

        Randomly initialized layers would distort a pretrained feature map and its first gradients.
        """
        self.classifier.kernel[...] *= 0
        if self.local_stream:
            self.local_stream.initialize_identity()

    def _compute_streams(self, features: FeatureMap) -> Streams:
        streams = self._apply_streams(features, features)
        if self.communication:
            return self.communication(streams, features, self._apply_streams)  # Eq. 10, 11
        return streams

    def _apply_streams(self, global_input: FeatureMap, local_input: FeatureMap) -> Streams:
        return (
            self.global_stream(global_input) if self.global_stream else global_input,  # Eq. 7, 8
            self.local_stream(local_input) if self.local_stream else local_input,  # Eq. 9
        )


def _validate_backbone_support(config: ModelConfig, backbone_config: BackboneConfig) -> None:
    grid_size = backbone_config.get_grid_size(config.image_size)
    if config.is_released and grid_size < 2:
        raise UserError(
            f"model.image_size={config.image_size} is too small for the second scale of the "
            f"released variant. Use {max(2 * backbone_config.output_stride, 64)} or more."
        )
    if config.class_token and not backbone_config.has_class_token:
        raise UserError(
            f"{config.backbone} has no class token. Set model.class_token=false and, for "
            "training, train.patch_dropout=0."
        )


def validate_feature_shape(config: ModelConfig, shape: tuple[int, ...]) -> None:
    backbone_config = get_backbone_config(config)
    grid_size = 1 if config.class_token else backbone_config.get_grid_size(config.image_size)
    channels = backbone_config.num_features
    if shape[1:] != (grid_size, grid_size, channels):
        raise UserError(
            f"forward_features of {config.backbone} returned shape {shape} for "
            f"{config.image_size} px, but its config declares (batch, {grid_size}, {grid_size}, "
            f"{channels}). Return a channels-last feature map, and check num_features and "
            "output_stride, or override get_grid_size."
        )

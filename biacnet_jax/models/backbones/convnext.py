"""The ConvNeXt (arXiv:2201.03545) and ConvNeXt V2 (arXiv:2301.00808) backbones, as in timm."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from biacnet_jax.config import ModelConfig
from biacnet_jax.models.backbones.hierarchical import (
    STEM_STRIDE,
    HierarchicalBackbone,
    HierarchicalConfig,
    Stage,
    extract_patches,
)
from biacnet_jax.models.depthwise import convolve_depthwise
from biacnet_jax.models.layers import (
    FeatureMap,
    Images,
    Linear,
    create_layer_norm,
    gelu,
    kernel_init,
)
from biacnet_jax.models.options import ComputeOptions
from weights_conversion.convnext import DEFAULT_LAYER_SCALE, ConvNeXtKeyMapping

_KERNEL_SIZE, _MLP_RATIO, _GRN_EPSILON = 7, 4, 1e-6


@dataclass(frozen=True)
class ConvNeXtConfig(HierarchicalConfig):
    dims: tuple[int, ...]
    """The channel count of each stage."""
    conv_mlp: bool = False
    """Whether PyTorch stores the MLPs as 1×1 convolutions. The function is the same."""
    use_grn: bool = False
    """Whether the MLPs have global response normalization, as in ConvNeXt V2."""
    ls_init_value: float | None = DEFAULT_LAYER_SCALE
    """The initial LayerScale, or None for no LayerScale."""
    norm_eps: PositiveFloat = 1e-6
    """The epsilon of every LayerNorm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_stage_values("dims")

    @property
    def num_features(self) -> int:
        return self.dims[-1]

    @property
    def key_mapping(self) -> ConvNeXtKeyMapping:
        return ConvNeXtKeyMapping(
            self.depths, self.dims, self.conv_mlp, self.use_grn, self.ls_init_value, self.norm_eps
        )

    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> "ConvNeXt":
        return ConvNeXt(self, model_config, options=options, rngs=rngs)

    def get_grid_size(self, image_size: int) -> int:
        """Rounds down: each downsampling layer drops an odd last row and column."""
        self._validate_image_size(image_size)
        return image_size // self.output_stride


def _create_config(
    third_depth: int, first_dim: int, pretrained_tag: str, *, is_v2: bool = False
) -> ConvNeXtConfig:
    is_small = first_dim < 96  # The sizes below "tiny".
    depth = 2 if is_small else 3
    return ConvNeXtConfig(
        depths=(depth, depth, third_depth, depth),
        dims=tuple(first_dim * 2**index for index in range(4)),
        conv_mlp=is_small,
        use_grn=is_v2,
        ls_init_value=None if is_v2 else DEFAULT_LAYER_SCALE,
        pretrained_tag=pretrained_tag,
    )


CONVNEXT_CONFIGS = {
    "convnext_atto": _create_config(6, 40, "d2_in1k"),
    "convnext_femto": _create_config(6, 48, "d1_in1k"),
    "convnext_pico": _create_config(6, 64, "d1_in1k"),
    "convnext_nano": _create_config(8, 80, "in12k_ft_in1k"),
    "convnext_tiny": _create_config(9, 96, "in12k_ft_in1k"),
    "convnext_small": _create_config(27, 96, "in12k_ft_in1k"),
    "convnext_base": _create_config(27, 128, "fb_in22k_ft_in1k"),
    "convnext_large": _create_config(27, 192, "fb_in22k_ft_in1k"),
    "convnext_xlarge": _create_config(27, 256, "fb_in22k_ft_in1k"),
    "convnext_xxlarge": ConvNeXtConfig(
        (3, 4, 30, 3),
        (384, 768, 1536, 3072),
        norm_eps=1e-5,
        pretrained_tag="clip_laion2b_soup_ft_in1k",
    ),
    "convnextv2_atto": _create_config(6, 40, "fcmae_ft_in1k", is_v2=True),
    "convnextv2_femto": _create_config(6, 48, "fcmae_ft_in1k", is_v2=True),
    "convnextv2_pico": _create_config(6, 64, "fcmae_ft_in1k", is_v2=True),
    "convnextv2_nano": _create_config(8, 80, "fcmae_ft_in22k_in1k", is_v2=True),
    "convnextv2_tiny": _create_config(9, 96, "fcmae_ft_in22k_in1k", is_v2=True),
    "convnextv2_base": _create_config(27, 128, "fcmae_ft_in22k_in1k", is_v2=True),
    "convnextv2_large": _create_config(27, 192, "fcmae_ft_in22k_in1k", is_v2=True),
}


class DepthwiseConvolution(nnx.Module):
    def __init__(self, channels: int, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.options = options
        kernel_shape = (_KERNEL_SIZE, _KERNEL_SIZE, 1, channels)
        self.kernel = nnx.Param(kernel_init(rngs.params(), kernel_shape))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return convolve_depthwise(x, self.kernel[...], self.options) + self.bias[...]


class GlobalResponseNorm(nnx.Module):
    """Scales each channel by its spatial L2 norm, relative to the mean over the channels."""

    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.zeros(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = x.astype(jnp.float32)
        squares = jnp.square(x).sum((1, 2), keepdims=True)  # (B, 1, 1, C)
        # The GELU of an inactive channel is exactly 0, where the square root has no gradient.
        norms = jnp.sqrt(jnp.maximum(squares, jnp.finfo(jnp.float32).tiny))
        responses = norms / (norms.mean(-1, keepdims=True) + _GRN_EPSILON)
        return x * (1 + self.scale[...] * responses) + self.bias[...]


class Block(nnx.Module):
    def __init__(
        self, config: ConvNeXtConfig, channels: int, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        hidden_channels, layer_scale = _MLP_RATIO * channels, config.ls_init_value
        self.depthwise = DepthwiseConvolution(channels, options=options, rngs=rngs)
        self.norm = create_layer_norm(channels, config.norm_eps, rngs=rngs)
        self.hidden = Linear(channels, hidden_channels, options=options, rngs=rngs)
        self.response_norm = GlobalResponseNorm(hidden_channels) if config.use_grn else None
        self.output = Linear(hidden_channels, channels, options=options, rngs=rngs)
        self.layer_scale = (
            None if layer_scale is None else nnx.Param(jnp.full(channels, layer_scale, jnp.float32))
        )

    def __call__(self, x: FeatureMap, drop_path_mask: Float[Array, "1 B"] | None) -> FeatureMap:
        hidden = gelu(self.hidden(self.norm(self.depthwise(x))))
        residual = self.output(self.response_norm(hidden) if self.response_norm else hidden)
        if self.layer_scale is not None:
            residual *= self.layer_scale[...]
        if drop_path_mask is not None:
            residual *= drop_path_mask[0, :, None, None, None]
        return x + residual


class Downsample(nnx.Module):
    """LayerNorm, then a 2×2 convolution with stride 2."""

    def __init__(
        self, config: ConvNeXtConfig, stage_index: int, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        in_channels, out_channels = config.dims[stage_index - 1 : stage_index + 1]
        self.norm = create_layer_norm(in_channels, config.norm_eps, rngs=rngs)
        self.projection = Linear(4 * in_channels, out_channels, options=options, rngs=rngs)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.projection(extract_patches(self.norm(x), 2))


class ConvNeXt(HierarchicalBackbone):
    branch_count = 1

    def __init__(
        self,
        config: ConvNeXtConfig,
        model_config: ModelConfig,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.options = config, options
        self.is_backbone_only = model_config.is_backbone_only
        create_norm = partial(create_layer_norm, epsilon=config.norm_eps, rngs=rngs)
        patch_dim = 3 * STEM_STRIDE**2
        self.patch_embedding = Linear(patch_dim, config.dims[0], options=options, rngs=rngs)
        self.stem_norm = create_norm(config.dims[0])
        self.stages = nnx.List(
            Stage(
                Downsample(config, index, options=options, rngs=rngs) if index else None,
                (Block(config, channels, options=options, rngs=rngs) for _ in range(depth)),
            )
            for index, (depth, channels) in enumerate(zip(config.depths, config.dims, strict=True))
        )
        self.norm = create_norm(config.num_features)

    def forward_stem(self, images: Images) -> FeatureMap:
        return self.stem_norm(self.patch_embedding(extract_patches(images, STEM_STRIDE)))

    def forward_output(self, x: FeatureMap) -> FeatureMap:
        x = x.astype(jnp.float32)
        return x if self.is_backbone_only else self.norm(x)

    def normalize_pooled(self, pooled: Float[Array, "B C"]) -> Float[Array, "B C"]:
        return self.norm(pooled)

"""The Swin Transformer backbones (arXiv:2103.14030), as in timm."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float
from pydantic import PositiveInt

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.hierarchical import (
    STEM_STRIDE,
    HierarchicalBackbone,
    HierarchicalConfig,
    Stage,
    extract_patches,
)
from biacnet_jax.models.backbones.swin_windows import WindowLayout, resample_bias_table
from biacnet_jax.models.layers import MLP, FeatureMap, Images, Linear, create_layer_norm
from biacnet_jax.models.options import ComputeOptions
from weights_conversion.swin import SwinKeyMapping

_MLP_RATIO = 4
_create_norm = partial(create_layer_norm, epsilon=1e-5)


@dataclass(frozen=True)
class SwinConfig(HierarchicalConfig):
    embed_dim: PositiveInt
    """The channel count of the first stage. It doubles in each later one."""
    num_heads: tuple[int, ...]
    """The number of attention heads in each stage."""
    window_size: PositiveInt = 7
    """The height and width of an attention window. A smaller feature map is one window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_stage_values("num_heads")
        if any(dim % heads for dim, heads in zip(self.dims, self.num_heads, strict=True)):
            raise UserError(
                f"num_heads={list(self.num_heads)} must divide the channel counts of the stages, "
                f"{list(self.dims)}. Change num_heads or embed_dim in model.backbone_args."
            )

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.embed_dim * 2**index for index in range(self.block_count))

    @property
    def num_features(self) -> int:
        return self.dims[-1]

    @property
    def key_mapping(self) -> SwinKeyMapping:
        return SwinKeyMapping(self.depths, self.embed_dim, self.num_heads, self.window_size)

    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> "Swin":
        return Swin(self, model_config.image_size, options=options, rngs=rngs)

    def get_grid_size(self, image_size: int) -> int:
        self._validate_image_size(image_size)
        return self.get_window_layout(image_size, self.block_count - 1).grid_size

    def get_window_layout(
        self, image_size: int, stage_index: int, block_index: int = 0
    ) -> WindowLayout:
        """The stem drops partial patches, whereas patch merging pads a map of odd size."""
        grid_size = math.ceil(image_size // STEM_STRIDE / 2**stage_index)
        return WindowLayout.from_grid(grid_size, self.window_size, is_shifted=block_index % 2 == 1)

    def resample_weight(self, weight_name: str, weight: Array, image_size: int) -> Array:
        match weight_name.split("."):
            case ["stages", stage_index, *_, "bias_table"]:
                layout = self.get_window_layout(image_size, int(stage_index))
                return resample_bias_table(weight, layout.window_size)
        return weight


def _create_config(
    third_depth: int, embed_dim: int, window_size: int, pretrained_tag: str = "ms_in22k_ft_in1k"
) -> SwinConfig:
    num_heads = tuple(embed_dim // 32 * 2**index for index in range(4))
    depths = (2, 2, third_depth, 2)
    return SwinConfig(depths, embed_dim, num_heads, window_size, pretrained_tag=pretrained_tag)


SWIN_CONFIGS = {
    "swin_tiny_patch4_window7_224": _create_config(6, 96, 7, "ms_in1k"),
    "swin_small_patch4_window7_224": _create_config(18, 96, 7),
    "swin_base_patch4_window7_224": _create_config(18, 128, 7),
    "swin_base_patch4_window12_384": _create_config(18, 128, 12),
    "swin_large_patch4_window7_224": _create_config(18, 192, 7),
    "swin_large_patch4_window12_384": _create_config(18, 192, 12),
}


class WindowAttention(nnx.Module):
    def __init__(
        self,
        channels: int,
        num_heads: int,
        layout: WindowLayout,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads, self.layout = num_heads, layout
        self.qkv = Linear(channels, 3 * channels, options=options, rngs=rngs)
        self.output = Linear(channels, channels, options=options, rngs=rngs)
        offset_count = (2 * layout.window_size - 1) ** 2
        self.bias_table = nnx.Param(0.02 * rngs.params.normal((offset_count, num_heads)))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        query, key, value = (
            rearrange(projection, "B W N (H D) -> B W H N D", H=self.num_heads)
            for projection in jnp.split(self.qkv(self.layout.partition_map(x)), 3, axis=-1)
        )
        scores = jnp.einsum("...qd,...kd->...qk", query * query.shape[-1] ** -0.5, key)
        scores += self.layout.compute_attention_bias(self.bias_table[...])
        weights = jax.nn.softmax(scores).astype(value.dtype)
        heads = rearrange(weights @ value, "B W H N D -> B W N (H D)")
        return self.output(self.layout.merge_windows(heads))


class Block(nnx.Module):
    def __init__(
        self,
        channels: int,
        num_heads: int,
        layout: WindowLayout,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_norm = _create_norm(channels, rngs=rngs)
        self.attention = WindowAttention(channels, num_heads, layout, options=options, rngs=rngs)
        self.mlp_norm = _create_norm(channels, rngs=rngs)
        self.mlp = MLP(channels, _MLP_RATIO * channels, use_bias=True, options=options, rngs=rngs)

    def __call__(self, x: FeatureMap, drop_path_mask: Float[Array, "2 B"] | None) -> FeatureMap:
        attention_scale, mlp_scale = (
            (1, 1) if drop_path_mask is None else drop_path_mask[..., None, None, None]
        )
        x += attention_scale * self.attention(self.attention_norm(x))
        return x + mlp_scale * self.mlp(self.mlp_norm(x))


class PatchMerging(nnx.Module):
    def __init__(self, out_channels: int, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.norm = _create_norm(2 * out_channels, rngs=rngs)
        self.projection = Linear(
            2 * out_channels, out_channels, use_bias=False, options=options, rngs=rngs
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        padding = (0, x.shape[1] % 2)
        x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
        # The published weights expect the four positions in column-major order.
        x = rearrange(x, "B (h p) (w q) C -> B h w (q p C)", p=2, q=2)
        return self.projection(self.norm(x))


class Swin(HierarchicalBackbone):
    branch_count = 2

    def __init__(
        self, config: SwinConfig, image_size: int, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        self.config, self.options = config, options
        patch_dim = 3 * STEM_STRIDE**2
        self.patch_embedding = Linear(patch_dim, config.embed_dim, options=options, rngs=rngs)
        self.stem_norm = _create_norm(config.embed_dim, rngs=rngs)
        self.stages = nnx.List[Stage]()
        for index, depth in enumerate(config.depths):
            channels, num_heads = config.dims[index], config.num_heads[index]
            layouts = (config.get_window_layout(image_size, index, x) for x in range(depth))
            downsample = PatchMerging(channels, options=options, rngs=rngs) if index else None
            blocks = (Block(channels, num_heads, x, options=options, rngs=rngs) for x in layouts)
            self.stages.append(Stage(downsample, blocks))
        self.norm = _create_norm(config.num_features, rngs=rngs)

    def forward_stem(self, images: Images) -> FeatureMap:
        return self.stem_norm(self.patch_embedding(extract_patches(images, STEM_STRIDE)))

    def forward_output(self, x: FeatureMap) -> FeatureMap:
        return self.norm(x)

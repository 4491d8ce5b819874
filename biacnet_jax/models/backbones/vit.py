"""The Vision Transformer backbones (Section 3.2)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange, repeat
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BackboneConfig, ValueScales
from biacnet_jax.models.backbones.blocks import call_block
from biacnet_jax.models.backbones.drop_path import DropPathMask, sample_drop_path_mask
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.backbones.vit_blocks import Block, Tokens
from biacnet_jax.models.backbones.vit_positions import resample_pos_embed
from biacnet_jax.models.layers import FeatureMap, Images, Linear, create_layer_norm
from biacnet_jax.models.options import ComputeOptions
from weights_conversion.vit import ViTKeyMapping
from weights_conversion.vit_architecture import ViTArchitecture


@dataclass(frozen=True)
class ViTConfig(ViTArchitecture, BackboneConfig):
    """A Vision Transformer. `ViTArchitecture` describes the fields."""

    supports_drop_path = True
    has_convolutions = False
    has_attention = True
    default_saliency_layer = "attention"

    def __post_init__(self) -> None:
        _validate_ranges(self)
        _validate_combination(self)

    @property
    def has_class_token(self) -> bool:  # type: ignore[override]
        return self.class_token

    @property
    def supports_patch_dropout(self) -> bool:
        return not self.has_rope  # The rotation depends on a token's index.

    @property
    def num_features(self) -> int:
        return self.embed_dim

    @property
    def output_stride(self) -> int:
        return self.patch_size

    @property
    def image_size_multiple(self) -> int:
        return self.patch_size

    @property
    def block_count(self) -> int:
        return self.depth

    @property
    def key_mapping(self) -> ViTKeyMapping:
        return ViTKeyMapping(self)

    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> "ViT":
        return ViT(self, model_config, options=options, rngs=rngs)

    def get_layer_decay_exponent(self, weight_name: str) -> int:
        match weight_name.split("."):
            case ["norm", *_]:
                return 0
            case ["blocks", block_index, *_]:
                return self.depth - int(block_index)
        return self.depth + 1

    def resample_weight(self, weight_name: str, weight: Array, image_size: int) -> Array:
        if weight_name == "pos_embed":
            grid_size, library = self.get_grid_size(image_size), self.pos_embed_resampling
            return resample_pos_embed(weight, grid_size, self.prefix_position_count, library)
        return weight


class ViT(StagedBackbone):
    """Matmuls run in `options.dtype`; the residual stream, norms and softmax stay in float32."""

    config: ViTConfig

    def __init__(
        self,
        config: ViTConfig,
        model_config: ModelConfig,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.options = config, options
        self.grid_size = config.get_grid_size(model_config.image_size)
        self.returns_class_token = model_config.class_token
        self.normalizes_after_pooling = config.fc_norm and model_config.is_backbone_only
        embed_dim, patch_dim = config.embed_dim, 3 * config.patch_size**2
        self.patch_embedding = Linear(
            patch_dim, embed_dim, use_bias=not config.pre_norm, options=options, rngs=rngs
        )

        def sample_tokens(token_count: int) -> nnx.Param:
            return nnx.Param(0.02 * rngs.params.normal((1, token_count, embed_dim)))

        position_count = config.prefix_position_count + self.grid_size**2
        self.class_token = nnx.Param(jnp.zeros((1, 1, embed_dim))) if config.class_token else None
        self.register_tokens = sample_tokens(config.reg_tokens) if config.reg_tokens else None
        self.pos_embed = None if config.has_rope else sample_tokens(position_count)
        create_norm = partial(create_layer_norm, embed_dim, config.norm_eps, rngs=rngs)
        self.pre_norm = create_norm() if config.pre_norm else None
        self.blocks = nnx.List(
            Block(config, options=options, rngs=rngs) for _ in range(config.depth)
        )
        self.norm = create_norm()

    def forward_stem(self, images: Images) -> Tokens:
        size = self.config.patch_size
        patches = rearrange(images, "B (h p) (w q) c -> B (h w) (p q c)", p=size, q=size)
        prefixes = [
            repeat(prefix[...], "1 N C -> B N C", B=images.shape[0])
            for prefix in (self.class_token, self.register_tokens)
            if prefix is not None
        ]
        tokens = jnp.concatenate([*prefixes, self.patch_embedding(patches).astype("float32")], 1)
        if self.pos_embed is not None:
            padding = self.config.prefix_token_count - self.config.prefix_position_count
            pos_embed = self.pos_embed[...]
            tokens += jnp.pad(pos_embed, ((0, 0), (padding, 0), (0, 0))) if padding else pos_embed
        return self.pre_norm(tokens) if self.pre_norm else tokens

    def forward_blocks(
        self,
        tokens: Tokens,
        indices: range,
        value_scales: Mapping[int, ValueScales] | None = None,
        drop_path_mask: DropPathMask | None = None,
    ) -> Tokens:
        """With `model.class_token`, the last block returns only that token, as (B, 1, C)."""
        for index in indices:
            tokens = call_block(
                self.blocks[index],
                self.options,
                tokens,
                (value_scales or {}).get(index),
                None if drop_path_mask is None else drop_path_mask[index],
                is_class_token_only=self.returns_class_token and index == self.config.depth - 1,
            )
        return tokens

    def forward_output(self, tokens: Tokens) -> FeatureMap:
        """Returns the patch tokens as a grid or, with `model.class_token`, that token as 1×1."""
        if not self.normalizes_after_pooling:
            tokens = self.norm(tokens)
        return tokens[:, None, :1] if self.returns_class_token else self.to_patch_grid(tokens)

    def normalize_pooled(self, pooled: Float[Array, "B C"]) -> Float[Array, "B C"]:
        return self.norm(pooled) if self.normalizes_after_pooling else pooled

    def sample_drop_path_mask(self, keys: PRNGKeyArray, rate: float) -> DropPathMask:
        return sample_drop_path_mask(keys, rate, len(self.blocks), branch_count=2)

    def drop_patches(self, tokens: Tokens, keys: PRNGKeyArray, rate: float) -> Tokens:
        prefix_count = self.config.prefix_token_count
        patch_count = tokens.shape[1] - prefix_count
        kept_count = max(int(patch_count * (1 - rate)), 1)

        def sample_indices(key: PRNGKeyArray) -> Array:
            scores = jax.random.uniform(jax.random.fold_in(key, 2), (patch_count,))  # 1: drop path.
            patch_indices = prefix_count + jax.lax.top_k(scores, kept_count)[1]
            return jnp.concatenate([jnp.arange(prefix_count), patch_indices])

        return jax.vmap(lambda image_tokens, key: image_tokens[sample_indices(key)])(tokens, keys)

    def make_value_scales(self, batch_size: int) -> dict[int, ValueScales]:
        """Covers the upper half of the blocks."""
        token_count = self.config.prefix_token_count + self.grid_size**2
        ones = jnp.ones((batch_size, self.config.num_heads, token_count))
        return dict.fromkeys(range(len(self.blocks) // 2, len(self.blocks)), ones)

    def to_patch_grid(self, tokens: Float[Array, "B N ..."]) -> Float[Array, "B h w ..."]:
        patches = tokens[:, self.config.prefix_token_count :]
        return rearrange(patches, "B (h w) ... -> B h w ...", h=self.grid_size)


def _validate_ranges(config: ViTConfig) -> None:
    integer_names = ("embed_dim", "depth", "num_heads", "patch_size")
    for name in (*integer_names, "mlp_ratio", "init_values", "norm_eps", "rope_temperature"):
        value = getattr(config, name)
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"A ViT's {name} must be positive and finite, but is {value}.")
    if config.reg_tokens < 0:
        raise UserError(f"A ViT's reg_tokens must be 0 or more, but is {config.reg_tokens}.")


def _validate_combination(config: ViTConfig) -> None:
    """Rejects what is inconsistent, and what timm has no model for."""
    width = f"embed_dim={config.embed_dim}"
    is_packed, is_swiglu = config.mlp_layer == "swiglu_packed", config.mlp_layer != "mlp"
    problems = {
        f"num_heads={config.num_heads} must divide {width}": config.embed_dim % config.num_heads,
        f"mlp_ratio={config.mlp_ratio} is too small for {width}": config.mlp_dim < 1,
        "class_token=false needs global_pool=avg": (
            not config.class_token and config.global_pool == "token"
        ),
        f"mlp_layer={config.mlp_layer} needs act_layer=silu": (
            is_swiglu and config.act_layer != "silu"
        ),
        f"mlp_layer=swiglu_packed needs embed_dim × mlp_ratio to be even, not {config.mlp_dim}": (
            is_packed and config.mlp_dim % 2
        ),
        "mlp_layer=swiglu needs pos_embed=rope. Use mlp_layer=swiglu_packed": (
            config.mlp_layer == "swiglu" and not config.has_rope
        ),
        "pos_embed=rope needs mlp_layer=swiglu, or mlp_layer=mlp with act_layer=gelu": (
            config.has_rope and config.mlp_layer != "swiglu" and config.act_layer != "gelu"
        ),
        f"pos_embed=rope needs embed_dim / num_heads divisible by 4, not {config.head_dim}": (
            config.has_rope and config.head_dim % 4
        ),
    }
    for message, is_present in problems.items():
        if is_present:
            raise UserError(f"In a ViT, {message}.")

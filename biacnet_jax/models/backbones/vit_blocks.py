"""The transformer block of the ViT."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from biacnet_jax.models.attention import compute_attention
from biacnet_jax.models.backbones.base import ValueScales
from biacnet_jax.models.backbones.vit_positions import apply_rope
from biacnet_jax.models.layers import MLP, Linear, create_layer_norm, gelu
from biacnet_jax.models.options import ComputeOptions
from weights_conversion.vit_architecture import ActivationName, ViTArchitecture

Tokens = Float[Array, "B N C"]


def _wrap_in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(jnp.float32)).astype(x.dtype)


ACTIVATIONS: dict[ActivationName, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": _wrap_in_float32(partial(jax.nn.gelu, approximate=True)),
    "quick_gelu": _wrap_in_float32(lambda x: x * jax.nn.sigmoid(1.702 * x)),
    "silu": _wrap_in_float32(jax.nn.silu),
}


class Attention(nnx.Module):
    def __init__(self, config: ViTArchitecture, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.config, self.implementation = config, options.attention
        embed_dim, create_linear = config.embed_dim, partial(Linear, options=options, rngs=rngs)
        # A key bias cancels in the softmax unless it is rotated, so DINOv3 must not have one.
        has_split_bias = config.qkv_bias and config.has_rope
        use_bias = config.qkv_bias and not has_split_bias
        self.qkv = create_linear(embed_dim, 3 * embed_dim, use_bias=use_bias)
        self.output = create_linear(embed_dim, embed_dim)
        self.query_bias = nnx.Param(jnp.zeros(embed_dim)) if has_split_bias else None
        self.value_bias = nnx.Param(jnp.zeros(embed_dim)) if has_split_bias else None

    def __call__(self, tokens: Tokens, value_scales: ValueScales | None = None) -> Tokens:
        config = self.config
        query, key, value = jnp.split(self.qkv(tokens), 3, axis=-1)
        if self.query_bias is not None and self.value_bias is not None:
            query = (query + self.query_bias[...]).astype(key.dtype)
            value = (value + self.value_bias[...]).astype(key.dtype)
        query, key, value = map(self._split_heads, (query, key, value))
        if config.has_rope:
            query, key = (
                apply_rope(x, config.prefix_token_count, config.rope_temperature)
                for x in (query, key)
            )
        if value_scales is not None:
            value = (value * rearrange(value_scales, "B H N -> B N H 1")).astype(value.dtype)
        heads = compute_attention(query, key, value, self.implementation)
        return self.output(rearrange(heads, "B N H D -> B N (H D)"))

    def compute_class_token(
        self, tokens: Tokens, value_scales: ValueScales | None = None
    ) -> Float[Array, "B 1 C"]:
        """Returns `self(tokens, value_scales)[:, :1]`, without projecting the other tokens.

        For one query q, the scores are x · (Wk q) and the result is (Σ weight · x) Wv + bv. The key
        bias adds the same number to every score.
        """
        if self.config.has_rope or value_scales is not None:  # Both act after the projection.
            return self(tokens, value_scales)[:, :1]
        query_kernel, key_kernel, value_kernel = jnp.split(self.qkv.kernel[...], 3, axis=-1)
        query_bias, _, value_bias = (
            (0, 0, 0) if self.qkv.bias is None else jnp.split(self.qkv.bias[...], 3)
        )
        query = (tokens[:, 0] @ query_kernel + query_bias) * self.config.head_dim**-0.5
        folded_query = jnp.einsum("bhd,chd->bhc", *map(self._split_heads, (query, key_kernel)))
        weights = jax.nn.softmax(jnp.einsum("bhc,bnc->bhn", folded_query, tokens))
        heads = jnp.einsum("bhc,chd->bhd", weights @ tokens, self._split_heads(value_kernel))
        return self.output(rearrange(heads, "B H D -> B 1 (H D)") + value_bias)

    def _split_heads(self, x: Float[Array, "... C"]) -> Float[Array, "... H D"]:
        return rearrange(x, "... (H D) -> ... H D", H=self.config.num_heads)


class SwiGLU(nnx.Module):
    """An MLP whose hidden values are multiplied by a SiLU gate."""

    def __init__(self, config: ViTArchitecture, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        create_linear = partial(Linear, options=options, rngs=rngs)
        is_packed = config.mlp_layer == "swiglu_packed"
        self.gate = None if is_packed else create_linear(config.embed_dim, config.mlp_dim)
        self.hidden = create_linear(config.embed_dim, config.mlp_dim)
        self.output = create_linear(config.mlp_dim // (2 if is_packed else 1), config.embed_dim)

    def __call__(self, tokens: Tokens) -> Tokens:
        hidden = self.hidden(tokens)
        gate, value = (self.gate(tokens), hidden) if self.gate else jnp.split(hidden, 2, axis=-1)
        return self.output(ACTIVATIONS["silu"](gate) * value)


class Block(nnx.Module):
    def __init__(self, config: ViTArchitecture, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.attention_norm = create_layer_norm(config.embed_dim, config.norm_eps, rngs=rngs)
        self.attention = Attention(config, options=options, rngs=rngs)
        self.mlp_norm = create_layer_norm(config.embed_dim, config.norm_eps, rngs=rngs)
        self.mlp = _create_mlp(config, options, rngs)
        self.attention_layer_scale = _create_layer_scale(config)
        self.mlp_layer_scale = _create_layer_scale(config)

    def __call__(
        self,
        tokens: Tokens,
        value_scales: ValueScales | None = None,
        drop_path_mask: Float[Array, "2 B"] | None = None,
        is_class_token_only: bool = False,
    ) -> Tokens:
        """With `is_class_token_only`, computes and returns only the first token."""
        attention_mask, mlp_mask = (None, None) if drop_path_mask is None else drop_path_mask
        normalized = self.attention_norm(tokens)
        if is_class_token_only:
            branch = self.attention.compute_class_token(normalized, value_scales)
            tokens = tokens[:, :1]
        else:
            branch = self.attention(normalized, value_scales)
        tokens += _scale_branch(branch, self.attention_layer_scale, attention_mask)
        branch = self.mlp(self.mlp_norm(tokens))
        return tokens + _scale_branch(branch, self.mlp_layer_scale, mlp_mask)


def _create_mlp(config: ViTArchitecture, options: ComputeOptions, rngs: nnx.Rngs) -> MLP | SwiGLU:
    if config.mlp_layer != "mlp":
        return SwiGLU(config, options=options, rngs=rngs)
    return MLP(
        config.embed_dim,
        config.mlp_dim,
        use_bias=True,
        activation=ACTIVATIONS[config.act_layer],
        options=options,
        rngs=rngs,
    )


def _create_layer_scale(config: ViTArchitecture) -> nnx.Param | None:
    if config.init_values is None:
        return None
    return nnx.Param(jnp.full(config.embed_dim, config.init_values, jnp.float32))


def _scale_branch(
    branch: Tokens, layer_scale: nnx.Param | None, drop_path_mask: Float[Array, " B"] | None
) -> Tokens:
    if layer_scale is not None:
        branch = layer_scale[...] * branch
    return branch if drop_path_mask is None else drop_path_mask[:, None, None] * branch

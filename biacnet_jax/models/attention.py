"""Scaled dot-product attention, with cuDNN's fused kernel or with plain matrix multiplications."""

from typing import Literal

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from biacnet_jax.models.options import AttentionImplementation

Heads = Float[Array, "B N H D"]

_MAX_CUDNN_HEAD_DIM = 128  # On every GPU that it supports. The width must also be a multiple of 8.


def compute_attention(
    query: Heads, key: Heads, value: Heads, implementation: AttentionImplementation
) -> Heads:
    head_dim = query.shape[-1]
    if implementation == "cudnn" and head_dim % 8 == 0 and head_dim <= _MAX_CUDNN_HEAD_DIM:
        return compute_padded_attention(query, key, value, "cudnn")
    return compute_unfused_attention(query, key, value)


def compute_unfused_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    query, key, value = (rearrange(x, "B N H D -> B H N D") for x in (query, key, value))
    scores = jnp.einsum("bhqd,bhkd->bhqk", query * query.shape[-1] ** -0.5, key)
    weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
    return rearrange(weights @ value, "B H N D -> B N H D")


def compute_padded_attention(
    query: Heads, key: Heads, value: Heads, implementation: Literal["xla", "cudnn"]
) -> Heads:
    """Pads the sequence to a multiple of 8 tokens, and masks the padding.

    The backward pass of cuDNN's kernel needs an even sequence length.
    """
    batch_size, token_count = query.shape[:2]
    padding = ((0, 0), (0, -token_count % 8), (0, 0), (0, 0))
    lengths = jnp.full(batch_size, token_count, jnp.int32)
    query, key, value = (jnp.pad(x, padding) for x in (query, key, value))
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )[:, :token_count]

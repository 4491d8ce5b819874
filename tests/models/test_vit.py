"""The ViT's options. test_vit_timm.py compares their results with timm's."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from biacnet_jax.errors import UserError
from biacnet_jax.explainability.attention import compute_attention_cam
from biacnet_jax.models.attention import compute_attention
from biacnet_jax.models.backbones.vit_presets import VIT_CONFIGS
from biacnet_jax.models.flops import count_forward_flops
from biacnet_jax.models.registry import get_backbone_config, get_layer_decay_exponent
from biacnet_jax.models.weights import build_model, get_weight_shapes, resample_weights
from tests.helpers import make_random_weights
from tests.models.vit_helpers import (
    GRID_SIZE,
    MANY_OPTIONS,
    NO_CLASS_TOKEN,
    VARIANTS,
    make_vit_config,
)
from weights_conversion import to_torch

DEBUG_VIT = VIT_CONFIGS["vit_debug"]


def make_images(config):
    shape = (2, config.image_size, config.image_size, 3)
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_heads": 3}, "num_heads=3 must divide embed_dim=32"),
        ({"num_heads": 0}, "num_heads must be positive"),
        ({"norm_eps": float("nan")}, "norm_eps must be positive"),
        ({"reg_tokens": -1}, "reg_tokens must be 0 or more"),
        ({"mlp_ratio": 0.01}, "mlp_ratio=0.01 is too small"),
        ({"act_layer": "relu"}, "act_layer in model.backbone_args cannot be 'relu'"),
        ({"class_token": False}, "needs global_pool=avg"),
        ({"mlp_layer": "swiglu_packed"}, "needs act_layer=silu"),
        (MANY_OPTIONS | {"mlp_ratio": 33 / 32}, "to be even, not 33"),
        ({"mlp_layer": "swiglu", "act_layer": "silu"}, "needs pos_embed=rope"),
        ({"pos_embed": "rope", "act_layer": "quick_gelu"}, "with act_layer=gelu"),
        ({"pos_embed": "rope", "num_heads": 16}, "divisible by 4, not 2"),
    ],
)
def test_invalid_arguments_raise_user_error(arguments, message):
    with pytest.raises(UserError, match=message):
        DEBUG_VIT.replace_arguments(arguments)


def test_class_token_pooling_without_a_class_token_raises_user_error():
    with pytest.raises(UserError, match="has no class token"):
        get_weight_shapes(make_vit_config(NO_CLASS_TOKEN, class_token=True))


def test_class_token_block_equals_the_full_block_with_drop_path():
    config = make_vit_config(MANY_OPTIONS | {"depth": 1})
    weights, images = make_random_weights(config), make_images(config)
    mask = np.array([[[2, 0], [0.5, 2]]], np.float32)  # (depth, branch, image)

    def compute_tokens(config):
        backbone = build_model(config, weights).backbone
        return backbone.forward_blocks(backbone.forward_stem(images), range(1), drop_path_mask=mask)

    actual, all_tokens = jax.jit(
        lambda: (compute_tokens(config), compute_tokens(replace(config, class_token=False)))
    )()
    assert actual.shape == (2, 1, 32)
    np.testing.assert_allclose(actual, all_tokens[:, :1], atol=1e-5)


def test_class_token_block_needs_few_flops():
    def count_flops(depth):
        arguments = {"depth": depth, "embed_dim": 384, "num_heads": 6}
        return count_forward_flops(make_vit_config(arguments, grid_size=16))

    full_block_flops = count_flops(2) - count_flops(1)
    patch_embedding_flops = 2 * 16**2 * (3 * 16**2) * 384
    assert 0 < count_flops(1) - patch_embedding_flops < 0.01 * full_block_flops


@pytest.mark.parametrize("variant", ["many_options", "only_registers"])
def test_attention_saliency_is_zero_at_a_patch_without_values(variant):
    config = make_vit_config(VARIANTS[variant] | {"depth": 1, "qkv_bias": False})
    weights, images = make_random_weights(config), make_images(config)
    # Without positions and biases, a patch of zeros has values of zero in the first block.
    weights |= {name: 0 * x for name, x in weights.items() if name.endswith(("bias", "pos_embed"))}
    patch_size = config.image_size // GRID_SIZE
    is_visible = np.array([[0, 1, 1], [0, 0, 0], [0, 1, 0]], bool)
    images *= np.kron(is_visible, np.ones((patch_size, patch_size), bool))[..., None]

    compute_maps = jax.jit(lambda x: compute_attention_cam(build_model(config, weights), images, x))
    total = sum(compute_maps(np.int32(target))[0].sum(0) for target in range(config.num_classes))
    np.testing.assert_array_equal(total > 0, is_visible)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_resampling_keeps_prefix_rows_and_passes_gradients_to_every_row(library):
    arguments = {"patch_size": 14, "reg_tokens": 4, "pos_embed_resampling": library}
    config, name = make_vit_config(arguments, grid_size=5), "backbone.pos_embed"
    assert get_backbone_config(config).round_image_size(0.7 * 98) == config.image_size
    pos_embed = np.random.default_rng(0).standard_normal((1, 5 + 7**2, 32), np.float32)

    def compute_sum(pos_embed):
        resampled = resample_weights(config, {name: pos_embed})[name]
        return resampled.sum(), resampled

    (_, resampled), gradient = jax.jit(jax.value_and_grad(compute_sum, has_aux=True))(pos_embed)
    assert resampled.shape == get_weight_shapes(config)[name]
    np.testing.assert_array_equal(resampled[:, :5], pos_embed[:, :5])
    assert np.all(gradient) and np.isclose(gradient.sum(), resampled.size, rtol=1e-4)


def test_layer_decay_assigns_optional_weights_to_their_depth():
    config = make_vit_config(MANY_OPTIONS)
    expected = {
        "backbone.register_tokens": 3,
        "backbone.pre_norm.scale": 3,
        "backbone.blocks.0.mlp_layer_scale": 2,
        "backbone.blocks.1.attention_layer_scale": 1,
    }
    assert expected.keys() <= get_weight_shapes(config).keys()
    assert {name: get_layer_decay_exponent(name, config) for name in expected} == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_match_state_dict_recovers_every_tensor_shape(variant):
    config = make_vit_config(VARIANTS[variant])
    vit = get_backbone_config(config)
    weights = {name: np.zeros(shape) for name, shape in get_weight_shapes(config).items()}
    match = DEBUG_VIT.key_mapping.match_state_dict(to_torch(weights, vit.key_mapping, "timm"))
    detected = DEBUG_VIT.replace_arguments(match.arguments)
    invisible_fields = ("num_heads", "act_layer", "norm_eps", "global_pool", "rope_temperature")
    invisible = {name: getattr(vit, name) for name in invisible_fields}
    assert replace(detected, **invisible, mlp_ratio=vit.mlp_ratio) == vit
    assert detected.mlp_dim == vit.mlp_dim
    assert match.image_size == (None if vit.has_rope else config.image_size)


@pytest.mark.parametrize("head_dim", [12, 192])
def test_attention_does_not_use_cudnn_for_an_unsupported_head_width(head_dim):
    heads = jax.ShapeDtypeStruct((1, 8, 2, head_dim), "bfloat16")
    actual, expected = (
        str(jax.make_jaxpr(compute_attention, static_argnums=3)(heads, heads, heads, kernel))
        for kernel in ("cudnn", "unfused")
    )
    assert actual == expected

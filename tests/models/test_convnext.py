from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

from biacnet_jax import UserError
from biacnet_jax.models.backbones.convnext import CONVNEXT_CONFIGS, GlobalResponseNorm
from biacnet_jax.models.depthwise import convolve_depthwise
from biacnet_jax.models.options import PORTABLE_OPTIONS
from biacnet_jax.models.weights import build_model, get_weight_shapes
from tests.models import hierarchical_helpers as helpers
from tests.models.hierarchical_helpers import CPU_OPTIONS, make_backbone_model_config

V2_ARGUMENTS = {"use_grn": True, "ls_init_value": None}


def make_config(image_size=64, **arguments):
    arguments = {"depths": (1, 1, 2, 1), "dims": (8, 12, 16, 24)} | arguments
    return make_backbone_model_config("convnext_tiny", image_size, arguments)


@pytest.mark.parametrize(("shape", "kernel_size"), [((2, 9, 5, 3), 7), ((1, 1, 1, 2), 3)])
def test_cpu_depthwise_convolution_and_its_gradients_equal_native_ones(shape, kernel_size):
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, *shape), np.float32)
    kernel = rng.standard_normal((kernel_size, kernel_size, 1, shape[-1]), np.float32)

    def compute_results(options):
        output, pullback = jax.vjp(lambda *y: convolve_depthwise(*y, options), x, kernel)
        return output, *pullback(cotangent)

    compute = jax.jit(compute_results, static_argnums=0, compiler_options=helpers.FAST_COMPILATION)
    for actual, expected in zip(compute(CPU_OPTIONS), compute(PORTABLE_OPTIONS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_response_norm_has_finite_gradient_for_an_all_zero_channel():
    layer = GlobalResponseNorm(2)
    layer.scale[...] += 1
    x = np.ones((1, 2, 2, 2), np.float32) * np.float32([0, 1])
    assert np.isfinite(jax.jit(jax.grad(lambda x: layer(x).sum()))(x)).all()


def test_head_norm_follows_pooling_alone_and_precedes_the_streams():
    config = make_config()
    weights = helpers.make_weights(replace(config, local_stream=True))
    alone, with_stream = (
        build_model(replace(config, local_stream=x), weights) for x in (False, True)
    )
    hidden = np.random.default_rng(0).standard_normal((1, 2, 2, 24), np.float32)

    @nnx.jit
    def compute_pooled(model):
        return model.pool_features(model.backbone.forward_output(hidden))

    def normalize(x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights["backbone.norm.scale"] + weights["backbone.norm.bias"]

    np.testing.assert_allclose(compute_pooled(alone), normalize(hidden.mean((1, 2))), atol=1e-4)
    expected = normalize(hidden).mean((1, 2))
    np.testing.assert_allclose(compute_pooled(with_stream), expected, atol=1e-4)


def test_bfloat16_cpu_step_has_only_bfloat16_matmuls_and_no_convolution():
    helpers.assert_matmuls_use_bfloat16(make_config(**V2_ARGUMENTS))


def test_keys_of_the_original_repository_are_renamed():
    key_mapping = CONVNEXT_CONFIGS["convnextv2_tiny"].key_mapping
    expected_keys = {
        "downsample_layers.0.1.bias": "stem.1.bias",
        "downsample_layers.2.0.weight": "stages.2.downsample.0.weight",
        "stages.0.0.pwconv1.weight": "stages.0.blocks.0.mlp.fc1.weight",
        "stages.2.11.dwconv.bias": "stages.2.blocks.11.conv_dw.bias",
        "stages.1.0.norm.bias": "stages.1.blocks.0.norm.bias",
        "stages.1.0.gamma": "stages.1.blocks.0.gamma",
        "stages.1.0.grn.gamma": "stages.1.blocks.0.mlp.grn.weight",
        "stages.1.0.grn.beta": "stages.1.blocks.0.mlp.grn.bias",
        "norm.weight": "head.norm.weight",
        "head.weight": "head.fc.weight",
    }
    legacy = {key: np.zeros((1, 1, 1, 2) if ".grn." in key else 2) for key in expected_keys}
    normalized = key_mapping.normalize_state_dict(legacy)
    assert {key: x.shape for key, x in normalized.items()} == dict.fromkeys(
        expected_keys.values(), (2,)
    )
    assert list(key_mapping.normalize_state_dict(normalized)) == list(expected_keys.values())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"image_size": 31}, "image_size=31 is too small for a ConvNeXt. Use 32 or more"),
        ({"dims": (8, 16)}, r"dims in model.backbone_args must be four .* is \[8, 16\]"),
        ({"depths": (1, 0, 1, 1)}, "depths in model.backbone_args must be four positive"),
        ({"norm_eps": 0}, "norm_eps in model.backbone_args cannot be 0"),
    ],
)
def test_invalid_architecture_raises_user_error(changes, expected):
    with pytest.raises(UserError, match=expected):
        get_weight_shapes(make_config(**changes))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("image_size", "arguments", "options"),
    [
        (64, {}, PORTABLE_OPTIONS),
        (32, {"conv_mlp": True, "norm_eps": 0.1}, CPU_OPTIONS),
        (95, V2_ARGUMENTS, CPU_OPTIONS),  # The stem and every later stage drop a row.
        (75, V2_ARGUMENTS | {"conv_mlp": True}, PORTABLE_OPTIONS),
    ],
)
def test_logits_match_timm(image_size, arguments, options):
    helpers.assert_logits_match_timm(make_config(image_size, **arguments), options=options)


@pytest.mark.peer
@pytest.mark.parametrize("name", CONVNEXT_CONFIGS)
def test_registered_layout_matches_timm(name):
    config = make_backbone_model_config(name, 32)
    helpers.assert_layout_matches_timm(config, CONVNEXT_CONFIGS[name].norm_eps)


@pytest.mark.peer
@pytest.mark.parametrize("name", [x for x, y in CONVNEXT_CONFIGS.items() if y.dims[0] <= 128])
def test_registered_logits_match_timm(name):
    config = make_backbone_model_config(name, 32)
    helpers.assert_logits_match_timm(config, name, PORTABLE_OPTIONS)


@pytest.mark.peer
def test_gradients_with_drop_path_and_remat_match_timm():
    config = make_config(72, use_grn=True)
    helpers.assert_gradients_match_timm(config, replace(CPU_OPTIONS, remat=True))

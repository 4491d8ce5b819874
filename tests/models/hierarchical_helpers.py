"""Checks that the tests of ConvNeXt and Swin share."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

from biacnet_jax.models import ComputeOptions
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import build_model, get_weight_shapes
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights
from weights_conversion import to_torch

CPU_OPTIONS = ComputeOptions(convolution="cpu", block_barriers=True)
# Each program runs once, on a few small images.
FAST_COMPILATION = {"xla_backend_optimization_level": 0}


def make_backbone_model_config(backbone, image_size, backbone_args=None):
    return make_model_config(
        backbone=backbone, image_size=image_size, backbone_args=backbone_args, **NO_STREAMS
    )


def make_images(config):
    shape = (2, config.image_size, config.image_size, 3)
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def make_weights(config):
    """Scales up LayerScale and the bias tables, whose errors small values would hide."""
    suffixes = ("layer_scale", "bias_table")
    weights = make_random_weights(config)
    return {name: 5 * x if name.endswith(suffixes) else x for name, x in weights.items()}


def compute_logits(config, weights, images, options=CPU_OPTIONS):
    def call_model(weights, images):
        return build_model(config, weights, options)(images)

    return jax.jit(call_model, compiler_options=FAST_COMPILATION)(weights, images)


def to_timm_state_dict(config, weights):
    return to_torch(weights, get_backbone_config(config).key_mapping, "timm")


def create_timm_model(config, name=None):
    """Returns timm's model `name` on the meta device; by default, the key mapping's twin."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    twin = get_backbone_config(config).key_mapping.get_torch_twin_arguments()
    arguments = {} if name else twin["timm_args"]
    if config.backbone.startswith("swin"):
        arguments |= {"img_size": config.image_size}
    name = name or twin["timm_name"]
    # Random initialization is slow even without data.
    with torch.device("meta"), mock.patch("timm.layers.weight_init._trunc_normal_"):
        return timm.create_model(name, num_classes=config.num_classes, **arguments).eval()


def load_timm_model(config, weights, name=None):
    torch = pytest.importorskip("torch")
    model, state_dict = create_timm_model(config, name), to_timm_state_dict(config, weights)
    model.to_empty(device="cpu").load_state_dict(
        {k: torch.from_numpy(x) for k, x in state_dict.items()}
    )
    for module in model.modules():
        getattr(module, "init_non_persistent_buffers", lambda: None)()
    return model


def call_timm_model(model, images):
    return model(pytest.importorskip("torch").from_numpy(images).permute(0, 3, 1, 2))


def assert_logits_match_timm(config, name=None, options=CPU_OPTIONS):
    weights, images = make_weights(config), make_images(config)
    expected = call_timm_model(load_timm_model(config, weights, name), images).detach().numpy()
    assert np.ptp(expected, axis=0).max() > 0.01  # The logits depend on the image.
    actual = compute_logits(config, weights, images, options)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_layout_matches_timm(config, epsilon):
    """Compares the keys, the shapes, LayerNorm's epsilon and the default pretrained tag."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    model, shapes = create_timm_model(config, config.backbone), get_weight_shapes(config)
    placeholders = {name: np.broadcast_to(np.False_, shape) for name, shape in shapes.items()}
    actual = {key: x.shape for key, x in to_timm_state_dict(config, placeholders).items()}
    assert actual == {key: x.shape for key, x in model.state_dict().items()}
    assert {x.eps for x in model.modules() if isinstance(x, torch.nn.LayerNorm)} == {epsilon}
    default_tag = timm.models.get_pretrained_cfg(config.backbone).tag
    assert get_backbone_config(config).pretrained_tag == default_tag


def assert_gradients_match_timm(config, options=CPU_OPTIONS):
    """Runs both models with stochastic depth, and with the same mask."""
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    weights, images = make_weights(config), make_images(config)
    keys, rate = jax.random.split(jax.random.key(3), len(images)), 0.5
    config = replace(config, dropout=0)
    mask = np.array(build_model(config, weights).backbone.sample_drop_path_mask(keys, rate))
    assert 0 < (mask == 0).mean() < 0.5

    def compute_loss(weights):
        return (build_model(config, weights, options)(images, keys, rate) ** 2).sum()

    gradients = jax.jit(jax.grad(compute_loss), compiler_options=FAST_COMPILATION)(weights)

    model = load_timm_model(config, weights)
    branches = [x for name, x in model.named_modules() if ".drop_path" in name]
    assert not any(isinstance(x, timm.layers.DropPath) for x in branches)
    for module, factors in zip(branches, torch.from_numpy(mask).flatten(0, 1), strict=True):
        module.register_forward_hook(
            lambda _, __, x, y=factors: x * y.view(-1, *[1] * (x.ndim - 1))
        )
    (call_timm_model(model, images) ** 2).sum().backward()
    actual = to_timm_state_dict(config, gradients)
    for key, parameter in model.named_parameters():
        expected = parameter.grad.numpy()
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(actual[key], expected, atol=tolerance, rtol=0, err_msg=key)


def assert_matmuls_use_bfloat16(config):
    """Traces the backbone's forward and backward pass for a CPU with bfloat16 instructions."""
    options = replace(CPU_OPTIONS, dtype="bfloat16", remat=True)

    def compute_loss(weights, images):
        features = build_model(config, weights, options).backbone(images)
        assert features.dtype == np.float32
        return features.sum()

    text = (
        jax.jit(jax.grad(compute_loss)).lower(make_weights(config), make_images(config)).as_text()
    )
    matmuls = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert matmuls and all("xf32>" not in line.split("->")[0] for line in matmuls)
    assert "stablehlo.convolution" not in text

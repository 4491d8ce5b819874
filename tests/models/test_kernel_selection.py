from types import SimpleNamespace

import jax
import numpy as np
import pytest

from biacnet_jax.models import ComputeOptions, kernel_selection
from biacnet_jax.models.kernel_selection import is_cudnn_attention_supported, select_compute_options
from biacnet_jax.models.weights import build_model, get_abstract_state
from biacnet_jax.runtime import devices
from tests.helpers import make_model_config


@pytest.mark.parametrize(
    ("platform", "backbone", "precision", "for_training", "expected"),
    [
        ("cpu", "vit_debug", "float32", False, {}),
        ("cpu", "vit_debug", "float32", True, {"block_barriers": True}),
        ("cpu", "vit_debug", "bfloat16", False, {"matmul": "legacy_cpu"}),
        ("cpu", "resnet18", "bfloat16", True, {"matmul": "legacy_cpu", "convolution": "cpu"}),
        ("gpu", "vit_debug", "float32", True, {}),
        ("gpu", "vit_debug", "bfloat16", True, {"attention": "cudnn"}),
        ("gpu", "resnet18", "bfloat16", True, {}),
    ],
)
def test_kernels_depend_on_platform_and_precision(
    monkeypatch, platform, backbone, precision, for_training, expected
):
    monkeypatch.setattr(devices, "get_device", lambda: SimpleNamespace(platform=platform))
    monkeypatch.setattr(kernel_selection, "is_cudnn_attention_supported", lambda: True)
    monkeypatch.setattr(kernel_selection, "is_legacy_cpu_backend", devices.is_cpu)
    config = make_model_config(backbone=backbone)
    options = select_compute_options(config, precision, for_training=for_training)
    assert options == ComputeOptions(precision, **expected)


def test_model_with_given_options_never_queries_the_device(monkeypatch):
    monkeypatch.setattr(devices, "get_device", lambda: pytest.fail("queried the device"))
    config, options = make_model_config(), ComputeOptions("bfloat16", block_barriers=True)
    trace_forward = jax.make_jaxpr(lambda weights, x: build_model(config, weights, options)(x))
    jaxpr = trace_forward(get_abstract_state(config), np.zeros((1, 64, 64, 3), np.float32))
    assert str(jaxpr).count("optimization_barrier") == 2


@pytest.mark.skipif(not devices.is_cpu(), reason="needs a machine without cuDNN")
def test_missing_cudnn_is_detected_inside_a_trace():
    is_cudnn_attention_supported.cache_clear()
    assert jax.jit(lambda x: x + is_cudnn_attention_supported())(0) == 0

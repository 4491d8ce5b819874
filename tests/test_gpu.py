"""`pytest -m gpu`. It needs no network."""

import signal
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest

import biacnet_jax as biacnet
from biacnet_jax import Classifier
from biacnet_jax.errors import Interrupted
from biacnet_jax.models.kernel_selection import is_cudnn_attention_supported, select_compute_options
from biacnet_jax.runtime import devices
from biacnet_jax.training import trainer
from biacnet_jax.training.gradients import compute_loss_and_gradients
from tests.families import FAMILIES, get_family_settings
from tests.helpers import (
    assert_same_result,
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
    make_test_config,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(devices.is_cpu(), reason="needs a GPU")]
BACKBONES = ["vit_tiny_patch16_224", "resnet18"]
MODELS = {name: {"backbone": name} for name in BACKBONES}
MODELS |= {family: get_family_settings(family) for family in FAMILIES}

RESNET_LAYERS = {
    "stem": "ConvNorm(3, 64, 7, 2, **options), 224, 3",
    "3x3": "ConvNorm(64, 64, 3, 1, **options), 56, 64",
    "strided 3x3": "ConvNorm(64, 128, 3, 2, **options), 56, 64",
    "max pool": "lambda x: nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), 112, 64",
}
LAYER_SCRIPT = """
import jax, numpy as np
from flax import nnx
from biacnet_jax.models import ComputeOptions
from biacnet_jax.models.backbones.resnet import ConvNorm
jax.config.update("jax_default_matmul_precision", "highest")
options = dict(options=ComputeOptions({dtype!r}), rngs=nnx.Rngs(0))
layer, size, channels = {layer}
graph, state = nnx.split(nnx.Sequential(layer))
def compute_loss(state, inputs):
    return (nnx.merge(graph, state, copy=True)(inputs) ** 3).mean()
inputs = np.random.default_rng(0).standard_normal((4, size, size, channels), np.float32)
gradient = jax.jit(jax.grad(compute_loss, (0, 1), allow_int=True))(state, inputs)[1]
assert np.isfinite(gradient).all() and gradient.any()
"""


def use_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layer", RESNET_LAYERS)
def test_a_resnet_layer_has_a_gradient(layer, dtype):
    """In a process of its own, so that a crash names the layer and prints its traceback."""
    script = LAYER_SCRIPT.format(layer=RESNET_LAYERS[layer], dtype=dtype)
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_cudnn_attention_works():
    if devices.resolve_precision("auto") != "bfloat16":
        pytest.skip("needs an Ampere GPU or newer")
    assert is_cudnn_attention_supported()


@pytest.mark.parametrize("model", MODELS)
def test_float32_logits_and_heatmaps_match_the_cpu(model):
    config = make_model_config(**{"image_size": 224} | MODELS[model])
    weights, images = make_random_weights(config), [make_noise_image(seed) for seed in range(3)]
    on_gpu = Classifier(make_model_metadata(config), weights).explain(images)
    with use_cpu():
        expected = Classifier(make_model_metadata(config), weights).explain(images)
    for name in ("logits", "raw_maps"):
        actual, reference = getattr(on_gpu, name), getattr(expected, name)
        np.testing.assert_allclose(actual, reference, atol=1e-4 * abs(reference).max())


@pytest.mark.parametrize("model", [BACKBONES[0], "dinov2", "dinov3", "convnext", "swin"])
def test_bfloat16_gradients_approximate_float32(model):
    config = make_model_config(**{"image_size": 224} | MODELS[model])
    size = config.image_size
    images = np.random.default_rng(0).standard_normal((4, size, size, 3), np.float32)
    batch = (
        make_random_weights(config),
        images,
        np.eye(4, 3, dtype=np.float32) / 3,
        jax.random.key(0),
    )
    compute = partial(compute_loss_and_gradients, make_model_metadata(config))
    actual, expected = (
        jax.jit(partial(compute, options=select_compute_options(config, precision)))(*batch)[1]
        for precision in ("bfloat16", "float32")
    )
    assert optax.tree.norm(optax.tree.sub(actual, expected)) < 0.2 * optax.tree.norm(expected)


@pytest.mark.parametrize("model", MODELS)
def test_gpu_run_has_the_same_loss_on_the_cpu(model, image_directory, tmp_path):
    changes = {f"model.{key}": value for key, value in MODELS[model].items()}
    config = make_test_config(image_directory, changes | {"train.precision": "auto"})
    result = biacnet.train(config, tmp_path)
    with use_cpu():
        cpu_metrics = biacnet.evaluate(tmp_path)
    assert cpu_metrics["test"]["loss"] == pytest.approx(result.metrics["test"]["loss"], rel=1e-3)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_resumed_and_streamed_run_equals_an_uninterrupted_one(
    backbone, image_directory, tmp_path, monkeypatch
):
    changes = {"model.backbone": backbone, "model.image_size": 224, "train.precision": "auto"}
    config = make_test_config(
        image_directory, changes | {"train.small_steps": 0, "explain.images": 0}
    )
    uninterrupted = biacnet.train(config, tmp_path / "uninterrupted").folder
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        # The trainer first logs after epoch 1.
        patch.setattr(trainer.logger, "info", lambda _: signal.raise_signal(signal.SIGTERM))
        biacnet.train(config, tmp_path / "run")
    monkeypatch.setattr(trainer, "has_device_capacity", lambda *_: False)
    assert_same_result(biacnet.train(config, tmp_path / "run").folder, uninterrupted)

"""Compares the ResNet and the DenseNet with timm's, with random weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.models.backbones.densenet import DENSENET_CONFIGS
from biacnet_jax.models.flops import count_forward_flops
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.options import PORTABLE_OPTIONS
from biacnet_jax.models.weights import build_model, get_state_dict, is_batch_statistic
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights
from weights_conversion import to_torch

pytestmark = pytest.mark.peer
torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
flop_counter = pytest.importorskip("torch.utils.flop_counter")


def create_timm_model(config, weights, **arguments):
    model = timm.create_model(config.backbone, num_classes=config.num_classes, **arguments)
    state_dict = to_torch(weights, get_key_mapping(config), "timm")
    model.load_state_dict({key: torch.tensor(x) for key, x in state_dict.items()})
    return model.double()


def make_images(config, batch_size):
    shape = (batch_size, config.image_size, config.image_size, 3)
    images = np.random.default_rng(1).standard_normal(shape, np.float32)
    return images, torch.tensor(images).permute(0, 3, 1, 2).double()


def assert_close(actual, expected, name=""):
    expected = expected.detach().numpy()
    # The later BatchNorms nearly cancel this scale. PyTorch's own float32 gradient is 8e-4 off.
    tolerance = (1e-3 if name == "features.norm0.weight" else 1e-4) * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("name", "size"), [*zip(DENSENET_CONFIGS, (75, 32, 61, 29), strict=True)])
def test_densenet_outputs_match_timm(name, size):
    config = make_model_config(backbone=name, image_size=size, **NO_STREAMS)
    weights, (images, torch_images) = make_random_weights(config), make_images(config, 2)
    reference = create_timm_model(config, weights).eval()

    def compute_outputs(weights, images):
        model = build_model(config, weights)
        features = model.feature_maps(images).fused
        return features, model.forward_head(features)

    options = {"xla_backend_optimization_level": 0}
    features, logits = jax.jit(compute_outputs, compiler_options=options)(weights, images)
    expected = reference.forward_features(torch_images)
    assert_close(features, expected.permute(0, 2, 3, 1))
    assert_close(logits, reference.forward_head(expected))
    assert timm.get_pretrained_cfg(name).tag == DENSENET_CONFIGS[name].pretrained_tag


def test_densenet_flops_match_pytorch():
    arguments = {"block_config": (1, 2, 1)}
    config = make_model_config(backbone="densenet121", backbone_args=arguments, **NO_STREAMS)
    reference = create_timm_model(config, make_random_weights(config), **arguments).eval()
    with flop_counter.FlopCounterMode(display=False) as counter:
        reference(make_images(config, 1)[1])
    assert count_forward_flops(config) == counter.get_total_flops()


@pytest.mark.parametrize("is_portable", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "timm_arguments"),
    [
        ("densenet121", *[{"growth_rate": 16, "block_config": (2, 3, 2), "bn_size": 2}] * 2),
        ("resnet50", {"depths": (2, 1, 1, 1)}, {"layers": (2, 1, 1, 1)}),
    ],
)
def test_training_gradients_and_statistics_match_timm(name, arguments, timm_arguments, is_portable):
    config = make_model_config(
        backbone=name, backbone_args=arguments, image_size=43, dropout=0, **NO_STREAMS
    )
    weights, (images, torch_images) = make_random_weights(config), make_images(config, 4)
    cotangent = np.random.default_rng(2).standard_normal((4, config.num_classes), np.float32)
    device_options = select_compute_options(config, "float32", for_training=True)
    options = replace(PORTABLE_OPTIONS, remat=True) if is_portable else device_options

    def compute_loss(parameters, images):
        model = build_model(config, statistics | parameters, options)
        model.train()
        loss = (model(images) * cotangent).sum()
        return loss, {key: x for key, x in get_state_dict(model).items() if key in statistics}

    statistics = {key: jnp.asarray(x) for key, x in weights.items() if is_batch_statistic(key)}
    parameters = {key: x for key, x in weights.items() if key not in statistics}
    compute_gradients = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))
    (gradients, image_gradient), new_statistics = compute_gradients(parameters, images)

    reference = create_timm_model(config, weights, **timm_arguments).train()
    (reference(torch_images.requires_grad_()) * torch.tensor(cotangent)).sum().backward()
    expected = dict(reference.named_buffers()) | {
        k: x.grad for k, x in reference.named_parameters()
    }
    actual = to_torch(gradients | new_statistics, get_key_mapping(config), "timm")
    assert actual.keys() == expected.keys()
    for key, array in actual.items():
        assert_close(array, expected[key], key)
    assert_close(image_gradient, torch_images.grad.permute(0, 2, 3, 1))

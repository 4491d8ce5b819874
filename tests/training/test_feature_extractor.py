from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from biacnet_jax import AugmentConfig, UserError
from biacnet_jax.config.resolved import resolve_augment_config
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.models.backbones.base import Backbone, BackboneConfig
from biacnet_jax.models.backbones.vit import ViTConfig
from biacnet_jax.models.freezing import (
    forward_frozen,
    forward_trainable,
    validate_trainable_blocks,
)
from biacnet_jax.models.registry import BACKBONES
from biacnet_jax.models.weights import build_model, get_abstract_state
from biacnet_jax.training.feature_extractor import (
    FeatureExtractor,
    _compute_hidden,
    get_frozen_layers,
)
from tests.helpers import NO_STREAMS, make_model_config, make_model_metadata, make_random_weights

ARCHITECTURE = make_model_config(image_size=32)
PREPROCESSING = Preprocessing(32)


def get_cache_keys(
    architecture=ARCHITECTURE,
    trainable_blocks=1,
    changed_weight=None,
    preprocessing=PREPROCESSING,
    decoding=PREPROCESSING,
    precision="float32",
    **augment_settings,
):
    """Returns the keys of view 0 and of the other views."""
    weights = make_random_weights(ARCHITECTURE if architecture.backbone != "tiny" else architecture)
    if changed_weight:
        weights[changed_weight].flat[-1] += 1
    extractor = FeatureExtractor(
        SimpleNamespace(preprocessing=decoding),
        replace(make_model_metadata(architecture), preprocessing=preprocessing),
        get_frozen_layers(architecture, trainable_blocks),
        weights,
        resolve_augment_config(AugmentConfig(**augment_settings)),
        precision,
    )
    return extractor.get_cache_key(False), extractor.get_cache_key(True)


@pytest.mark.parametrize(
    ("changes", "expected_differences"),
    [
        ({"changed_weight": "backbone.blocks.1.mlp.output.bias"}, [False, False]),
        ({"architecture": replace(ARCHITECTURE, class_token=True, **NO_STREAMS)}, [False, False]),
        ({"rotation": 10}, [False, True]),
        ({"preset": "radiograph"}, [False, True]),
        ({"changed_weight": "backbone.blocks.0.mlp.output.bias"}, [True, True]),
        ({"changed_weight": "backbone.pos_embed"}, [True, True]),
        ({"architecture": replace(ARCHITECTURE, backbone_args="num_heads=4")}, [True, True]),
        ({"trainable_blocks": 0}, [True, True]),
        ({"precision": "bfloat16"}, [True, True]),
        ({"preprocessing": replace(PREPROCESSING, mean=(0.5,) * 3)}, [True, True]),
        ({"decoding": replace(PREPROCESSING, window=(0, 100))}, [True, True]),
        ({"decoding": replace(PREPROCESSING, intensity_ranges=[("uint16", 0, 9)])}, [True, True]),
    ],
)
def test_cache_key_changes_only_with_the_features(changes, expected_differences):
    pairs = zip(get_cache_keys(), get_cache_keys(**changes), strict=True)
    assert [default != changed for default, changed in pairs] == expected_differences


class TinyBackbone(Backbone):
    activation = staticmethod(jax.nn.relu)

    def __init__(self, rngs):
        self.convolution = nnx.Conv(3, 16, (8, 8), 8, rngs=rngs)

    def forward_features(self, images):
        return TinyBackbone.activation(self.convolution(images))


@dataclass(frozen=True)
class TinyConfig(BackboneConfig):
    num_features, output_stride = 16, 8

    def create_module(self, model_config, *, options, rngs):
        return TinyBackbone(rngs)


def test_custom_backbone_freezes_only_as_a_whole(monkeypatch):
    monkeypatch.setitem(BACKBONES, "tiny", TinyConfig())
    architecture = replace(ARCHITECTURE, backbone="tiny")
    assert get_frozen_layers(architecture, 0).hidden_shape == (4, 4, 16)
    with pytest.raises(UserError, match=r"not a StagedBackbone.*Set it to 0 or none"):
        validate_trainable_blocks(architecture, 1)


def test_cache_key_of_custom_backbone_changes_with_its_code(monkeypatch):
    monkeypatch.setitem(BACKBONES, "tiny", TinyConfig())
    architecture = replace(ARCHITECTURE, backbone="tiny")
    original = get_cache_keys(architecture, 0)
    assert get_cache_keys(architecture, 0) == original
    monkeypatch.setattr(TinyBackbone, "activation", jax.nn.tanh)
    _compute_hidden.clear_cache()  # As in a new process.
    assert get_cache_keys(architecture, 0) != original


def test_frozen_layer_that_reads_a_trained_weight_is_an_error(monkeypatch):
    class UnorderedConfig(ViTConfig):
        get_layer_decay_exponent = BackboneConfig.get_layer_decay_exponent

    monkeypatch.setitem(BACKBONES, "unordered", UnorderedConfig(32, 2, 2))
    with pytest.raises(UserError, match="get_layer_decay_exponent must be above 1"):
        get_frozen_layers(replace(ARCHITECTURE, backbone="unordered"), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"class_token": True},
        {"backbone_args": "fc_norm=true,pre_norm=true,reg_tokens=2"},
        {
            "backbone": "swin_tiny_patch4_window7_224",
            "backbone_args": "depths=[1,1,1,1],embed_dim=4,num_heads=[1,1,2,2],window_size=4",
        },
        {"backbone": "densenet121", "backbone_args": "growth_rate=8,block_config=[1,2],bn_size=1"},
    ],
)
def test_shared_frozen_layers_and_trained_layers_compose_to_the_model(settings):
    architecture = make_model_config(image_size=32, **NO_STREAMS, **settings)
    images = np.random.default_rng(0).standard_normal((2, 32, 32, 3), np.float32)

    @jax.jit
    def compute_errors(weights, images):
        model, errors = build_model(architecture, weights), []
        for trainable_blocks in range(3):
            layers = get_frozen_layers(architecture, trainable_blocks)
            frozen_model = build_model(
                layers.architecture, get_abstract_state(layers.architecture) | weights
            )
            hidden = forward_frozen(frozen_model, images, trainable_blocks)
            errors.append(forward_trainable(model, hidden, trainable_blocks) - model(images))
        return errors

    np.testing.assert_allclose(
        compute_errors(make_random_weights(architecture), images), 0, atol=1e-5
    )

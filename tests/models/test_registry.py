"""The registry, and the contract that every registered backbone must satisfy."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from biacnet_jax import UserError
from biacnet_jax.interop.architecture_detection import detect_architecture
from biacnet_jax.interop.architecture_resolution import resolve_backbone
from biacnet_jax.models import list_backbones, register_backbone, unregister_backbone
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.registry import BACKBONES, get_backbone_config, get_layer_decay_exponent
from biacnet_jax.models.weights import (
    build_model,
    get_abstract_state,
    get_weight_shapes,
    is_batch_statistic,
    resample_weights,
)
from tests.helpers import make_model_config
from weights_conversion import from_torch, to_torch
from weights_conversion.timm_config import TimmConfig

BATCH_SIZE = 2
MAX_RANDOM_TENSOR_SIZE = 100_000

SMALL_VIT = "embed_dim=24,depth=2,num_heads=2"
SMALL_CONVNEXT = "depths=[1,1,1,1],dims=[8,8,16,32]"
# The arguments that shrink one representative of each family, and of each option within it.
REPRESENTATIVES = {
    "vit_debug": "",
    "vit_giant_patch14_reg4_dinov2": SMALL_VIT,
    "vit_small_plus_patch16_dinov3": SMALL_VIT,
    "vit_base_patch32_clip_224": f"{SMALL_VIT},class_token=false,global_pool=avg,fc_norm=true",
    "resnet18": "depths=[1,1,1,1]",
    "resnet50": "depths=[1,1,1,1]",
    "densenet121": "growth_rate=8,block_config=[1,2],bn_size=1",
    "convnext_tiny": SMALL_CONVNEXT,
    "convnextv2_atto": SMALL_CONVNEXT,
    "swin_tiny_patch4_window7_224": "depths=[2,1,1,1],embed_dim=4,num_heads=[1,1,2,2]",
}


def make_config(name, requested_size=64, arguments=""):
    image_size = BACKBONES[name].round_image_size(requested_size)
    return make_model_config(backbone=name, backbone_args=arguments, image_size=image_size)


@pytest.fixture(params=REPRESENTATIVES)
def config(request):
    return make_config(request.param, arguments=REPRESENTATIVES[request.param])


def make_abstract_images(config):
    return jax.ShapeDtypeStruct((BATCH_SIZE, config.image_size, config.image_size, 3), np.float32)


def make_distinct_weights(config):
    """Returns weights that differ between tensors. Large ones are constant, and use no memory."""
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(1000, size=x.shape).astype(x.dtype)
        if x.size <= MAX_RANDOM_TENSOR_SIZE
        else np.broadcast_to(x.dtype.type(index), x.shape)
        for index, (name, x) in enumerate(get_abstract_state(config).items())
    }


def test_every_family_has_a_representative():
    assert {type(BACKBONES[x]) for x in REPRESENTATIVES} == set(map(type, BACKBONES.values()))


def test_feature_map_has_declared_shape_at_a_resampled_size(config):
    backbone = get_backbone_config(config)
    stored_config = replace(config, image_size=backbone.round_image_size(128))

    def compute_features(weights, images):
        weights = resample_weights(config, weights)
        assert {key: x.shape for key, x in weights.items()} == get_weight_shapes(config)
        return build_model(config, weights).backbone(images)

    features = jax.eval_shape(
        compute_features, get_abstract_state(stored_config), make_abstract_images(config)
    )
    grid_size = backbone.get_grid_size(config.image_size)
    assert features.shape == (BATCH_SIZE, grid_size, grid_size, backbone.num_features)
    assert features.dtype == np.float32


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_rounded_image_sizes_are_valid_and_others_suggest_one(name):
    backbone = BACKBONES[name]
    for requested_size in (1, 64, 100.5, 0.7 * 224, 384):
        size = backbone.round_image_size(requested_size)
        assert size >= 64 and backbone.get_grid_size(size) >= 1
        assert abs(size - max(requested_size, 64)) <= max(backbone.image_size_multiple, 16)
    if backbone.image_size_multiple > 1:
        with pytest.raises(UserError, match=f"Try {size}"):
            backbone.get_grid_size(size + 1)


def assert_weights_match_declarations(config):
    backbone, names = get_backbone_config(config), get_weight_shapes(config)
    exponents = {name: get_layer_decay_exponent(name, config) for name in names}
    assert set(exponents.values()) == set(range(backbone.block_count + 2))
    assert all(name.startswith("backbone.") for name, exponent in exponents.items() if exponent)
    assert any(map(is_batch_statistic, names)) == backbone.has_batch_statistics


def test_layer_decay_exponents_and_batch_statistics_match_the_declaration(config):
    assert_weights_match_declarations(config)


def test_each_stage_reads_exactly_the_weights_of_its_layer_decay_exponent(config):
    """`train.trainable_blocks` freezes by exponent, and caches the output of the frozen stages."""
    block_count = get_backbone_config(config).block_count
    weights = get_abstract_state(config)
    stages = [
        lambda module, images: module.forward_stem(images),
        *(
            lambda module, hidden, index=index: module.forward_blocks(
                hidden, range(index, index + 1)
            )
            for index in range(block_count)
        ),
        lambda module, hidden: module.forward_output(hidden),
    ]
    hidden = make_abstract_images(config)
    for exponent, stage in zip(range(block_count + 1, -1, -1), stages, strict=True):

        def apply_stage(arrays, hidden, stage=stage):
            module = build_model(config, dict(zip(weights, arrays, strict=True))).backbone
            assert isinstance(module, StagedBackbone)
            return stage(module, hidden)

        trace = jax.make_jaxpr(apply_stage, return_shape=True)
        program, hidden = trace(list(weights.values()), hidden)
        assert hidden.shape[0] == BATCH_SIZE
        operands = {id(x) for equation in program.jaxpr.eqns for x in equation.invars}
        variables = zip(weights, program.jaxpr.invars, strict=False)
        assert {name for name, variable in variables if id(variable) in operands} == {
            name
            for name in weights
            if name.startswith("backbone.") and not name.endswith(".num_batches_tracked")
            if get_layer_decay_exponent(name, config) == exponent
        }


def test_empty_block_range_preserves_the_hidden_state(config):
    def check_empty_range(weights):
        module = build_model(config, weights).backbone
        hidden = module.forward_stem(np.zeros(make_abstract_images(config).shape, np.float32))
        assert module.forward_blocks(hidden, range(1, 1)) is hidden

    jax.eval_shape(check_empty_range, get_abstract_state(config))


def test_declared_capabilities_are_implemented(config):
    backbone = get_backbone_config(config)
    grid_size = backbone.get_grid_size(config.image_size)
    assert backbone.has_attention or backbone.default_saliency_layer != "attention"
    assert backbone.key_mapping or not backbone.pretrained_tag
    if not (backbone.supports_drop_path or backbone.has_attention):
        return

    @functools.partial(jax.eval_shape, weights=get_abstract_state(config))
    def trace_optional_inputs(weights):
        module, inputs = build_model(config, weights).backbone, {}
        if backbone.supports_drop_path:
            keys = jax.random.split(jax.random.key(0), BATCH_SIZE)
            inputs["drop_path_mask"] = module.sample_drop_path_mask(keys, 0.1)
        if backbone.has_attention:
            inputs["value_scales"] = module.make_value_scales(BATCH_SIZE)
            token_values = sum(inputs["value_scales"].values()).sum(1)
            assert module.to_patch_grid(token_values).shape == (BATCH_SIZE, grid_size, grid_size)
        return module(np.zeros(make_abstract_images(config).shape, np.float32), **inputs)

    assert trace_optional_inputs.shape == (BATCH_SIZE, grid_size, grid_size, backbone.num_features)


def assert_round_trip(config, naming):
    backbone = get_backbone_config(config)
    key_mapping = backbone.key_mapping
    weights = {
        key: array
        for key, array in make_distinct_weights(config).items()
        if naming == "reference" or key.startswith(("backbone.", "classifier."))
    }
    detected = detect_architecture(to_torch(weights, key_mapping, naming))
    assert config.backbone in detected.family
    assert backbone.replace_arguments(detected.match.arguments) == backbone
    assert detected.match.image_size in (None, config.image_size)

    shapes = {key: array.shape for key, array in weights.items()}
    restored = from_torch(detected.tensors, shapes, key_mapping, detected.naming)
    assert {key: array.shape for key, array in restored.items()} == shapes
    for key, array in weights.items():
        sample = slice(MAX_RANDOM_TENSOR_SIZE if array.size <= MAX_RANDOM_TENSOR_SIZE else 1)
        assert np.array_equal(restored[key].flat[sample], array.flat[sample]), key
    return detected


@pytest.mark.parametrize("naming", ["timm", "torchvision", "reference"])
def test_key_mapping_round_trips_and_is_detected(config, naming):
    assert_round_trip(config, naming)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list_backbones() if name != "vit"])
def test_registered_name_satisfies_the_contract_and_resolves_to_itself(name):
    config = make_config(name, 384)
    assert_weights_match_declarations(config)
    detected = assert_round_trip(config, "timm")
    assert resolve_backbone(detected, TimmConfig(architecture=name), {})[:2] == (name, {})


@pytest.mark.parametrize(
    ("backbone", "weight_name", "expected"),
    [
        ("vit_base_patch16_224", "classifier.bias", 0),
        ("vit_base_patch16_224", "backbone.norm.bias", 0),
        ("vit_base_patch16_224", "backbone.blocks.11.x", 1),
        ("vit_base_patch16_224", "backbone.pos_embed", 13),
        ("resnet50", "backbone.stages.3.0.shortcut.kernel", 1),
        ("resnet50", "backbone.stem.norm.scale", 5),
    ],
)
def test_layer_decay_exponent_counts_blocks_from_the_output(backbone, weight_name, expected):
    assert get_layer_decay_exponent(weight_name, make_config(backbone)) == expected


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("vit_debug", BACKBONES["resnet18"], "vit_debug is a built-in backbone"),
        ("owner/net.v2", BACKBONES["resnet18"], "name 'owner/net.v2' is invalid"),
        ("net", type(BACKBONES["resnet18"]), "instance of BackboneConfig"),
    ],
)
def test_invalid_registration_raises_user_error(name, config, expected):
    original = dict(BACKBONES)
    with pytest.raises(UserError, match=expected):
        register_backbone(name, config)
    assert original == BACKBONES


def test_reusing_a_name_invalidates_cached_models_and_programs(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for embed_dim in (32, 32, 48):
        register_backbone("vit_reused", replace(BACKBONES["vit_debug"], embed_dim=embed_dim))
        shapes = get_weight_shapes(make_model_config(backbone="vit_reused"))
        assert shapes["classifier.kernel"] == (embed_dim, 3)
    unregister_backbone("vit_reused")
    assert len(cleared) == 1 and "vit_reused" not in list_backbones()

"""The architecture that results from the tensors, the published config and the user's arguments."""

import json

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.interop.architecture_detection import detect_architecture, get_key_mapping
from biacnet_jax.interop.architecture_resolution import resolve_backbone
from biacnet_jax.interop.pretrained import load_backbone_model
from biacnet_jax.models.registry import BACKBONES
from tests.helpers import (
    NO_STREAMS,
    assert_user_error,
    make_model_config,
    make_model_metadata,
    make_random_weights,
)
from tests.interop.checkpoint_helpers import IMAGENET_VIT, load_as_backbone, write_safetensors
from weights_conversion import ConversionError
from weights_conversion.timm_config import TimmConfig

WIDE_ARGUMENTS = {"embed_dim": 48, "depth": 2, "num_heads": 4}
WIDE_VIT = make_model_config(
    backbone="vit", backbone_args=WIDE_ARGUMENTS, class_token=True, **NO_STREAMS
)
LAYER_SCALE = "blocks.0.ls1.gamma"


def detect_vit(embed_dim, depth, *keys, patch_size=16, **shapes):
    """Detects a ViT from empty stand-ins for the tensors that show its architecture."""
    shapes = {
        "cls_token": (1, 1, embed_dim),
        "pos_embed": (1, 197, embed_dim),
        "patch_embed.proj.weight": (embed_dim, 3, patch_size, patch_size),
        "blocks.0.mlp.fc1.weight": (4 * embed_dim, embed_dim),
        "blocks.0.mlp.fc2.weight": (embed_dim, 4 * embed_dim),
        **{f"blocks.{index}.norm1.weight": (embed_dim,) for index in range(depth)},
        **dict.fromkeys(("blocks.0.attn.qkv.bias", *keys), (embed_dim,)),
    } | shapes
    return detect_architecture({key: np.broadcast_to(1.0, x) for key, x in shapes.items()})


@pytest.mark.parametrize(
    ("detected", "expected_name", "expected_arguments"),
    [
        (detect_vit(192, 12), "vit_tiny_patch16_224", ""),
        (detect_vit(384, 12), "vit_small_patch16_224", ""),
        (detect_vit(768, 12), "vit_base_patch16_224", ""),
        (detect_vit(1024, 24), "vit_large_patch16_224", ""),
        (detect_vit(384, 12, LAYER_SCALE, patch_size=14), "vit_small_patch14_dinov2", ""),
        (detect_vit(768, 12, "decoder_norm.bias"), "vit", "pos_embed_resampling=transformers"),
        (
            detect_vit(1024, 24, "fc_norm.weight"),
            "vit",
            "depth=24,embed_dim=1024,fc_norm=true,global_pool=avg,num_heads=16",
        ),
    ],
)
def test_bare_file_of_a_standard_size_reports_its_assumed_head_count(
    detected, expected_name, expected_arguments
):
    name, arguments, reason = resolve_backbone(detected, None, {})
    assert (name, str(arguments)) == (expected_name, expected_arguments)
    assert "assumed" in reason and "num_heads=" in reason


@pytest.mark.parametrize(
    ("detected", "architecture", "expected"),
    [
        (detect_vit(400, 12), None, "num_heads=N"),
        (detect_vit(768, 11), None, "num_heads=N"),
        (detect_vit(384, 12, "decoder_norm.bias"), None, "num_heads=N"),
        (detect_vit(768, 12, "norm_pre.weight"), None, "act_layer=gelu|quick_gelu"),
        (detect_vit(1536, 24), "vit_large_patch16_224", "num_heads=N"),
        (detect_vit(768, 12), "vit_giant_patch14_224", "num_heads=N"),
    ],
)
def test_ambiguous_architecture_requests_backbone_arguments(detected, architecture, expected):
    config = architecture and TimmConfig(architecture=architecture)
    with pytest.raises(ConversionError) as raised:
        resolve_backbone(detected, config, {})
    assert f"--set model.backbone_args={expected} " in str(raised.value)
    assert f"--backbone-args {expected}." in str(raised.value)
    name, arguments, _ = resolve_backbone(detected, config, {"num_heads": 8, "act_layer": "gelu"})
    assert BACKBONES[name].replace_arguments(arguments).num_heads == 8


def test_declared_name_is_kept_with_the_options_that_only_tensors_show():
    """UNI's config names the plain ViT-L, and its users add LayerScale by hand."""
    content = {"architecture": "vit_large_patch16_224", "init_values": 1.0, "pretrained_cfg": {}}
    detected = detect_vit(1024, 24, LAYER_SCALE)
    name, arguments, _ = resolve_backbone(detected, TimmConfig.model_validate(content), {})
    assert (name, list(arguments)) == ("vit_large_patch16_224", ["init_values"])


def test_user_arguments_override_the_config_and_select_an_equal_name():
    detected = detect_vit(768, 12, "norm_pre.weight")
    config = TimmConfig(architecture="vit_base_patch16_clip_224", model_args={"num_heads": 6})
    assert resolve_backbone(detected, config, {})[:2] == (config.architecture, {"num_heads": 6})
    resolved = resolve_backbone(detected, config, {"num_heads": 12, "act_layer": "quick_gelu"})
    assert resolved[:2] == ("vit_base_patch16_clip_quickgelu_224", {})


def test_config_of_another_resnet_raises_error():
    keys = [f"layer{stage}.{index}.conv1.weight" for stage in (1, 2, 3, 4) for index in (0, 1)]
    detected = detect_architecture(dict.fromkeys(keys, np.ones(1)))
    assert resolve_backbone(detected, None, {})[:2] == ("resnet18", {})
    with pytest.raises(ConversionError, match=r"resnet34.*tensors have depths=\[2,2,2,2\]"):
        resolve_backbone(detected, TimmConfig(architecture="resnet34"), {})


def test_convert_stores_the_requested_head_count(tmp_path, cli):
    command = ["convert", write_safetensors(tmp_path, WIDE_VIT, "timm"), "--out", tmp_path / "out"]
    assert_user_error(cli(*command), "--backbone-args num_heads=N")
    assert_user_error(cli(*command, "--backbone-args", "num_heads"), "--backbone-args")
    assert_user_error(cli(*command, "--backbone-args", "num_heads=4,depth=1"), "blocks.1.")
    assert (
        "vit depth=2,embed_dim=48,num_heads=4" in cli(*command, "--backbone-args=num_heads=4").out
    )
    assert read_model(tmp_path / "out")[0].architecture.backbone_args == WIDE_ARGUMENTS


def test_model_directory_passes_on_its_arguments_unless_overridden(tmp_path):
    write_model(tmp_path, make_model_metadata(WIDE_VIT), make_random_weights(WIDE_VIT))
    assert load_as_backbone(tmp_path)[0].architecture.backbone_args == WIDE_ARGUMENTS
    architecture = load_as_backbone(tmp_path, backbone_args="num_heads=2")[0].architecture
    assert architecture.backbone_args == WIDE_ARGUMENTS | {"num_heads": 2}
    with pytest.raises(biacnet.UserError, match=r"model\.backbone_args contradicts"):
        load_as_backbone(tmp_path, backbone_args="depth=3")


@pytest.mark.parametrize(("image_size", "token_count"), [(None, 37), (32, 5)])
def test_backbone_model_has_the_published_preprocessing(tmp_path, image_size, token_count):
    prefix = get_key_mapping(IMAGENET_VIT).get_classifier_prefix("timm")
    write_safetensors(
        tmp_path, IMAGENET_VIT, "timm", lambda x: {k: x[k] for k in x if not k.startswith(prefix)}
    )
    config = {"architecture": "vit_debug", "input_size": [3, 96, 96], "crop_pct": 0.8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"global_pool": ""}}))
    metadata, weights = load_backbone_model(str(tmp_path), image_size=image_size)
    assert metadata.classes == () and metadata.architecture.class_token
    assert metadata.architecture.image_size == metadata.preprocessing.image_size
    assert metadata.preprocessing.center_crop == 0.8
    assert weights["backbone.pos_embed"].shape == (1, token_count, 32)


def test_assumed_and_doubtful_arguments_are_logged(tmp_path, caplog):
    write_safetensors(tmp_path, IMAGENET_VIT, "timm")
    load_as_backbone(tmp_path, image_size=64)
    assert "num_heads=2,act_layer=gelu" in caplog.text and "default to 0.5" in caplog.text

    caplog.clear()
    config = {"architecture": "vit_debug", "notes": ["natively QuickGELU"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    load_as_backbone(tmp_path, image_size=64, backbone_args="act_layer=quick_gelu")
    assert not caplog.text
    load_as_backbone(tmp_path, image_size=64)
    assert "backbone_args=act_layer=quick_gelu" in caplog.text

"""Conversion of safetensors files, which needs no PyTorch."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.models.registry import BACKBONES
from tests.helpers import assert_user_error, make_random_weights
from tests.interop.checkpoint_helpers import (
    IMAGENET_VIT,
    RELEASED_MODEL,
    load_as_backbone,
    write_safetensors,
)


def assert_weights_preserved(model_directory, config):
    actual, expected = read_model(model_directory)[1], make_random_weights(config)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name)


def test_reference_checkpoint_becomes_released_variant_and_prints_settings(tmp_path, cli):
    path = write_safetensors(tmp_path, dataset="isic2018")
    result = cli("convert", path, "--out", tmp_path / "out")
    for text in ("vit_debug", "released, T = 1", "AKIEC, BCC, BKL", "sorted directory", "0.485"):
        assert text in result.out
    metadata = read_model(tmp_path / "out")[0]
    assert metadata.architecture == RELEASED_MODEL and metadata.classes[4] == "MEL"
    assert_weights_preserved(tmp_path / "out", RELEASED_MODEL)


def test_options_override_checkpoint_metadata(tmp_path, cli):
    options = ["--classes", 'g,"f, e",d, c,b,a,=1', "--variant", "paper"]
    options += ["--mean", "0.1,0.2,0.3", "--std", "1,1,0.5"]
    path = write_safetensors(tmp_path, dataset="isic2018")
    assert cli("convert", path, "--out", tmp_path / "out", *options).status == 0
    metadata = read_model(tmp_path / "out")[0]
    assert metadata.classes == ("g", "f, e", "d", "c", "b", "a", "=1")
    assert (metadata.architecture.variant, metadata.architecture.steps) == ("paper", 4)
    assert metadata.preprocessing.std == (1, 1, 0.5)


def test_classes_are_numbered_if_dataset_has_another_class_count(tmp_path):
    converted = biacnet.convert(write_safetensors(tmp_path, dataset="kvasir"), tmp_path / "out")
    assert converted.description.classes == tuple(f"class_{index}" for index in range(7))


def test_normalization_file_is_read_only_for_the_same_dataset(tmp_path, cli):
    statistics = "dataset: isic2018\nmean: [0.7, 0.5, 0.6]\nstd: [0.1, 0.2, 0.3]\n"
    (tmp_path / "normalization_stats.yaml").write_text(statistics)
    converted = biacnet.convert(write_safetensors(tmp_path, dataset="isic2018"), tmp_path / "out")
    assert converted.description.preprocessing.mean == (0.7, 0.5, 0.6)
    result = cli("convert", write_safetensors(tmp_path, dataset="kvasir"), "--out", tmp_path / "b")
    assert_user_error(result, "normalization_stats.yaml", "--mean")


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
def test_wrapper_prefixes_and_legacy_keys_are_normalized(tmp_path, prefix):
    def to_legacy_key(key):
        for current, legacy in (("mlp.0.", "mlp.linear_1."), ("mlp.3.", "mlp.linear_2.")):
            key = key.replace(current, legacy) if "encoder" in key else key
        return prefix + key

    path = write_safetensors(tmp_path, transform=lambda x: {to_legacy_key(k): x[k] for k in x})
    biacnet.convert(path, tmp_path / "out")
    assert_weights_preserved(tmp_path / "out", RELEASED_MODEL)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_converted_to_float32(tmp_path, dtype):
    path = write_safetensors(tmp_path, transform=lambda x: {k: x[k].astype(dtype) for k in x})
    kernel = biacnet.convert(path, tmp_path / "out").weights["fusion.gate.kernel"]
    expected = make_random_weights(RELEASED_MODEL)["fusion.gate.kernel"].astype(dtype)
    assert kernel.dtype == np.float32
    np.testing.assert_array_equal(kernel, expected)


def test_error_lists_missing_extra_and_misshapen_tensors(tmp_path, cli):
    def corrupt_tensors(tensors):
        del tensors["bice.shared_bice.beta"]
        return tensors | {"ema.decay": np.ones(1), "fusion.gate.0.weight": np.ones((3, 3))}

    path = write_safetensors(tmp_path, transform=corrupt_tensors)
    result = cli("convert", path, "--out", tmp_path / "out")
    assert_user_error(result, "model.safetensors", "shared_bice.beta", "ema.decay", "is (3, 3)")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("transform", "options", "expected"),
    [
        (
            lambda x: x | {"classifier.bias": np.full(7, np.nan)},
            [],
            "classifier.bias is not finite",
        ),
        (lambda x: {"decoder.weight": np.ones(2)}, [], "neither a BIAC-Net nor a supported"),
        (dict, ["--classes", "a,b"], "It has 7 classes"),
        (dict, ["--classes", "a,b,c,d,e,f,a"], "each once"),
        (dict, ["--mean", "0.5,0.5,0.5"], "both --mean and --std"),
        (dict, ["--mean", "0,0,0", "--std", "0,0,0"], "--std cannot be"),
        (dict, ["--image-size", "224"], "takes 64 px"),
    ],
)
def test_invalid_checkpoint_or_option_raises_user_error(
    tmp_path, cli, transform, options, expected
):
    path = write_safetensors(tmp_path, transform=transform)
    assert_user_error(cli("convert", path, "--out", tmp_path / "out", *options), expected)


@pytest.mark.parametrize(("naming", "mean"), [("timm", 0.5), ("torchvision", 0.485)])
def test_imagenet_vit_gets_default_preprocessing_of_its_library(tmp_path, naming, mean):
    path = write_safetensors(tmp_path, IMAGENET_VIT, naming)
    metadata = biacnet.convert(path, tmp_path / "out").description
    assert metadata.preprocessing.mean[0] == mean
    assert len(set(metadata.classes)) == 1000 and metadata.classes[1] == "goldfish"
    assert_weights_preserved(tmp_path / "out", IMAGENET_VIT)


def test_timm_config_beside_weights_is_applied(tmp_path, cli):
    write_safetensors(tmp_path, IMAGENET_VIT, "timm")
    config = {"architecture": "vit_debug", "pretrained_cfg": {"mean": [0, 0, 0], "std": [1, 2, 3]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_as_backbone(tmp_path)[0].preprocessing.std == (1, 2, 3)
    (tmp_path / "config.json").write_text(json.dumps(config | {"architecture": "eva_debug"}))
    assert_user_error(cli("convert", tmp_path, "--out", tmp_path / "out"), "eva_debug")


@pytest.mark.parametrize("backbone", ["vit_debug", "vit_four_heads"])
def test_timm_config_selects_among_backbones_with_equal_shapes(tmp_path, monkeypatch, backbone):
    monkeypatch.setitem(BACKBONES, "vit_four_heads", replace(BACKBONES["vit_debug"], num_heads=4))
    write_safetensors(tmp_path, IMAGENET_VIT, "timm")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": backbone}))
    assert biacnet.convert(tmp_path, tmp_path / "out").description.architecture.backbone == backbone


def test_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, cli):
    assert_user_error(cli("convert", "resnet50.pth", "--out", tmp_path), "does not exist")
    assert_user_error(cli("convert", "resnet5", "--out", tmp_path), "Did you mean resnet50")

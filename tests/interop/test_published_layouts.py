"""Safetensors files in the layouts of other libraries, which need no PyTorch."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.interop.pretrained import load_backbone_model
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights
from tests.interop.checkpoint_helpers import load_as_backbone, write_safetensors
from weights_conversion import to_torch
from weights_conversion.config_files import CLIP_MEAN
from weights_conversion.transformers_config import PreprocessorConfig

VIT = make_model_config(class_token=True, **NO_STREAMS)
TRANSFORMERS_CONFIG = {"model_type": "vit", "hidden_size": 32, "num_hidden_layers": 2}
TRANSFORMERS_CONFIG |= {"num_attention_heads": 4, "id2label": {"0": "c", "1": "a", "2": "b"}}
TRANSFORMERS_KEYS = {
    "^cls_token": "vit.embeddings.cls_token",
    "^pos_embed": "vit.embeddings.position_embeddings",
    "^patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "^norm": "vit.layernorm",
    "^head": "classifier",
    "^blocks": "vit.encoder.layer",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def to_transformers_layout(state_dict):
    tensors = {"vit.pooler.dense.bias": np.ones(32, np.float32)}
    for key, tensor in state_dict.items():
        for pattern, replacement in TRANSFORMERS_KEYS.items():
            key = re.sub(pattern, replacement, key)
        names = ("query", "key", "value") if "qkv" in key else ("",)
        for name, part in zip(names, np.split(tensor, len(names)), strict=True):
            tensors[key.replace("attn.qkv", f"attention.attention.{name}")] = part
    return tensors


def write_json(path, content):
    path.write_text(json.dumps(content))


@pytest.fixture
def repository(tmp_path):
    write_safetensors(tmp_path, VIT, "timm", to_transformers_layout)
    write_json(tmp_path / "config.json", TRANSFORMERS_CONFIG)
    write_json(tmp_path / "preprocessor_config.json", {"size": 64, "image_std": [1, 2, 3]})
    return tmp_path


def assert_backbone_weights(weights, dtype=np.float32):
    for name, expected in make_random_weights(VIT).items():
        if name.startswith("backbone."):
            np.testing.assert_array_equal(weights[name], expected.astype(dtype), name)


def test_transformers_classifier_converts_with_its_configs(repository):
    converted = biacnet.convert(repository, repository / "converted")
    assert_backbone_weights(converted.weights)
    metadata = biacnet.load(repository / "converted").description
    assert metadata.classes == ("c", "a", "b") and metadata.architecture.backbone == "vit"
    assert metadata.architecture.backbone_args == {
        **{"depth": 2, "embed_dim": 32, "num_heads": 4},
        **{"norm_eps": 1e-12, "pos_embed_resampling": "transformers"},
    }
    assert metadata.preprocessing == Preprocessing(64, (0.5,) * 3, (1, 2, 3), intensity_ranges=())


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "beit"},
        {"hidden_act": "relu"},
        {"num_channels": 1},
        {"auto_map": {"AutoModel": "custom.Model"}},
        {"patch_size": [16, 8]},
        {"patch_size": 8},
        {"layer_norm_eps": "small"},
    ],
)
def test_unsupported_transformers_field_raises_user_error(repository, fields):
    write_json(repository / "config.json", TRANSFORMERS_CONFIG | fields)
    with pytest.raises(biacnet.UserError, match=rf"config\.json.*{next(iter(fields))}"):
        load_as_backbone(repository)


def test_transformers_tensors_need_their_config(repository):
    (repository / "config.json").unlink()
    with pytest.raises(biacnet.UserError, match=r"Save the config\.json"):
        load_as_backbone(repository)


@pytest.mark.parametrize(
    ("file_name", "fields", "expected"),
    [
        ("config.json", {"problem_type": "multi_label_classification"}, "problem_type"),
        ("config.json", {"id2label": {"3": "d"}}, "id2label"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 64}}, "do_center_crop"),
        ("preprocessor_config.json", {"size": {"height": 64, "width": 32}}, "size"),
        ("preprocessor_config.json", {"do_center_crop": True, "crop_size": 96}, "crop_size"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
    ],
)
def test_unsupported_prediction_fails_convert_but_not_training(
    repository, file_name, fields, expected
):
    write_json(repository / file_name, json.loads((repository / file_name).read_text()) | fields)
    with pytest.raises(biacnet.UserError, match=f"In {file_name}, {expected}"):
        biacnet.convert(repository, repository / "converted")
    metadata, weights = load_as_backbone(repository, image_size=64)
    assert metadata.preprocessing.std == (1, 2, 3)
    assert_backbone_weights(weights)


def test_processor_crop_rounds_its_offset_down_and_is_stored(repository):
    settings = {"size": 67, "crop_size": 64, "image_processor_type": "BitImageProcessor"}
    write_json(repository / "preprocessor_config.json", settings)
    biacnet.convert(repository, repository / "converted")
    preprocessing = biacnet.load(repository / "converted").description.preprocessing
    pixels = np.tile(np.arange(71, dtype=np.uint8), (67, 1))
    assert preprocessing.resize_image(Image.fromarray(pixels).convert("RGB"))[0, 0, 0] == 3


def test_crop_fraction_reproduces_every_resized_size():
    for size in range(224, 600):
        processor = PreprocessorConfig(image_processor_type="Bit", size=size)
        assert int(224 / processor.get_resizing().crop_pct) == size


def test_bfloat16_shards_are_joined_and_a_missing_one_is_named(repository):
    tensors = to_transformers_layout(
        to_torch(make_random_weights(VIT), get_key_mapping(VIT), "timm")
    )
    weight_map = {key: f"{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for name in set(weight_map.values()):
        keys = [key for key in tensors if weight_map[key] == name]
        shard = {key: tensors[key].astype(ml_dtypes.bfloat16, order="C") for key in keys}
        safetensors.numpy.save_file(shard, repository / name)
    (repository / "model.safetensors").unlink()
    write_json(repository / "model.safetensors.index.json", {"weight_map": weight_map})
    assert_backbone_weights(load_as_backbone(repository, image_size=64)[1], ml_dtypes.bfloat16)

    (repository / "1.safetensors").unlink()
    with pytest.raises(biacnet.UserError, match=r"1\.safetensors is missing"):
        load_as_backbone(repository)
    write_json(repository / "model.safetensors.index.json", {"weight_map": {"a": "../b"}})
    with pytest.raises(biacnet.UserError, match="weight_map"):
        load_as_backbone(repository)


@pytest.mark.parametrize(
    ("prefix", "dropped_keys", "expected_mean"),
    [
        ("", ["mask_token", "decoder_pred.bias"], 0.485),
        ("module.backbone.", ["module.head.last_layer.weight_v"], 0.485),
        (
            "teacher.backbone.",
            ["teacher.dino_head.mlp.0.bias", "student.backbone.norm.bias"],
            0.485,
        ),
        ("visual.trunk.", ["visual.head.proj.weight", "text.proj.0.weight"], CLIP_MEAN[0]),
    ],
)
def test_only_listed_pretraining_tensors_are_dropped(tmp_path, prefix, dropped_keys, expected_mean):
    def load_with(keys):
        def add_tensors(tensors):
            encoder = {prefix + key: x for key, x in tensors.items() if "head" not in key}
            return encoder | dict.fromkeys(keys, np.ones(2))

        path = write_safetensors(tmp_path, VIT, "timm", add_tensors)
        return load_backbone_model(str(path), backbone_args="num_heads=2")

    metadata, weights = load_with(dropped_keys)
    assert metadata.preprocessing.mean[0] == expected_mean and not metadata.classes
    assert_backbone_weights(weights)
    with pytest.raises(biacnet.UserError, match=r"unexpected: blocks\.0\.adapter"):
        load_with([*dropped_keys, f"{prefix}blocks.0.adapter"])


def test_mae_encoder_is_recognized_by_its_fixed_positions(tmp_path):
    def fix_positions(tensors):
        tensors["pos_embed"][0, 0], tensors["pos_embed"][0, 1] = 0, np.arange(32) // 8 % 2
        return tensors

    path = write_safetensors(tmp_path, VIT, "timm", fix_positions)
    assert load_as_backbone(path, backbone_args="num_heads=2")[0].preprocessing.mean[0] == 0.485


def test_incomplete_backbone_names_the_missing_tensor(tmp_path):
    path = write_safetensors(
        tmp_path, VIT, "timm", lambda x: {k: x[k] for k in x if "fc1" not in k}
    )
    with pytest.raises(biacnet.UserError, match=r"resembles a ViT, but lacks blocks\.0\.mlp\.fc1"):
        load_as_backbone(path)

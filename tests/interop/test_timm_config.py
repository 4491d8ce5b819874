"""timm's `config.json`: the logits match timm's, or the error names the unsupported field."""

import json

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.postprocessing import compute_heatmap, threshold_heatmap
from biacnet_jax.models.registry import get_registered_backbone
from tests.helpers import NO_STREAMS, make_model_config, make_noise_image
from tests.interop.checkpoint_helpers import load_as_backbone, write_safetensors
from weights_conversion import ConversionError
from weights_conversion.timm_config import TimmConfig

VIT_ARGUMENTS = get_registered_backbone("vit_debug").key_mapping.get_timm_arguments()
RESNET_ARGUMENTS = get_registered_backbone("resnet18").key_mapping.get_timm_arguments()
PRETRAINED_CFG = {"input_size": [3, 64, 64], "fixed_input_size": True, "crop_pct": 0.9}
PRETRAINED_CFG |= {"mean": [0.1, 0.5, 0.7], "std": [0.2, 0.3, 0.4], "num_classes": 3}


@pytest.fixture
def write_repository(tmp_path):
    write_safetensors(tmp_path, make_model_config(class_token=True, **NO_STREAMS), "timm")

    def write_config(is_flat=False, pretrained_cfg=(), **fields):
        pretrained_cfg = PRETRAINED_CFG | dict(pretrained_cfg)
        config = pretrained_cfg if is_flat else {"pretrained_cfg": pretrained_cfg}
        config |= {"architecture": "vit_debug", **fields}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write_config


def convert_repository(directory, **options):
    return biacnet.convert(directory, directory / "converted", **options).description


@pytest.mark.parametrize(
    ("fields", "field_name"),
    [
        ({"model_args": {"num_heads": 5}}, "num_heads"),
        ({"model_args": {"depth": 3}}, "model_args.depth is 3"),
        ({"model_args": {"act_layer": "relu"}}, "act_layer"),
        ({"model_args": {"global_pool": "max"}}, "global_pool"),
        ({"model_args": {"norm_layer": "rmsnorm"}}, "model_args.norm_layer"),
        ({"model_args": {"future_option": True}}, "model_args.future_option"),
        ({"model_args": {"img_size": [32, 128]}}, "model_args.img_size"),
        ({"model_args": [1]}, "model_args"),
        ({"global_pool": "avg"}, "global_pool"),
        ({"architecture": "vit_base_patch16_clip_quickgelu_224"}, "architecture"),
        ({"architecture": "eva_debug", "is_flat": True}, "architecture"),
        ({"pretrained_cfg": {"input_size": [3, 32, 128]}}, "input_size"),
        ({"pretrained_cfg": {"input_size": [1, 64, 64]}}, "input_size"),
        ({"pretrained_cfg": {"std": [1, 0, 1]}}, "std"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        ({"pretrained_cfg": {"crop_border_pixels": 2}}, "crop_border_pixels: unknown field"),
    ],
)
def test_unsupported_vit_config_raises_user_error(write_repository, fields, field_name):
    for load in (convert_repository, load_as_backbone):
        with pytest.raises(biacnet.UserError, match=rf"config\.json.*{field_name}"):
            load(write_repository(**fields))


@pytest.mark.parametrize("arguments", [{"output_stride": 8}, {"global_pool": "max"}])
def test_unsupported_resnet_argument_raises_error(arguments):
    config = TimmConfig(architecture="resnet18", model_args=arguments)
    with pytest.raises(ConversionError, match=f"model_args.{next(iter(arguments))}"):
        config.get_arguments(get_registered_backbone("resnet18").key_mapping, ["depths"])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("interpolation", "random"),
        ("crop_mode", "rrc"),
        ("crop_pct", 1.15),
        ("input_size", [3, 96, 96]),
        ("label_names", ["a", "b"]),
        ("label_names", {"3": "a"}),
    ],
)
def test_unsupported_preprocessing_fails_convert_but_not_training(write_repository, field, value):
    directory = write_repository(pretrained_cfg={field: value})
    with pytest.raises(biacnet.UserError, match=rf"config\.json, {field}"):
        convert_repository(directory)
    assert load_as_backbone(directory, image_size=64)[0].preprocessing == Preprocessing(
        64, (0.1, 0.5, 0.7), (0.2, 0.3, 0.4), intensity_ranges=()
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"label_names": {"2": "c", "0": "a", "1": "b"}}, ("a", "b", "c")),
        ({"label_names": {"2": "c", "0": "a"}}, ("a", "class_1", "c")),
        ({"label_names": ["a", "b", "a"]}, ("a_0", "b", "a_2")),
        ({"pretrained_cfg": {"label_names": ["c", "b", "a"]}}, ("c", "b", "a")),
        ({"labels": ["c", "b", "a"], "is_flat": True}, ("c", "b", "a")),
    ],
)
def test_label_names_become_classes(write_repository, fields, expected):
    assert convert_repository(write_repository(**fields)).classes == expected


def test_flat_layout_sets_preprocessing(write_repository):
    directory = write_repository(True, {"crop_mode": "squash", "interpolation": None, "std": [2]})
    convert_repository(directory)
    assert biacnet.load(directory / "converted").description.preprocessing == Preprocessing(
        64, (0.1, 0.5, 0.7), (2, 2, 2), "bicubic", 0.9, intensity_ranges=(), crop_mode="squash"
    )


def test_truncated_config_raises_error_and_other_library_config_is_ignored(write_repository):
    path = write_repository() / "config.json"
    path.write_text(path.read_text()[:-5])
    with pytest.raises(biacnet.UserError, match="invalid JSON"):
        convert_repository(path.parent)
    path.write_text('{"model": {"architecture": "other"}}')
    assert convert_repository(path.parent).preprocessing.mean == (0.5, 0.5, 0.5)


def test_squash_keeps_both_ends_and_border_pads_in_the_mean_color():
    stripes = np.tile(np.repeat(np.uint8([0, 80, 160, 240]), 4), (8, 1))
    image = Image.fromarray(stripes).convert("RGB")
    squash, border = (
        Preprocessing(4, (0.2,) * 3, (1,) * 3, "nearest", 1.0, crop_mode=mode)
        for mode in ("squash", "border")
    )
    row, padding = [0, 80, 160, 240], [51] * 4
    assert squash.resize_image(image)[..., 0].tolist() == [row] * 4
    assert border.resize_image(image)[..., 0].tolist() == [padding, row, row, padding]

    crop_box, raw_map = border.get_crop_box(image.size), np.zeros((4, 4), np.float32)
    raw_map[1, 3] = 1
    heatmap = compute_heatmap(raw_map, image.size, crop_box)
    assert (
        heatmap[:4, 12:].max() == heatmap.max() and threshold_heatmap(heatmap, 90, crop_box)[1, 14]
    )
    assert threshold_heatmap(heatmap, 90, crop_box).mean() < 0.15


@pytest.fixture(scope="module")
def timm():
    timm = pytest.importorskip("timm")

    @timm.models.register_model
    def vit_debug(pretrained=False, **arguments):
        arguments = {"patch_size": 16, "embed_dim": 32, "depth": 2, "num_heads": 2} | arguments
        create = timm.models.vision_transformer._create_vision_transformer
        return create("vit_debug", pretrained, **arguments)

    return timm


def assert_same_logits(timm, directory):
    import torch

    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    sizes = [(301, 457), (457, 301), (64, 64), (33, 90), (100, 97)]
    images = [Image.fromarray(make_noise_image(0, *size)) for size in sizes]
    with torch.no_grad():
        expected = model(torch.stack([transform(image) for image in images])).numpy()
    convert_repository(directory)
    error = np.abs(biacnet.load(directory / "converted").predict(images).logits - expected).max()
    print(f"Largest logit error: {error:.1e}")
    assert error < 1e-5


@pytest.mark.peer
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(1.0, "bilinear"), (0.875, "bicubic")])
def test_preprocessing_matches_timm(
    timm, write_repository, is_flat, crop_mode, crop_pct, interpolation
):
    fields = {"crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": interpolation}
    assert_same_logits(timm, write_repository(is_flat, fields))


@pytest.mark.peer
def test_accepted_vit_arguments_preserve_logits(timm, write_repository):
    arguments = {name: values[0] for name, values in VIT_ARGUMENTS.items()}
    arguments |= {"num_heads": 2, "img_size": 64, "drop_path_rate": 0.1, "dynamic_img_size": True}
    assert_same_logits(timm, write_repository(model_args=arguments))


@pytest.mark.peer
@pytest.mark.parametrize(
    "arguments",
    [{"num_heads": 4, "act_layer": "quick_gelu"}, {"global_pool": "avg", "fc_norm": False}],
)
def test_vit_arguments_that_tensors_do_not_show_are_applied(timm, write_repository, arguments):
    assert_same_logits(timm, write_repository(model_args=arguments))


@pytest.mark.peer
@pytest.mark.parametrize("index", [0, 1, 2])
def test_accepted_resnet_arguments_preserve_logits(timm, tmp_path, index):
    arguments = {name: values[index % len(values)] for name, values in RESNET_ARGUMENTS.items()}
    model = timm.create_model("resnet18", num_classes=3, zero_init_last=False, **arguments)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=False)
    assert (tmp_path / "pytorch_model.bin").exists()
    assert_same_logits(timm, tmp_path)

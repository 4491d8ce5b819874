"""Files in the layouts that MAE, DINO, DINOv2, open_clip and torchvision write with torch.save."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.interop.pretrained import load_backbone_model
from tests.helpers import make_noise_image
from tests.interop.checkpoint_helpers import compute_embeddings, randomize_parameters
from tests.parity import seeded
from weights_conversion.config_files import CLIP_MEAN, CLIP_STD

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

IMAGES = [Image.fromarray(make_noise_image(0, 80, 95))]
SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 4, "num_heads": 4}
TRAINING_STATE = {
    "args": argparse.Namespace(output_dir=Path("output"), mask_ratio=0.75),
    "optimizer": {"param_groups": [{"lr": np.float64(1e-3)}]},
    "epoch": 99,
}


def create_vit(name="vit_base_patch16_224", **arguments):
    model = timm.create_model(name, num_classes=0, **(SIZES | arguments))
    return randomize_parameters(torch, model)


def make_dummy_tensors(*keys):
    return {key: torch.ones(2) for key in keys}


def assert_same_embeddings(source, model, backbone_args="num_heads=4", **transform_options):
    options = {"input_size": 32, "interpolation": "bicubic"} | transform_options
    expected = model(timm.data.create_transform(**options)(IMAGES[0])[None]).detach()
    actual = compute_embeddings(source, IMAGES, backbone_args=backbone_args)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("is_zip_file", [True, False])
def test_mae_pretraining_checkpoint_gives_its_encoder(tmp_path, is_zip_file):
    model, path = create_vit(), tmp_path / "mae.pth"
    decoder = make_dummy_tensors(
        "mask_token",
        *("decoder_pos_embed", "decoder_embed.weight", "decoder_blocks.0.norm1.weight"),
        *("decoder_norm.bias", "decoder_pred.weight"),
    )
    content = {"model": model.state_dict() | decoder, **TRAINING_STATE}
    torch.save(content, path, _use_new_zipfile_serialization=is_zip_file)
    with pytest.raises(biacnet.UserError, match=r"model\.backbone_args=num_heads=N"):
        load_backbone_model(str(path))
    assert_same_embeddings(path, model)


def test_fine_tuned_mae_averages_patches_before_its_norm(tmp_path):
    model = create_vit(global_pool="avg")
    torch.save({"model": model.state_dict(), **TRAINING_STATE}, tmp_path / "tuned.pth")
    assert_same_embeddings(tmp_path / "tuned.pth", model)


@pytest.mark.parametrize("is_nested", [False, True])
def test_knowledge_distillation_checkpoint_is_rejected(tmp_path, is_nested):
    tensors = create_vit().state_dict()
    flat = tensors | {f"teacher.{key}": -x for key, x in tensors.items()}
    torch.save({"student": tensors, "teacher": tensors} if is_nested else flat, tmp_path / "x.pth")
    with pytest.raises(biacnet.UserError, match="has a teacher and another model"):
        load_backbone_model(str(tmp_path / "x.pth"), backbone_args="num_heads=4")


def test_embed_applies_the_given_normalization(tmp_path):
    torch.save((model := create_vit()).state_dict(), tmp_path / "encoder.pth")
    IMAGES[0].save(tmp_path / "image.png")
    paths = (tmp_path / name for name in ("encoder.pth", "image.png", "out.npz"))
    biacnet.embed(*paths, mean=CLIP_MEAN, std=CLIP_STD, backbone_args="num_heads=4")
    options = {"interpolation": "bicubic", "crop_pct": 0.9, "mean": CLIP_MEAN, "std": CLIP_STD}
    expected = model(timm.data.create_transform(32, **options)(IMAGES[0])[None]).detach()
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["embeddings"], expected, atol=1e-5)


def test_dino_checkpoint_gives_its_teacher(tmp_path):
    model = create_vit()
    teacher = {f"backbone.{key}": x for key, x in model.state_dict().items()}
    teacher |= make_dummy_tensors("head.mlp.0.weight", "head.last_layer.weight_g")
    student = {f"module.{key}": -x for key, x in teacher.items()}
    torch.save({"student": student, "teacher": teacher, **TRAINING_STATE}, tmp_path / "dino.pth")
    assert_same_embeddings(tmp_path / "dino.pth", model)


@pytest.mark.parametrize("is_training_state", [False, True])
def test_dinov2_checkpoint_with_chunks_registers_and_swiglu_matches_timm(
    tmp_path, is_training_state
):
    model = create_vit("vit_giant_patch14_reg4_dinov2", mlp_ratio=4)
    tensors, class_position = model.state_dict(), torch.linspace(-1, 1, 48)[None, None]
    tensors["register_tokens"] = tensors.pop("reg_token")
    tensors["cls_token"] = tensors["cls_token"] - class_position
    tensors["pos_embed"] = torch.cat([class_position, tensors["pos_embed"]], 1)

    def to_dinov2_key(key):
        key = re.sub(r"blocks\.(\d)", lambda x: f"blocks.{int(x[1]) // 2}.{x[1]}", key)
        return "backbone." + key.replace("fc1", "w12").replace("fc2", "w3")

    teacher = {to_dinov2_key(key): x for key, x in tensors.items()}
    teacher |= make_dummy_tensors("backbone.mask_token", "dino_head.mlp.0.bias", "ibot_head.x")
    content = {"teacher": teacher}
    if is_training_state:
        student = {f"student.{key}": -x for key, x in teacher.items()}
        content = {"model": student | {f"teacher.{key}": x for key, x in teacher.items()}}
    torch.save(content, tmp_path / "dinov2.pth")
    assert_same_embeddings(tmp_path / "dinov2.pth", model)


@pytest.mark.parametrize("pooling", ["", "avg"])
def test_open_clip_checkpoint_gives_its_timm_trunk(tmp_path, pooling):
    model = create_vit(embed_dim=32, depth=2, num_heads=2, patch_size=16)
    model.reset_classifier(0, pooling or None)
    tensors = {f"visual.trunk.{key}": x for key, x in model.state_dict().items()}
    tensors |= make_dummy_tensors("visual.head.proj.weight", "text.proj.0.weight", "logit_scale")
    torch.save(tensors, tmp_path / "open_clip_pytorch_model.bin")
    vision = {"timm_model_name": "vit_debug", "timm_pool": pooling, "image_size": 32}
    config = {"model_cfg": {"vision_cfg": vision}, "preprocess_cfg": {"mean": CLIP_MEAN}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    assert_same_embeddings(tmp_path, model, None, mean=CLIP_MEAN, std=CLIP_STD, crop_pct=1)


def test_torchvision_densenet_with_its_published_keys_matches_torchvision(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.DenseNet(8, (1, 2, 1), 16, bn_size=2, num_classes=3).eval()
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    tensors = {k: torch.from_numpy(x) for k, x in seeded.make_state_dict(shapes).items() if x.ndim}
    model.load_state_dict(tensors)
    pattern = r"(denselayer\d+\.(?:norm|conv))([12])"
    torch.save({re.sub(pattern, r"\1.\2", k): x for k, x in tensors.items()}, tmp_path / "d.pth")
    biacnet.convert(tmp_path / "d.pth", tmp_path / "model")
    transform = torchvision.models.DenseNet121_Weights.IMAGENET1K_V1.transforms()
    expected = model(transform(IMAGES[0])[None]).detach()
    actual = biacnet.load(tmp_path / "model").predict(IMAGES).logits
    np.testing.assert_allclose(actual, expected, atol=1e-5)

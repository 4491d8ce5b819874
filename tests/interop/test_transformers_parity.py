"""Small models that transformers itself saved, from images to embeddings or logits."""

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from tests.helpers import make_noise_image
from tests.interop.checkpoint_helpers import (
    compute_embeddings,
    load_as_backbone,
    randomize_parameters,
)

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# The widths give odd crop margins, which timm and transformers round differently.
IMAGES = [Image.fromarray(make_noise_image(0, *size)) for size in [(80, 95), (131, 90), (20, 33)]]
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 8}
SQUARE = ("ViT", {"size": {"height": 32, "width": 32}})
CROPPED = ("Bit", {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}})
CLIP_CROPPED = ("CLIP", {"size": 35, "crop_size": 32})
MAE_FIELDS = {"mask_ratio": 0.0, "decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}


def save_model(directory, model_name, fields, processor_settings, **save_options):
    """Returns the model and its input for `IMAGES`."""
    model_class = getattr(transformers, model_name)
    fields = SIZES | {"image_size": 32, "intermediate_size": 80} | fields
    if model_name == "CLIPModel":
        text_sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
        fields = {"vision_config": fields, "text_config": text_sizes}
    model = randomize_parameters(torch, model_class(model_class.config_class(**fields)))
    model.save_pretrained(directory, **save_options)
    family, settings = processor_settings
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**settings)
    processor.save_pretrained(directory)
    return model, processor(IMAGES, return_tensors="pt").pixel_values


def compute_class_token(model, pixels, **options):
    encoder = getattr(model, "vision_model", model.base_model)
    with torch.no_grad():
        output = encoder(pixels, **options)
    is_clip = model.config.model_type.startswith("clip")
    return (output.pooler_output if is_clip else output.last_hidden_state[:, 0]).numpy()


@pytest.mark.parametrize(
    ("model_name", "fields", "processor", "save_options"),
    [
        ("ViTModel", {"layer_norm_eps": 0.01}, SQUARE, {}),
        ("ViTModel", {"hidden_act": "gelu_new", "qkv_bias": False}, CROPPED, {}),
        ("ViTModel", {}, SQUARE, {"save_original_format": False, "max_shard_size": "40KB"}),
        ("ViTMAEModel", MAE_FIELDS, SQUARE, {}),
        ("ViTMAEForPreTraining", MAE_FIELDS, SQUARE, {}),
        ("Dinov2Model", {"image_size": 72}, CROPPED, {}),
        ("Dinov2Model", {"use_swiglu_ffn": True}, CROPPED, {}),
        ("Dinov2Model", {"use_swiglu_ffn": True}, CROPPED, {"save_original_format": False}),
        ("Dinov2ForImageClassification", {}, CROPPED, {}),
        ("Dinov2WithRegistersModel", {"image_size": 72, "num_register_tokens": 3}, CROPPED, {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 0}, CROPPED, {}),
        ("CLIPVisionModel", {}, CLIP_CROPPED, {}),
        ("CLIPVisionModelWithProjection", {"hidden_act": "gelu"}, CLIP_CROPPED, {}),
        ("CLIPModel", {}, CLIP_CROPPED, {}),
    ],
)
def test_embeddings_match_transformers(tmp_path, model_name, fields, processor, save_options):
    model, pixels = save_model(tmp_path, model_name, fields, processor, **save_options)
    expected = compute_class_token(model, pixels)
    np.testing.assert_allclose(compute_embeddings(tmp_path, IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 39, "do_center_crop": True, "crop_size": 32, "resample": 1},
        {"size": 32, "do_normalize": False},
        {"size": 32, "rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1},
    ],
)
def test_converted_classifier_matches_transformers(tmp_path, settings):
    fields = {"id2label": {0: "polyp", 1: "normal", 2: "ulcer"}}
    model, pixels = save_model(tmp_path, "ViTForImageClassification", fields, ("ViT", settings))
    biacnet.convert(tmp_path, tmp_path / "converted")
    predictions = biacnet.load(tmp_path / "converted").predict(IMAGES)
    assert tuple(predictions.classes) == ("polyp", "normal", "ulcer")
    np.testing.assert_allclose(predictions.logits, model(pixels).logits.detach(), atol=1e-5)


def test_training_resamples_positions_once_from_the_published_grid(tmp_path):
    model, _ = save_model(tmp_path, "Dinov2Model", {"image_size": 72}, CROPPED)
    expected = model.embeddings.interpolate_pos_encoding(torch.zeros(1, 37, 48), 48, 48)
    weights = load_as_backbone(tmp_path, image_size=48)[1]
    np.testing.assert_allclose(weights["backbone.pos_embed"], expected.detach(), atol=1e-5)

"""Pretrained backbones against their own library, from real image files to their outputs."""

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from tests.interop.checkpoint_helpers import compute_embeddings

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")


@pytest.fixture
def image_paths(real_data_directory):
    """Two images of different classes and sizes."""
    paths = sorted(real_data_directory.glob("kvasir-sample/*/*.jpg"))
    return list({Image.open(path).size: path for path in paths}.values())[:2]


def assert_outputs_match(source, image_paths, expected, has_classifier, tmp_path):
    if has_classifier:
        biacnet.convert(source, tmp_path)
        actual = biacnet.load(tmp_path).predict(image_paths).logits
    else:
        actual = compute_embeddings(source, map(Image.open, image_paths))
    error = np.abs(actual - expected.numpy()).max()
    print(f"{source}: error {error:.1e}, largest value {expected.abs().max():.1f}")
    assert actual.shape == expected.shape and error < 1e-4


@pytest.mark.parametrize(
    ("name", "image_count"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 1),
        ("vit_small_patch14_reg4_dinov2.lvd142m", 1),
        ("vit_base_patch14_reg4_dinov2.lvd142m", 1),
        ("convnext_tiny.fb_in22k_ft_in1k", 2),
        ("swin_tiny_patch4_window7_224.ms_in1k", 2),
        ("densenet121.tv_in1k", 2),
    ],
)
def test_pretrained_model_matches_timm(name, image_count, image_paths, tmp_path):
    timm = pytest.importorskip("timm")
    model, image_paths = timm.create_model(name, pretrained=True).eval(), image_paths[:image_count]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(path)) for path in image_paths]))
    assert_outputs_match(name, image_paths, expected, model.num_classes > 0, tmp_path)


@pytest.mark.parametrize(
    ("repository", "has_classifier"),
    [("facebook/dinov2-small", False), ("google/vit-base-patch16-224", True)],
)
def test_pretrained_model_matches_transformers(repository, has_classifier, image_paths, tmp_path):
    transformers = pytest.importorskip("transformers")
    auto_class = "AutoModelForImageClassification" if has_classifier else "AutoModel"
    model = getattr(transformers, auto_class).from_pretrained(repository)

    def compute_outputs(backend):
        processor = transformers.AutoImageProcessor.from_pretrained(repository, backend=backend)
        with torch.no_grad():
            output = model(**processor(list(map(Image.open, image_paths)), return_tensors="pt"))
        return output.logits if has_classifier else output.pooler_output

    expected = compute_outputs("pil")
    difference = (compute_outputs("torchvision") - expected).abs().max()
    print(f"{repository}: transformers' own backends differ by {difference:.1e}")
    assert_outputs_match(f"hf-hub:{repository}", image_paths, expected, has_classifier, tmp_path)

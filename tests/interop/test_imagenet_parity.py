"""Converted ImageNet models against timm and torchvision, from image files to probabilities."""

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.models.backbones.vit_positions import resample_pos_embed
from tests.parity import seeded

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


def predict_with_torch(model, transform, images):
    with torch.no_grad():
        return model.eval()(torch.stack([transform(x) for x in images])).softmax(1).numpy()


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "vit_small_patch16_224.augreg_in21k_ft_in1k",
        "vit_base_patch16_224.augreg2_in21k_ft_in1k",
        "resnet18.a1_in1k",
        "resnet50.a1_in1k",
    ],
)
def test_timm_model_gives_the_same_probabilities(name, real_data_directory, tmp_path, cli):
    assert cli("convert", f"timm/{name}", "--out", tmp_path).status == 0
    paths = sorted(real_data_directory.glob("kvasir-sample/*/*.jpg"))
    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = predict_with_torch(model, transform, map(Image.open, paths))
    error = np.abs(biacnet.load(tmp_path).predict(paths).probabilities - expected).max()
    print(f"{name}: {error:.1e}")
    assert len(paths) == 8 and error < 1e-4


@pytest.mark.parametrize("name", ["vit_b_16", "resnet34", "resnet152"])
def test_torchvision_model_gives_the_same_probabilities(name, tmp_path):
    model = torchvision.models.get_model(name)
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    # As in torchvision's earliest ResNet files, there is no num_batches_tracked.
    state_dict = {
        k: torch.from_numpy(v) for k, v in seeded.make_state_dict(shapes).items() if v.ndim
    }
    model.load_state_dict(state_dict)
    torch.save(state_dict, tmp_path / "weights.pth")
    converted = biacnet.convert(tmp_path / "weights.pth", tmp_path / "model")
    assert converted.description.architecture.backbone == name.replace("b_16", "base_patch16_224")

    images = [Image.fromarray(seeded.make_image(0, 301, 457))]
    transform = torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()
    actual = biacnet.load(tmp_path / "model").predict(images).probabilities
    np.testing.assert_allclose(actual, predict_with_torch(model, transform, images), atol=1e-5)


@pytest.mark.parametrize("grid_size", [7, 24])
def test_resample_pos_embed_matches_timm(grid_size):
    pos_embed = torch.randn(1, 197, 8, generator=torch.Generator().manual_seed(0))
    expected = timm.layers.resample_abs_pos_embed(pos_embed, [grid_size, grid_size])
    np.testing.assert_allclose(
        resample_pos_embed(pos_embed.numpy(), grid_size), expected, atol=1e-4
    )

"""Comparison with the checkout of the reference implementation at $BIACNET_REFERENCE."""

import importlib
import os

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import write_model
from tests.helpers import make_model_metadata, make_random_weights
from tests.parity import seeded
from tests.parity.recorded import CASES

REFERENCE_DIRECTORY = os.environ.get("BIACNET_REFERENCE")
pytestmark = pytest.mark.skipif(not REFERENCE_DIRECTORY, reason="BIACNET_REFERENCE is not set")
BACKBONES = ["vit_b_16", "resnet101"]
IMAGES = [Image.fromarray(seeded.make_image(index, 300, 400)) for index in (11, 12)]


@pytest.fixture
def create_reference_model(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(REFERENCE_DIRECTORY)
    model_class = importlib.import_module("models.bice_net").BICENet
    return lambda name: model_class(CASES[name].num_classes, name, pretrained=False).eval()


def predict_with_reference(model):
    import torch

    transform = importlib.import_module("data.transforms").build_transforms(224, train=False)
    with torch.no_grad():
        return model(torch.stack([transform(x) for x in IMAGES])).softmax(1).numpy()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_reference_checkpoint_predicts_equally_and_round_trips(
    create_reference_model, backbone, tmp_path
):
    import torch

    model = create_reference_model(backbone)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    state_dict = {
        name: torch.from_numpy(x) for name, x in seeded.make_state_dict(shapes, seed=41).items()
    }
    model.load_state_dict(state_dict)
    torch.save({"model_state": model.state_dict()}, tmp_path / "reference.pth")

    biacnet.convert(tmp_path / "reference.pth", tmp_path / "model")
    actual = biacnet.load(tmp_path / "model").predict(IMAGES).probabilities
    np.testing.assert_allclose(actual, predict_with_reference(model), atol=1e-5, rtol=0)

    biacnet.export(tmp_path / "model", tmp_path / "exported.pth")
    exported = torch.load(tmp_path / "exported.pth")["model_state"]
    for name in (
        name for name in state_dict if not name.startswith(("backbone.heads", "backbone.fc"))
    ):
        assert exported[name].dtype == state_dict[name].dtype
        assert exported[name].numpy().tobytes() == state_dict[name].numpy().tobytes(), name


@pytest.mark.parametrize("backbone", BACKBONES)
def test_export_predicts_equally_in_reference_implementation(
    create_reference_model, backbone, tmp_path
):
    import torch

    config = CASES[backbone].resolve_defaults()
    weights = make_random_weights(config)
    # Keeps the activations of 33 residual blocks in range.
    weights |= {name: x / 5 for name, x in weights.items() if name.endswith("layers.2.norm.scale")}
    write_model(tmp_path / "model", make_model_metadata(config), weights)
    biacnet.export(tmp_path / "model", tmp_path / "exported.pth")
    model = create_reference_model(backbone)
    model.load_state_dict(torch.load(tmp_path / "exported.pth")["model_state"], strict=True)
    actual = biacnet.load(tmp_path / "model").predict(IMAGES).probabilities
    np.testing.assert_allclose(actual, predict_with_reference(model), atol=1e-5, rtol=0)


def test_reference_loader_rejects_paper_variant(create_reference_model, tmp_path):
    import torch

    config = CASES["vit_b_16.paper"].resolve_defaults()
    write_model(tmp_path / "model", make_model_metadata(config), make_random_weights(config))
    biacnet.export(tmp_path / "model", tmp_path / "paper.pth")
    with pytest.raises(RuntimeError, match="paper_variant_steps"):
        create_reference_model("vit_b_16").load_state_dict(
            torch.load(tmp_path / "paper.pth")["model_state"]
        )

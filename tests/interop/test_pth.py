import os
from dataclasses import replace

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import (
    assert_user_error,
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
)

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
torch_twin = pytest.importorskip("weights_conversion.torch_twin")

SETTINGS = [
    {},
    {"variant": "released"},
    {"variant": "released", "steps": 3, "image_size": 112, "alpha": 0.3},
    {"variant": "released", "backbone": "resnet18", "image_size": 100},
    {"global_stream": False, "gate": False},
    {"local_stream": False, "communication": False},
]


@pytest.fixture
def state_dict(tmp_path):
    config = make_model_config(variant="released")
    write_model(tmp_path / "model", make_model_metadata(config), make_random_weights(config))
    biacnet.export(tmp_path / "model", tmp_path / "exported.pth")
    return torch.load(tmp_path / "exported.pth")["model_state"]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_export_preserves_logits_in_pytorch_and_after_conversion(settings, tmp_path):
    config = make_model_config(**settings)
    write_model(tmp_path / "model", make_model_metadata(config), make_random_weights(config))
    pixels = np.stack(
        [make_noise_image(seed, config.image_size, config.image_size) for seed in range(2)]
    )
    expected = biacnet.load(tmp_path / "model").predict(pixels).logits

    biacnet.export(tmp_path / "model", tmp_path / "model.pth")
    normalize = make_model_metadata(config).preprocessing.normalise
    images = np.array(normalize(pixels)).transpose(0, 3, 1, 2)
    with torch.no_grad():
        torch_logits = torch_twin.load(tmp_path / "model.pth")(torch.from_numpy(images))
    np.testing.assert_allclose(torch_logits, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)

    biacnet.convert(tmp_path / "model.pth", tmp_path / "restored")
    restored = biacnet.load(tmp_path / "restored")
    assert restored.classes == make_model_metadata(config).classes
    np.testing.assert_allclose(restored.predict(pixels).logits, expected, atol=1e-6)


def test_export_preserves_calibration_and_decision_rule(finished_run, tmp_path):
    lines = biacnet.export(finished_run, tmp_path / "model.pth")
    biacnet.convert(tmp_path / "model.pth", tmp_path / "restored")
    expected, actual = read_model(finished_run)[0], read_model(tmp_path / "restored")[0]
    assert any(expected.calibration.offsets) and actual.calibration == expected.calibration
    assert all(f"{offset:.6f}" in "".join(lines) for offset in expected.calibration.offsets)
    assert "Predicted class: argmax(logits)" in lines

    checkpoint = torch.load(tmp_path / "model.pth")
    metadata = checkpoint["biacnet_jax"]
    assert metadata.pop("decision_rule") == {"type": "argmax_logits"}
    del metadata["calibration"], metadata["format_version"]
    metadata["temperature"] = 2.5
    torch.save(checkpoint, tmp_path / "format_2.pth")
    imported = biacnet.convert(tmp_path / "format_2.pth", tmp_path / "format_2")
    assert imported.description.calibration == Calibration(2.5)


def test_export_preserves_intensity_ranges(finished_run, tmp_path):
    stored, weights = read_model(finished_run)
    expected = replace(stored.preprocessing, intensity_ranges=[("16-bit", 256.0, 2944.0)])
    write_model(tmp_path / "model", replace(stored, preprocessing=expected), weights)
    biacnet.export(tmp_path / "model", tmp_path / "model.pth")
    imported = biacnet.convert(tmp_path / "model.pth", tmp_path / "restored")
    assert imported.description.preprocessing == expected


@pytest.mark.parametrize("key", [None, "model_state", "state_dict", "model"])
def test_convert_and_export_round_trip_is_bit_exact(key, state_dict, tmp_path):
    torch.save({key: state_dict, "epoch": 3} if key else state_dict, tmp_path / "reference.pt")
    biacnet.convert(tmp_path / "reference.pt", tmp_path / "converted")
    biacnet.export(tmp_path / "converted", tmp_path / "restored.pth")
    restored = torch.load(tmp_path / "restored.pth")["model_state"]
    assert restored.keys() == state_dict.keys()
    assert all(
        restored[name].numpy().tobytes() == state_dict[name].numpy().tobytes()
        for name in state_dict
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_convert_reads_bfloat16_saved_on_a_gpu(state_dict, tmp_path, monkeypatch, is_zip):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        bfloat16_state = {name: tensor.bfloat16() for name, tensor in state_dict.items()}
        torch.save(bfloat16_state, tmp_path / "gpu.pth", _use_new_zipfile_serialization=is_zip)
    assert b"cuda:1" in (tmp_path / "gpu.pth").read_bytes()
    weights = biacnet.convert(tmp_path / "gpu.pth", tmp_path / "out").weights
    np.testing.assert_array_equal(
        weights["classifier.bias"], bfloat16_state["classifier.bias"].float()
    )


def test_convert_never_runs_pickled_code(state_dict, tmp_path, cli):
    class DirectoryCreator:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "created"),)

    torch.save({"model_state": state_dict, "extra": DirectoryCreator()}, tmp_path / "code.pth")
    result = cli("convert", tmp_path / "code.pth", "--out", tmp_path / "out")
    assert_user_error(result, "code.pth", "would run code")
    assert not (tmp_path / "created").exists()


def test_truncated_file_raises_user_error(state_dict, tmp_path, cli):
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "exported.pth").read_bytes()[:9000])
    result = cli("convert", tmp_path / "truncated.pth", "--out", tmp_path / "out")
    assert_user_error(result, "truncated.pth", "corrupt, truncated")


def test_paper_variant_is_exported_with_warning_and_marker(finished_run, state_dict, tmp_path, cli):
    result = cli("export", finished_run, "--format", "pth", "--out", tmp_path / "paper.pth")
    assert "paper variant" in result.out and "torch_twin" in result.out
    checkpoint = torch.load(tmp_path / "paper.pth")
    best_epoch = find_best_epoch(RunDirectory(finished_run).read_history(), "macro_f1")
    assert checkpoint["epoch"] == int(best_epoch["epoch"])
    assert set(checkpoint["model_state"]) - set(state_dict) == {"bice.paper_variant_steps"}

    torch.save(checkpoint["model_state"], tmp_path / "bare.pth")
    biacnet.convert(tmp_path / "bare.pth", tmp_path / "restored")
    assert read_model(tmp_path / "restored")[0].architecture.variant == "paper"
    assert_user_error(cli("export", finished_run, "--out", tmp_path / "paper.pth"), "exists")

import json
from dataclasses import fields

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.artifacts.weight_keys import to_stored_keys
from biacnet_jax.interop.pretrained import load_pretrained_weights
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import (
    make_model_config,
    make_model_metadata,
    make_random_weights,
    make_test_config,
)


@pytest.fixture
def model_directory(tmp_path):
    config = make_model_config()
    write_model(tmp_path, make_model_metadata(config), make_random_weights(config))
    return tmp_path


def update_metadata(directory, changes, removed=()):
    content = json.loads((directory / "model.json").read_text()) | changes
    remaining = {key: value for key, value in content.items() if key not in removed}
    (directory / "model.json").write_text(json.dumps(remaining))


def save_without_checksum(directory, changes):
    """Rewrites the weights as formats 1 and 2 did, with the tensors in `changes` filled."""
    weights = read_model(directory)[1]
    weights |= {name: np.full_like(weights[name], value) for name, value in changes.items()}
    safetensors.numpy.save_file(to_stored_keys(weights), directory / "weights.safetensors")


@pytest.mark.parametrize(
    "stored", [{"format_version": 1}, {"format_version": 2, "temperature": 1.7}]
)
def test_earlier_formats_keep_outputs(finished_run, image_directory, tmp_path, stored):
    biacnet.load(finished_run).save(old := tmp_path / "old")
    save_without_checksum(old, {})
    update_metadata(old, stored, removed=("calibration", "decision_rule"))
    classifier = biacnet.load(old)
    predictions = classifier.predict(image_directory)
    expected = softmax(predictions.logits.astype(float) / stored.get("temperature", 1), 1)
    np.testing.assert_allclose(predictions.probabilities, expected, rtol=1e-12)
    assert predictions.labels == [classifier.classes[x] for x in expected.argmax(1)]
    classifier.save(tmp_path / "new")
    assert biacnet.load(tmp_path / "new").description == classifier.description


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 0},
        {"temperature": float("nan")},
        {"offsets": [0.5]},
        {"offsets": [0, 0, float("inf")]},
        {"prevalence": [1]},
    ],
    ids=str,
)
def test_invalid_calibration_raises(model_directory, changes):
    calibration = {"temperature": 1, "offsets": [0, 0, 0], "prevalence": None} | changes
    update_metadata(model_directory, {"calibration": calibration})
    [key] = changes
    with pytest.raises(biacnet.UserError, match=rf"model\.json .*calibration\.{key}"):
        read_model(model_directory)


def test_unknown_decision_rule_raises(model_directory):
    update_metadata(model_directory, {"decision_rule": {"type": "threshold"}})
    with pytest.raises(biacnet.UserError, match=r"decision_rule\.type"):
        read_model(model_directory)


def test_unknown_preprocessing_key_raises(model_directory):
    update_metadata(model_directory, {"preprocessing": {"image_size": 64, "sharpen": True}})
    with pytest.raises(biacnet.UserError, match=r"model\.json is corrupt .*sharpen"):
        read_model(model_directory)


def test_every_preprocessing_field_is_stored():
    metadata = make_model_metadata(make_model_config())
    assert len(metadata.to_dict()["preprocessing"]) == len(fields(metadata.preprocessing))


def test_format_3_without_calibration_raises(model_directory):
    update_metadata(model_directory, {}, removed=["calibration"])
    with pytest.raises(biacnet.UserError, match="calibration"):
        read_model(model_directory)


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize(("start", "stop"), [(0, 0.5), (0.25, 0.75), (0.5, 1)])
def test_half_zeroed_weights_raise(model_directory, has_checksum, start, stop):
    if not has_checksum:
        save_without_checksum(model_directory, {})
    content = np.fromfile(path := model_directory / "weights.safetensors", np.uint8)
    content[int(start * len(content)) : int(stop * len(content))] = 0
    content.tofile(path)
    with pytest.raises(biacnet.UserError, match=r"weights\.safetensors is missing or corrupt"):
        read_model(model_directory)


def test_checksum_detects_one_flipped_bit(model_directory):
    content = np.fromfile(path := model_directory / "weights.safetensors", np.uint8)
    content[-1000] ^= 1
    content.tofile(path)
    with pytest.raises(biacnet.UserError, match="CRC-32"):
        read_model(model_directory)


def test_weights_without_checksum_may_be_zero_only_if_zero_initialized(model_directory):
    names = ("classifier.kernel", "classifier.bias", "communication.alpha")
    save_without_checksum(model_directory, dict.fromkeys(names, 0))
    assert not read_model(model_directory)[1]["classifier.kernel"].any()
    save_without_checksum(model_directory, {"classifier.bias": np.nan})
    with pytest.raises(biacnet.UserError, match=r"classifier\.bias is not finite"):
        read_model(model_directory)


def test_fine_tuning_resets_calibration(finished_run, image_directory):
    source = read_model(finished_run)[0]
    config = make_test_config(
        image_directory, {"model.backbone": finished_run, "model.pretrained": True}
    )
    assert load_pretrained_weights(config, source.classes)[0].calibration == Calibration()
    assert source.calibration != Calibration()

import pytest
import safetensors.numpy

from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.artifacts.weight_keys import STORED_SEGMENTS, from_stored_keys, to_stored_keys
from tests.helpers import make_model_config, make_model_metadata, make_random_weights


@pytest.fixture(autouse=True)
def renamed_attribute(monkeypatch):
    monkeypatch.setitem(STORED_SEGMENTS, "classifier", "old_name")


def test_to_stored_keys_renames_whole_segments_only():
    weights = {"classifier.kernel": 1, "backbone.classifier_norm.scale": 2}
    assert to_stored_keys(weights) == {"old_name.kernel": 1, "backbone.classifier_norm.scale": 2}


def test_attribute_named_like_a_stored_segment_round_trips():
    weights = {"classifier.kernel": 1, "backbone.old_name.kernel": 2}
    assert from_stored_keys(to_stored_keys(weights), weights) == weights


def test_to_stored_keys_rejects_a_collision():
    with pytest.raises(ValueError, match="same stored key"):
        to_stored_keys({"classifier.kernel": 1, "old_name.kernel": 2})


def test_model_directory_stores_segments_and_returns_attribute_names(tmp_path):
    config = make_model_config()
    weights = make_random_weights(config)
    write_model(tmp_path, make_model_metadata(config), weights)
    assert "old_name.kernel" in safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert read_model(tmp_path)[1].keys() == weights.keys()

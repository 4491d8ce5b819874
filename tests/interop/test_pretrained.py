import os
import subprocess

import numpy as np

from biacnet_jax.artifacts.model_directory import write_model
from tests.helpers import (
    BIACNET,
    assert_user_error,
    make_model_config,
    make_model_metadata,
    make_random_weights,
)
from tests.interop.checkpoint_helpers import IMAGENET_VIT, load_as_backbone, write_safetensors


def test_backbone_without_classifier_loads_at_another_size_but_does_not_convert(tmp_path, cli):
    path = write_safetensors(
        tmp_path, IMAGENET_VIT, "timm", lambda x: {key: x[key] for key in x if "head" not in key}
    )
    metadata, weights = load_as_backbone(path, image_size=32)
    assert metadata.architecture == make_model_config(image_size=32, num_classes=2)
    assert all(name.startswith("backbone.") for name in weights)
    assert weights["backbone.pos_embed"].shape == (1, 5, 32)
    assert_user_error(cli("convert", path, "--out", tmp_path / "out"), "model.backbone=")


def test_fine_tuning_keeps_variant_and_streams_and_matches_classes_by_name(tmp_path):
    config = make_model_config(variant="released")
    stored = make_random_weights(config)
    write_model(tmp_path, make_model_metadata(config, ("c", "a", "b")), stored)
    metadata, weights = load_as_backbone(tmp_path, ("a", "b", "c"), image_size=64)
    assert metadata.architecture == config
    np.testing.assert_array_equal(weights["classifier.bias"], stored["classifier.bias"][[1, 2, 0]])

    metadata, weights = load_as_backbone(tmp_path, ("a", "b", "x"), variant="paper")
    assert metadata.architecture.steps == 4
    assert set(stored) - set(weights) == {"classifier.kernel", "classifier.bias"}


def test_training_fails_if_pretrained_weights_are_unavailable(server, image_directory, tmp_path):
    hub = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [*BIACNET, "train", "--data", image_directory, "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 1 and "Could not fetch timm/vit_base" in result.stderr
    assert "Traceback" not in result.stderr and not (tmp_path / "run/model").exists()

"""A whole run of a tiny ViT with optional layers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import biacnet_jax as biacnet
from tests.helpers import NO_STREAMS, make_test_config
from tests.models.vit_helpers import MANY_OPTIONS

pytestmark = pytest.mark.slow


def test_run_with_drop_path_and_resizing_trains_layer_scale(image_directory, tmp_path):
    settings = {f"model.{name}": value for name, value in NO_STREAMS.items()} | {
        "model.backbone_args": MANY_OPTIONS | {"pos_embed_resampling": "transformers"},
        "model.class_token": True,
        "model.image_size": 112,
        "train.precision": "bfloat16",
        "train.rematerialise": True,
        "train.stochastic_depth": 0.2,
        "train.small_steps": 0.5,
    }
    biacnet.train(make_test_config(image_directory, settings), tmp_path / "run")

    weights = load_file(tmp_path / "run/model/weights.safetensors")
    assert weights["backbone.positions"].shape == (1, (112 // 14) ** 2, 32)
    layer_scales = np.array([x for name, x in weights.items() if name.endswith("layer_scale")])
    changes = np.abs(layer_scales - MANY_OPTIONS["init_values"]).max(1)
    assert len(changes) == 4 and np.all(changes > 1e-4), changes
    assert (tmp_path / "run/gradcam.png").is_file()

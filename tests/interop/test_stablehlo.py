import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from biacnet_jax import Classifier
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import (
    assert_user_error,
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
)

STANDALONE_SCRIPT = """
import sys
sys.modules["biacnet_jax"] = sys.modules["flax"] = None
import jax.export, numpy as np
model, pixels = jax.export.deserialize(open("model.stablehlo", "rb").read()), np.load("pixels.npy")
np.save("probabilities.npy", np.concatenate([model.call(pixels[:1]), model.call(pixels[1:])]))
"""


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"backbone": "resnet18", "variant": "released"}, marks=pytest.mark.slow)],
)
def test_export_runs_without_the_package_at_any_batch_size(cli, tmp_path, settings):
    config = make_model_config(**settings)
    metadata = replace(make_model_metadata(config), calibration=Calibration(4.0, (2.5, 0.5, -3.0)))
    classifier = Classifier(metadata, make_random_weights(config))
    classifier.save(tmp_path / "model")
    command = ["export", tmp_path / "model", "--format", "stablehlo", "--out"]
    assert "class 0, class 1, class 2" in cli(*command, tmp_path / "model.stablehlo").out
    pixels = np.stack([make_noise_image(x, 64, 64) for x in range(4)])
    np.save(tmp_path / "pixels.npy", pixels)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    expected, probabilities = classifier.predict(pixels), np.load(tmp_path / "probabilities.npy")
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-5)
    sidecar = json.loads((tmp_path / "model.stablehlo.json").read_text())
    assert sidecar["decision_rule"] == {"type": "argmax_logits"}
    indices = (np.log(probabilities) - sidecar["calibration"]["offsets"]).argmax(1)
    assert [sidecar["classes"][x] for x in indices] == expected.labels
    assert (indices != probabilities.argmax(1)).any()
    assert_user_error(cli(*command, tmp_path / "model.stablehlo"), "exists")
    assert_user_error(cli(*command, tmp_path / "model.pth"), ".stablehlo")

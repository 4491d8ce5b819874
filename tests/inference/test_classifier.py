import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.inference.programs import compute_batch_logits
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import BIACNET


@pytest.fixture(scope="module")
def classifier(finished_run):
    return biacnet.load(finished_run)


def test_predict_gives_equal_logits_for_paths_images_and_arrays(classifier, image_directory):
    paths = sorted(image_directory.glob("r*/*.png"))[:11]
    images = [Image.open(path) for path in paths]
    expected = classifier.predict(paths).logits
    assert expected.shape == (11, 4) and np.ptp(expected, axis=0).min() > 1e-3
    for inputs in (images, np.array(images), iter(paths)):
        np.testing.assert_array_equal(classifier.predict(inputs).logits, expected)
    for image in (paths[10], str(paths[10]), images[10], np.asarray(images[10])):
        np.testing.assert_allclose(classifier.predict(image).logits, expected[10:], atol=1e-5)
    assert classifier.predict([]).probabilities.shape == (0, 4)


def test_predict_returns_the_path_of_each_row(classifier, image_directory):
    path = image_directory / "round/synthetic_004.png"
    predictions = classifier.predict([path, Image.open(path), image_directory / "round"])
    assert predictions.paths[:2] == [str(path), None] and predictions.paths[6] == str(path)
    np.testing.assert_allclose(predictions.logits[[1, 6]], predictions.logits[[0, 0]], atol=1e-6)


def test_explain_returns_the_logits_of_predict(classifier, image_directory):
    paths = sorted(image_directory.glob("round/*.png"))[:2]
    explanations = classifier.explain(paths)
    np.testing.assert_allclose(explanations.logits, classifier.predict(paths).logits, atol=1e-5)
    assert explanations.heat_maps.shape == explanations.regions.shape == (2, 32, 32)


def test_calibration_changes_no_label_and_causes_no_recompilation(classifier, image_directory):
    paths = sorted(image_directory.glob("r*/*.png"))[:11]
    expected = classifier.predict(paths)
    program_count = compute_batch_logits._cache_size()
    metadata = replace(classifier.description, calibration=Calibration(2.0, (0, 0, 0, 30)))
    recalibrated = biacnet.Classifier(metadata, classifier.weights)
    for predictions in (recalibrated.predict(paths), recalibrated.explain(paths)):
        assert predictions.labels == expected.labels != [classifier.classes[3]] * 11
        assert predictions.probabilities[:, 3].min() > 0.99
    assert predictions.targets == expected.labels
    assert compute_batch_logits._cache_size() == program_count


def test_saved_model_loads_from_another_path(classifier, image_directory, tmp_path):
    classifier.save(tmp_path / "saved")
    moved = biacnet.load((tmp_path / "saved").rename(tmp_path / "moved"))
    assert len({path.stat().st_mode for path in (tmp_path / "moved").iterdir()}) == 1
    assert moved.description == classifier.description
    np.testing.assert_array_equal(
        moved.predict(image_directory).logits, classifier.predict(image_directory).logits
    )
    with pytest.raises(biacnet.UserError, match="not empty"):
        classifier.save(tmp_path / "moved")


def test_load_rejects_a_corrupt_or_newer_model(finished_run, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    weights = model / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(biacnet.UserError, match=r"weights\.safetensors is missing or corrupt"):
        biacnet.load(model)
    content = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(content | {"format_version": 99}))
    with pytest.raises(biacnet.UserError, match="Upgrade"):
        biacnet.load(model)


def test_network_compiles_once_and_is_cached_on_disk(finished_run, image_directory, tmp_path):
    """The 40 images make a full batch and a padded one."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    environment |= {"BIACNET_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [*BIACNET, "predict", finished_run, image_directory]
    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert first.stderr.count("Compiling jit(compute_batch_logits)") == 1
    assert first.stdout == second.stdout
    cache_hit = "cache hit for 'jit_compute_batch_logits'"
    assert cache_hit not in first.stderr and cache_hit in second.stderr

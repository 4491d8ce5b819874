"""End-to-end runs from timm's pretrained weights."""

import json
import subprocess
import sys

import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.data.sources.synthetic import prepare_synthetic_dataset
from tests.helpers import BIACNET, ROOT, read_probabilities, zip_directory

pytestmark = pytest.mark.slow


def test_demo_learns_and_heatmaps_localize_lesions(tmp_path):
    run = biacnet.train("demo", tmp_path / "run")
    assert run.metrics["test"]["accuracy"] >= 0.9
    masks = prepare_synthetic_dataset() / "masks"
    summary = biacnet.explain(run.folder, None, tmp_path / "maps", masks, deletion=16)
    assert summary["localisation"]["heat_map"]["pointing"] >= 0.9
    assert summary["localisation"]["centre"]["pointing"] < 0.3
    assert summary["deletion"]["heat_map"]["area"] < summary["deletion"]["random"]["area"] - 0.1


def test_kvasir_run_downloads_trains_and_predicts(real_data_directory, server, tmp_path):
    originals = tmp_path / "originals"
    for sample in real_data_directory.glob("kvasir-sample/*/*.jpg"):
        (originals / sample.parent.name).mkdir(parents=True)
        for angle in (0, 20, 40, 60):  # Multiples of 90° would be duplicates.
            rotated = Image.open(sample).rotate(angle)
            rotated.save(originals / sample.parent.name / f"{angle}.jpg")
    zip_directory(originals, server.directory / "kvasir-dataset.zip", "kvasir-dataset/")

    command = [sys.executable, ROOT / "scripts/train.py", "--config", ROOT / "configs/kvasir.py"]
    command += ["--set", f"data.url={server.url}/kvasir-dataset.zip", "--set", "train.epochs=1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    run = tmp_path / "runs/kvasir"
    assert "vit_base_patch16_224" in json.loads((run / "model/model.json").read_text())["origin"]

    expected = read_probabilities(run / "predictions.csv")
    command = [*BIACNET, "predict", run, *expected, "--out", tmp_path / "predicted.csv"]
    subprocess.run(command, cwd=originals, check=True)
    assert len(expected) == 8
    for path, probabilities in read_probabilities(tmp_path / "predicted.csv").items():
        assert probabilities == pytest.approx(expected[path], abs=1e-5)

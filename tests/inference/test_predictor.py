import shutil
from dataclasses import replace
from itertools import tee

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.data.input_images import find_input_images
from biacnet_jax.inference.evaluate import evaluate_predictor
from biacnet_jax.inference.predict import predict_files
from biacnet_jax.inference.predictor import Predictor
from biacnet_jax.tasks.predictions import Calibration
from biacnet_jax.utils.csv_files import SPLITS_HEADER, read_csv, write_csv


class ConstantPredictor(Predictor):
    """Predicts `round`, the third class, for every image."""

    def compute_logits(self, pixels, image_count=None):
        return (np.array([[0, 0, 1, 0]], np.float32) for _ in pixels)


class MeanPredictor(Predictor):
    """Averages the logits of models that have the same classes and preprocessing."""

    def __init__(self, model_paths):
        self.members = [biacnet.load(path) for path in model_paths]
        uncalibrated = replace(self.members[0].description, calibration=Calibration())
        super().__init__(uncalibrated, model_paths=model_paths)

    def compute_logits(self, pixels, image_count=None):
        streams = zip(self.members, tee(pixels, len(self.members)), strict=True)
        batches = (member.compute_logits(stream, image_count) for member, stream in streams)
        return (np.mean(logits, 0) for logits in zip(*batches, strict=True))


@pytest.fixture(scope="module")
def metadata(finished_run):
    return biacnet.load(finished_run).description


def test_predict_accepts_any_predictor(metadata, image_directory, tmp_path):
    predictor, table = ConstantPredictor(metadata), tmp_path / "predictions.csv"
    files = find_input_images(image_directory / "ringed")
    predict_files(predictor, files, table)
    expected = [(file.path, "round") for file in files]
    assert [(row["path"], row["prediction"]) for row in read_csv(table)] == expected
    predictions = predictor.predict(image_directory / "ringed")
    assert list(zip(predictions.paths, predictions.labels, strict=True)) == expected


def test_ensemble_predicts_the_mean_of_its_members(finished_run, image_directory, tmp_path):
    first = biacnet.load(finished_run)
    weights = first.weights | {"classifier.bias": first.weights["classifier.bias"] + np.arange(4)}
    biacnet.Classifier(first.description, weights).save(tmp_path / "second")
    actual = MeanPredictor([finished_run, tmp_path / "second"]).predict(image_directory).logits
    expected = first.predict(image_directory).logits + np.arange(4) / 2
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_evaluate_reports_a_predictor_without_heatmaps(metadata, finished_run, tmp_path):
    predictor = ConstantPredictor(metadata, model_paths=[finished_run])
    metrics = evaluate_predictor(predictor, out=tmp_path)
    assert (metrics["test"]["n"], metrics["test"]["accuracy"]) == (8, 0.25)
    assert (tmp_path / "report.html").exists() and not (tmp_path / "gradcam.png").exists()


def test_evaluate_warns_if_a_model_has_no_run(
    metadata, finished_run, image_directory, tmp_path, caplog
):
    model_directory = shutil.copytree(finished_run / "model", tmp_path / "model")
    for paths in ([], [model_directory], [finished_run, model_directory]):
        predictor = ConstantPredictor(metadata, model_paths=paths)
        caplog.clear()
        metrics = evaluate_predictor(predictor, image_directory)
        assert ("test_unseen" in metrics) == (finished_run in paths)
        assert "cannot be checked" in caplog.text
        with pytest.raises(biacnet.UserError, match="has no test split"):
            evaluate_predictor(predictor)


def test_leakage_check_covers_every_run(metadata, finished_run, image_directory, tmp_path):
    first, second = finished_run, shutil.copytree(finished_run, tmp_path / "run")
    # The second run has also trained on the first run's two `round` test images.
    rows = [
        (x.path, x.label, x.group, "train" if x.label == "round" else x.split)
        for x in RunDirectory(first).read_split_records()
    ]
    write_csv(second / "splits.csv", SPLITS_HEADER, rows)
    for paths, unseen_count in (([first], 8), ([first, second], 6), ([second, first], 6)):
        predictor = ConstantPredictor(metadata, model_paths=paths)
        metrics = evaluate_predictor(predictor, image_directory)
        assert (metrics["test"]["n"], metrics["test_unseen"]["n"]) == (40, unseen_count)

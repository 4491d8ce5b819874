import json
import shutil

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.inference.prediction_table import write_predictions
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import make_test_config, make_test_options


def test_calibration_is_fitted_on_validation_and_stored(finished_run, image_directory):
    classifier = biacnet.load(finished_run)
    rows = [x for x in read_csv(finished_run / "splits.csv") if x["split"] == "val"]
    predictions = classifier.predict([image_directory / row["path"] for row in rows])
    labeled = LabeledPredictions(
        predictions, [x["label"] for x in rows], [x["group"] for x in rows]
    )
    config = resolve_config(make_test_config(image_directory))
    expected = labeled.task.fit_calibration(labeled, np.repeat(range(4), 7), config)
    assert predictions.calibration.temperature == pytest.approx(expected.temperature, rel=1e-3)
    assert predictions.calibration.offsets == pytest.approx(expected.offsets, abs=1e-3)
    assert np.ptp(expected.offsets) > 0.005


def test_compare_uses_decision_rule(finished_run, image_directory, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "run/model")
    content = json.loads((model / "model.json").read_text())
    content["calibration"]["offsets"] = [0, 0, 0, 12]
    (model / "model.json").write_text(json.dumps(content))
    records = [x for x in RunDirectory(finished_run).read_split_records() if x.split == "test"]
    predictions = biacnet.load(model).predict([image_directory / x.path for x in records])
    assert set(predictions.probabilities.argmax(1)) == {3} != set(predictions.class_indices)
    write_predictions(tmp_path / "shifted.csv", records, predictions)
    result = biacnet.compare([finished_run, tmp_path / "shifted.csv"])
    assert result["models"][0]["macro_f1"] == result["models"][1]["macro_f1"]
    assert result["pairs"][0]["p"] == 1


def test_report_describes_calibration(finished_run):
    report = (finished_run / "report.html").read_text("utf-8")
    assert "one offset per class" in report and "largest logit, before calibration" in report
    assert "had no image of" not in report


@pytest.mark.slow
@pytest.mark.parametrize("present_count", [1, 2])
def test_run_reports_missing_validation_classes(image_directory, cli, tmp_path, present_count):
    classes = sorted(x.name for x in image_directory.iterdir())
    for class_index, name in enumerate(classes):
        for index, path in enumerate(sorted((image_directory / name).iterdir())):
            split = "val" if index < 3 and class_index < present_count else "train"
            (directory := tmp_path / "data" / split / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory)
    result = cli(
        "train", "--data", tmp_path / "data", "--out", tmp_path / "run", *make_test_options()
    )
    assert result.status == 0, result.err
    assert f"has no image of {', '.join(classes[present_count:])}." in result.err
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert f"had no image of {classes[present_count]}" in report
    assert ("the last epoch was used" in report) == (present_count == 1)
    history = read_csv(tmp_path / "run/history.csv")
    assert all(bool(row["val_macro_f1"]) == (present_count > 1) for row in history)
    assert np.ptp(biacnet.load(tmp_path / "run").description.calibration.offsets) < 1

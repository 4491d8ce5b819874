import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.experiments.table import ResultTable
from biacnet_jax.models.flops import count_parameters
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import (
    BIACNET,
    assert_same_result,
    assert_user_error,
    make_model_config,
    make_test_config,
    make_test_options,
)

MARKUP_NAME = "=100% <b>_{slow}|"


def read_accuracy(run_path, split="test"):
    return json.loads((run_path / "metrics.json").read_text())[split]["accuracy"]


@pytest.mark.slow
def test_killed_ablation_resumes_without_repeating_finished_runs(image_directory, cli, tmp_path):
    rows_path, study = tmp_path / "rows.yaml", tmp_path / "study"
    rows_path.write_text(
        f"Default:\n'{MARKUP_NAME}': {{train.class_weight_power: 1, data.split_seed: 0}}"
    )
    command = ["study", "ablation", "--data", image_directory, "--out", study, "--rows", rows_path]
    command += ["--seeds", "2", *make_test_options({"explain.images": 0})]
    first_metrics_path = study / "default/seed-0/metrics.json"
    with subprocess.Popen([*BIACNET, *map(str, command)]) as process:
        while not first_metrics_path.exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    modification_time = first_metrics_path.stat().st_mtime_ns

    assert "last job" in cli(*command, "--job", "1/2").out
    assert not (study / "default/seed-1").exists()
    result = cli(*command, "--job", "2/2")
    assert first_metrics_path.stat().st_mtime_ns == modification_time
    assert result.err.count("Epoch 1/3: loss") == 1

    reference_row, other_row = rows = read_csv(study / "results-test.csv")
    means = [
        np.mean([read_accuracy(run_path) for run_path in (study / row_directory).iterdir()])
        for row_directory in ("default", "100-b-_-slow")
    ]
    assert [float(row["accuracy"]) for row in rows] == pytest.approx(means)
    assert float(other_row["accuracy_difference"]) == pytest.approx(means[1] - means[0])
    expected_parameter_count = count_parameters(make_model_config(image_size=32, num_classes=4))
    assert int(reference_row["parameters"]) == expected_parameter_count
    assert other_row["name"] == MARKUP_NAME and MARKUP_NAME in result.out
    latex = (study / "results-test.tex").read_text()
    assert r"=100\% \textless{}b\textgreater{}\_\{slow\}" in latex
    assert r"| =100% \<b\>\_{slow}\| |" in (study / "results-test.md").read_text()
    assert (study / "results-test.png").exists()

    assert "Validation metrics" in cli(*command, "--split", "val", "--seeds", "1").out
    validation_accuracy = float(read_csv(study / "results-val.csv")[0]["accuracy"])
    assert validation_accuracy == read_accuracy(study / "default/seed-0", "val")
    assert_user_error(cli(*command, "--set", "train.epochs=5"), "another config")


@pytest.mark.slow
def test_crossval_tests_each_image_once(image_directory, tmp_path):
    config = make_test_config(image_directory, {"explain.images": 0, "train.batch_size": 8})
    pooled_row = biacnet.crossval(config, tmp_path, folds=2).table.lines[0]
    rows = read_csv(tmp_path / "predictions.csv")
    assert len(rows) == len({row["path"] for row in rows}) == pooled_row.images == 40
    expected_accuracy = np.mean([row["label"] == row["prediction"] for row in rows])
    assert pooled_row.scores["accuracy"].value == pytest.approx(expected_accuracy)
    assert biacnet.compare([tmp_path, tmp_path])["n"] == 40


def test_ablation_evaluates_test_split_only_on_request(
    finished_run, image_directory, cli, tmp_path, monkeypatch
):
    # To avoid training, the study's run is a copy that resumes after its last step.
    study, rows_path = tmp_path / "study", tmp_path / "rows.yaml"
    ignore_results = shutil.ignore_patterns(
        "metrics.json", "predictions.csv", "*.html", "*.png", "figures"
    )
    run_path = shutil.copytree(finished_run, study / "default/seed-0", ignore=ignore_results)
    (study / ".biacnet-study").touch()
    rows_path.write_text("Default: {}")
    command = ["study", "ablation", "--data", image_directory, "--out", study, "--seeds", "1"]
    command += ["--rows", rows_path, *make_test_options()]
    original_predict_split, predicted_splits = SplitDataset.predict_split, []

    def record_split(self, classifier, split, *arguments):
        predicted_splits.append(split)
        return original_predict_split(self, classifier, split, *arguments)

    monkeypatch.setattr(SplitDataset, "predict_split", record_split)
    monkeypatch.setattr(ResultTable, "save", lambda *_: None)
    assert "Validation metrics" in cli(*command, "--split", "val").out
    assert predicted_splits == ["val"] and not (run_path / "predictions.csv").exists()
    assert list(json.loads((run_path / "metrics.json").read_text())) == ["val"]
    report = (run_path / "report.html").read_text("utf-8")
    assert not any(row["path"] in report for row in read_csv(finished_run / "predictions.csv"))
    assert "they were not an independent test set" in report
    options = make_test_options({"train.evaluate_test": False})
    for text in (report, cli("train", "--data", image_directory, "--out", run_path, *options).out):
        assert "has not been scored" in text and "There is no test split" not in text
    assert_user_error(cli("compare", run_path, finished_run), "has not been evaluated")
    assert_user_error(cli(*command, *options), "--split val")

    # This job has no run of its own, and must not take the validation results for final ones.
    assert "last job" in cli(*command, "--job", "1/2").out
    shutil.rmtree(run_path / "checkpoints")
    assert "Test metrics" in cli(*command).out
    assert_same_result(run_path, finished_run)
    assert RunDirectory(run_path).read_config().train.evaluate_test

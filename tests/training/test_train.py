import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.metrics.formatting import format_metrics
from biacnet_jax.runtime import memory
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import assert_user_error, make_noise_image, make_test_config, make_test_options


def test_run_writes_consistent_outputs(finished_run):
    splits = read_csv(finished_run / "splits.csv")
    assert list(splits[0]) == ["path", "label", "group", "split"]
    test_examples = [(x["path"], x["label"]) for x in splits if x["split"] == "test"]
    rows = read_csv(finished_run / "predictions.csv")
    assert [(x["path"], x["label"]) for x in rows] == test_examples

    metrics = json.loads((finished_run / "metrics.json").read_text())
    assert (metrics["val"]["n"], metrics["test"]["n"]) == (4, 8)
    assert metrics["test"]["accuracy"] == np.mean([x["label"] == x["prediction"] for x in rows])
    history = read_csv(finished_run / "history.csv")
    assert [row["epoch"] for row in history] == ["1", "2", "3"]
    assert all(float(row["alpha"]) != 0 and float(row["images_per_second"]) > 0 for row in history)
    assert metrics["val"]["calibration"]["raw"]["loss"] == pytest.approx(
        float(find_best_epoch(history, "macro_f1")["val_loss"])
    )

    config = json.loads((finished_run / "config.json").read_text())
    assert config["train"]["epochs"] == 3 and "jax" in config["versions"] and config["device"]
    assert Image.open(finished_run / "gradcam.png").width > 500


def test_format_1_run_opens(finished_run, image_directory, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    config, model = (json.loads((run / x).read_text()) for x in ("config.json", "model/model.json"))
    del config["explain"]["layer"], config["explain"]["method"]
    for key in ("format_version", "calibration", "decision_rule"):
        del model[key], config["resolved"][key]
    for key in ("stochastic_depth", "balance", "small_side", "neutral"):
        del config["resolved"][key]
    added_keys = ("stochastic_depth", "balance", "small_steps", "small_size", "new_layers")
    for key in added_keys:
        del config["train"][key]
    (run / "config.json").write_text(json.dumps(config | {"format_version": 1}))
    (run / "model/model.json").write_text(json.dumps(model | {"format_version": 1}))
    stored = biacnet.train(make_test_config(image_directory), run).metrics["test"]
    evaluated = biacnet.evaluate(run, out=tmp_path / "evaluated")
    assert evaluated["test"]["loss"] == stored["calibration"]["raw"]["loss"]
    for phrase in ("Class-balanced sampling", "classification layer was initialized to zero"):
        assert phrase in (finished_run / "report.html").read_text("utf-8")
        assert phrase not in (tmp_path / "evaluated/report.html").read_text("utf-8")


def test_fine_tuned_run_reports_leakage_from_parent(finished_run, image_directory, tmp_path):
    changes = {"model.backbone": finished_run, "model.pretrained": True, "data.split_seed": 1}
    result = biacnet.train(make_test_config(image_directory, changes), tmp_path)
    parent_paths, test_paths = (
        {row["path"] for row in read_csv(run / "predictions.csv")}
        for run in (finished_run, tmp_path)
    )
    assert result.metrics["test_unseen"]["n"] == len(parent_paths & test_paths) < len(test_paths)
    assert biacnet.evaluate(tmp_path)["test_unseen"] == result.metrics["test_unseen"]
    for text in (format_metrics(result.metrics), (tmp_path / "report.html").read_text("utf-8")):
        assert "fine-tuned from" in text and "split by patient" not in text


def test_fine_tuning_on_same_split_reports_no_leakage(finished_run, image_directory, tmp_path):
    """A copy of the parent stands in for the trained child, and resumes after its last step."""
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    run.metrics_path.unlink()
    changes = {"model.backbone": str(finished_run), "model.pretrained": True, "explain.images": 0}
    run.update_settings(changes)
    metrics = biacnet.train(make_test_config(image_directory, changes), run.path).metrics
    assert run.find_parent_run().path == finished_run.resolve()
    assert list(metrics) == ["val", "test"] and "split by" not in format_metrics(metrics)


def test_out_of_memory_error_names_settings(image_directory, cli, tmp_path, monkeypatch):
    command = ["train", "--data", image_directory, "--out", tmp_path / "run", *make_test_options()]
    monkeypatch.setattr(memory, "_get_memory_limit", lambda: 10**5)
    assert_user_error(
        cli(*command), "Out of memory", "train.micro_batch_size", "train.rematerialise"
    )
    monkeypatch.setattr(
        TrainStepBuilder, "bind_constants", lambda *_: jnp.zeros(2**50).block_until_ready()
    )
    assert_user_error(cli(*command), "Out of memory", "train.micro_batch_size")
    resnet_options = ["--set", "model.backbone=resnet18", "--set", "train.micro_batch_size=2"]
    assert_user_error(cli(*command, *resnet_options), "BatchNorm")


def test_resnet_rejects_stochastic_depth(image_directory, cli, tmp_path):
    options = make_test_options({"model.backbone": "resnet18", "train.stochastic_depth": 0.1})
    assert_user_error(
        cli("train", "--data", image_directory, "--out", tmp_path, *options),
        "resnet18 does not support train.stochastic_depth",
    )


def test_training_learns_separable_classes(tmp_path):
    for index, label in enumerate(["red", "green", "blue", "=1+1, <b>é病$"]):
        (tmp_path / "data" / label).mkdir(parents=True)
        tint = 127 * (np.arange(3) == index).astype(np.uint8)
        for image_index in range(10):
            pixels = make_noise_image(10 * index + image_index) // 2 + tint
            Image.fromarray(pixels).save(tmp_path / "data" / label / f"{image_index}.png")
    config = make_test_config(tmp_path / "data", {"train.epochs": 8, "train.precision": "bfloat16"})
    result = biacnet.train(config, tmp_path / "run")
    assert result.metrics["test"]["accuracy"] == 1
    assert biacnet.load(result.folder).classes[0] == "=1+1, <b>é病$"
    assert ",=1+1" not in (result.folder / "predictions.csv").read_text().replace('"', "")


def test_finished_run_is_not_modified(finished_run, image_directory, cli):
    modification_time = (finished_run / "metrics.json").stat().st_mtime_ns
    result = cli("train", "--data", image_directory, "--out", finished_run, *make_test_options())
    assert result.status == 0 and result.err.startswith("Device: ") and "finished" in result.err
    assert "macro_f1" in result.out
    assert (finished_run / "metrics.json").stat().st_mtime_ns == modification_time


def test_resuming_with_other_config_lists_differences(finished_run, image_directory, cli):
    options = make_test_options({"train.seed": 5, "model.gate": False})
    result = cli("train", "--data", image_directory, "--out", finished_run, *options)
    assert_user_error(result, "train.seed was 0, and is now 5", "model.gate")


def test_resuming_with_changed_image_raises_user_error(
    finished_run, image_directory, cli, tmp_path
):
    data = shutil.copytree(image_directory, tmp_path / "data")
    Image.fromarray(make_noise_image(0)).save(data / "round/synthetic_003.png")
    result = cli("train", "--data", data, "--out", finished_run, *make_test_options())
    assert_user_error(result, "round/synthetic_003.png has changed")


def test_locked_run_directory_raises_user_error(image_directory, cli, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(make_test_config(image_directory)):
        result = cli("train", "--data", image_directory, "--out", tmp_path, *make_test_options())
    assert_user_error(result, "Another run")


def test_directory_with_other_files_is_not_modified(image_directory, cli, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert_user_error(cli("train", "--data", image_directory, "--out", tmp_path), "not a run")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    assert_user_error(
        cli("train", "--data", image_directory, "--out", image_directory / "run"), "inside the data"
    )


def test_unreadable_files_are_listed_before_first_step(image_directory, cli, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    (data / "round/empty.png").touch()
    (data / "ringed/text.jpg").write_text("not an image")
    result = cli("train", "--data", data, "--out", tmp_path / "run", *make_test_options())
    assert_user_error(result, "round/empty.png", "ringed/text.jpg")
    assert not (tmp_path / "run/checkpoints").exists()

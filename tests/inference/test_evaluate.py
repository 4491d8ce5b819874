import json
import shutil

import numpy as np

import biacnet_jax as biacnet
from biacnet_jax.utils.csv_files import read_csv, write_csv
from tests.helpers import assert_user_error


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_evaluate_reproduces_the_test_results_of_the_run(finished_run, cli, tmp_path):
    assert cli("evaluate", finished_run, "--out", tmp_path).status == 0
    assert read_metrics(tmp_path) == {"test": read_metrics(finished_run)["test"]}
    assert read_csv(tmp_path / "predictions.csv") == read_csv(finished_run / "predictions.csv")


def test_evaluate_matches_labels_by_name(finished_run, image_directory, cli, tmp_path):
    external, output_directory = tmp_path / "external", tmp_path / "out"
    shutil.copytree(image_directory / "speckled", external / "speckled")
    result = cli("evaluate", finished_run, "--data", external, "--out", output_directory)
    rows, metrics = read_csv(output_directory / "predictions.csv"), read_metrics(output_directory)
    assert metrics["test"]["accuracy"] == np.mean([x["prediction"] == "speckled" for x in rows])
    assert len(read_csv(output_directory / "seen.csv")) == 8
    assert metrics["test_unseen"]["n"] == 2 and "8 test images are leaked" in result.out
    assert "no random sample" in result.out

    (external / "speckled").rename(external / "Spotted")
    assert_user_error(cli("evaluate", finished_run, "--data", external), "Spotted")


def test_evaluate_rejects_a_run_directory_as_output(finished_run, cli):
    assert_user_error(cli("evaluate", finished_run, "--out", finished_run), "is a run directory")


def test_evaluate_replaces_only_its_unmodified_results(finished_run, cli, tmp_path):
    command = ("evaluate", finished_run, "--out", tmp_path)
    (tmp_path / "report.html").write_text("user content")
    assert_user_error(cli(*command), "report.html")
    (tmp_path / "report.html").rename(tmp_path / "notes.html")
    assert cli(*command).status == 0
    assert (tmp_path / "gradcam.png").exists()
    user_files = [tmp_path / x for x in ("figures/roc.ai", "figures/roc.svg", "gradcam_marked.png")]
    for path in user_files:
        path.write_text("user content")
    result = cli(*command, "--set", "explain.images=0")
    assert [path.read_text() for path in user_files] == ["user content"] * 3
    assert "roc.new.svg" in result.err and "<svg" in (tmp_path / "figures/roc.new.svg").read_text()
    assert not (tmp_path / "gradcam.png").exists() and (tmp_path / "notes.html").exists()
    assert "image/jpeg" not in (tmp_path / "report.html").read_text("utf-8")

    (tmp_path / "predictions.csv").write_text("user content")
    assert_user_error(cli(*command), "predictions.csv was modified")
    assert (tmp_path / "predictions.csv").read_text() == "user content"


def test_evaluate_computes_subgroup_metrics_by_column(finished_run, image_directory, cli, tmp_path):
    paths = sorted(str(x.relative_to(image_directory)) for x in image_directory.rglob("*.png"))
    sex = {path: ["f", "m", ""][index % 3] for index, path in enumerate(paths)}
    rows = ([path, path.split("/")[0], sex[path], 5 + index] for index, path in enumerate(paths))
    write_csv(table := tmp_path / "table.csv", ["image", "label", "Sex", "age"], rows)

    result = cli("evaluate", finished_run, "--labels", table, "--by", "sex", "--out", tmp_path)
    assert "Evaluating on the test set" in result.err and "Sex: f" in result.out
    by_sex = read_metrics(tmp_path)["test"]["by"]["Sex"]
    female = [x for x in read_csv(tmp_path / "predictions.csv") if sex[x["path"]] == "f"]
    assert by_sex["f"]["n"] == len(female) and sum(x["n"] for x in by_sex.values()) == 8
    assert by_sex["f"]["accuracy"] == np.mean([x["label"] == x["prediction"] for x in female])

    external = biacnet.DataConfig(path=image_directory, labels=table)
    by_age = biacnet.evaluate(finished_run, external, by="age")["test"]["by"]["age"]
    assert list(by_age) == ["5 to 14", "15 to 24", "25 to 34", "35 to 44"]
    assert_user_error(cli("evaluate", finished_run, "--by", "sex"), "--labels")
    assert_user_error(cli("evaluate", finished_run, "--labels", table, "--by", "agee"), "mean age")

import shutil

import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.experiments.results import compute_ablation_table, compute_crossval_table
from biacnet_jax.utils.csv_files import read_csv, write_csv


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))


def test_ablation_table_rejects_run_without_test_split(run_copy):
    run_copy.metrics_path.write_text('{"val": {}}')
    with pytest.raises(biacnet.UserError, match="has no test split"):
        compute_ablation_table({"Default": [run_copy]}, "test")


def test_ablation_table_rejects_seeds_with_different_test_images(finished_run, run_copy):
    shutil.copy(run_copy.validation_path, run_copy.predictions_path)
    with pytest.raises(biacnet.UserError, match="different test images"):
        compute_ablation_table({"Default": [RunDirectory(finished_run), run_copy]}, "test")


def test_crossval_table_rejects_overlapping_folds(finished_run, tmp_path):
    with pytest.raises(biacnet.UserError, match="several test folds share 8 images"):
        compute_crossval_table(tmp_path, [RunDirectory(finished_run)] * 2)
    assert not (tmp_path / "predictions.csv").exists()


def test_ablation_table_reports_leaking_row_without_and_with_leaked_images(finished_run, run_copy):
    rows = read_csv(run_copy.predictions_path)
    correct_paths = {row["path"] for row in rows if row["label"] == row["prediction"]}
    leaked_paths = {row["path"] for row in rows if row["label"] == "round"}
    write_csv(run_copy.leaked_images_path, ["path"], [[path] for path in leaked_paths])
    runs_by_row = {"Clean": [RunDirectory(finished_run)], "Leaking": [run_copy]}
    table = compute_ablation_table(runs_by_row, "test")
    assert [(row.name, row.images, row.scores["accuracy"].value) for row in table.lines] == [
        ("Clean", 8, len(correct_paths) / 8),
        ("Leaking (3 of 4 classes)", 6, len(correct_paths - leaked_paths) / 6),
        ("Leaking, with leaked images", 8, len(correct_paths) / 8),
    ]
    assert [bool(row.differences) for row in table.lines] == [False, False, True]
    assert "one seed, excluding leaked images unless stated otherwise" in table.caption

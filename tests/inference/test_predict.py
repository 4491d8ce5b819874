import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
from scipy.special import softmax

import biacnet_jax as biacnet
from tests.helpers import assert_user_error, read_probabilities


def test_predict_reproduces_the_test_predictions(finished_run, image_directory, cli, tmp_path):
    result = cli("predict", finished_run, image_directory)
    (tmp_path / "all.csv").write_text(result.out)
    assert result.out.startswith("path,prediction,p_irregular,p_ringed,p_round,p_speckled\n")
    probabilities = read_probabilities(tmp_path / "all.csv")
    assert len(probabilities) == 40
    for path, expected in read_probabilities(finished_run / "predictions.csv").items():
        assert probabilities[str(image_directory / path)] == pytest.approx(expected, abs=1e-6)


def test_predict_writes_to_a_text_stream(finished_run, image_directory, cli):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        assert biacnet.predict(finished_run, image_directory / "round") == 10
    assert stdout.getvalue() == cli("predict", finished_run, image_directory / "round").out
    assert stdout.getvalue().count("\n") == 11 and "float32" in stderr.getvalue()


def test_predict_lists_unreadable_files_after_writing(finished_run, image_directory, cli, tmp_path):
    readable = image_directory / "round/synthetic_000.png"
    (tmp_path / "truncated.png").write_bytes(readable.read_bytes()[:500])
    (tmp_path / "empty.jpg").touch()
    files = [tmp_path / "truncated.png", readable, tmp_path / "empty.jpg", tmp_path / "missing.png"]
    result = cli("predict", finished_run, *files, "--out", tmp_path / "out.csv")
    assert_user_error(result, "truncated.png", "empty.jpg", "missing.png")
    assert list(read_probabilities(tmp_path / "out.csv")) == [str(readable)]


def test_flips_average_the_logits(finished_run, image_directory, cli, tmp_path):
    classifier, path = biacnet.load(finished_run), image_directory / "round/synthetic_000.png"
    pixels = classifier.read_pixels(path)
    flipped = classifier.predict([pixels, pixels[::-1], pixels[:, ::-1], pixels[::-1, ::-1]])
    assert np.ptp(flipped.logits, axis=0).max() > 1e-3
    cli("predict", finished_run, path, "--flips", "--out", tmp_path / "out.csv")
    calibration = flipped.calibration
    expected = softmax(flipped.logits.mean(0) / calibration.temperature + calibration.offsets)
    assert read_probabilities(tmp_path / "out.csv")[str(path)] == pytest.approx(expected, abs=1e-6)


def test_predict_rejects_the_table_of_a_run_as_output(finished_run, image_directory, cli):
    table = finished_run / "predictions.csv"
    result = cli("predict", finished_run, image_directory, "--out", table)
    assert_user_error(result, "is not an output of `predict`")


def test_predict_replaces_only_an_unmodified_table(finished_run, image_directory, cli, tmp_path):
    table = tmp_path / "out[1].csv"
    table.touch()
    for label in ("round", "ringed"):
        assert cli("predict", finished_run, image_directory / label, "--out", table).status == 0
    assert list(tmp_path.glob("[!.]*")) == [table]
    assert all("/ringed/" in path for path in read_probabilities(table))
    table.write_text(edited := table.read_text() + "reviewed\n")
    result = cli("predict", finished_run, image_directory, "--out", table)
    assert_user_error(result, table, "was modified")
    assert table.read_text() == edited

    (tmp_path / ".out[1].csv.biacnet").unlink()  # Earlier releases wrote no manifest.
    assert cli("predict", finished_run, image_directory / "round", "--out", table).status == 0
    assert (tmp_path / "biacnet-backup-1" / table.name).read_text() == edited
    assert len(read_probabilities(table)) == 10


def test_a_run_directory_is_rejected_as_input(finished_run, image_directory, cli, tmp_path):
    for command in (["predict"], ["explain", "--out", tmp_path]):
        result = cli(*command, finished_run, finished_run, image_directory)
        assert_user_error(result, finished_run, "one model")
        assert not result.out
    classifier = biacnet.load(finished_run)
    for method in (classifier.predict, classifier.explain):
        with pytest.raises(biacnet.UserError, match="holds a run"):
            method([image_directory, finished_run])


def test_predict_imports_no_slow_module_that_it_does_not_use():
    code = "import sys, biacnet_jax.inference.predict; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"matplotlib", "pydicom", "scipy.linalg", "scipy.sparse"}.isdisjoint(modules)

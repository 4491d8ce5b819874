import json
import shutil

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import assert_user_error, write_images


def test_explain_writes_a_figure_and_raw_maps_for_each_image(finished_run, cli, tmp_path):
    images = write_images(tmp_path / "in", ["a/x.png", "a/x.jpg", "b/x.png", "=y.png"])
    (images / "corrupt.png").touch()
    output_directory, command = tmp_path / "out", ("explain", finished_run, images, "--out")
    assert_user_error(cli(*command, output_directory), "corrupt.png")
    figures = {str(x.relative_to(output_directory)) for x in output_directory.rglob("*.png")}
    assert figures == {"a/x.png.png", "a/x.jpg.png", "b/x.png", "=y.png"}

    rows = read_csv(output_directory / "explanations.csv")
    assert list(rows[0]) == ["path", "figure", "prediction", "class", "probability", "empty"]
    expected = biacnet.load(finished_run).explain([row["path"] for row in rows])
    assert [row["prediction"] for row in rows] == expected.labels
    for name, expected_maps in (("maps", expected.raw_maps), ("gates", expected.gates)):
        paths = [(output_directory / name / row["figure"]).with_suffix(".npy") for row in rows]
        np.testing.assert_allclose([np.load(path) for path in paths], expected_maps, atol=1e-6)
    summary = json.loads((output_directory / "summary.json").read_text())
    assert list(summary) == ["map", "layer", "method", "percentile", "images", "empty", "deletion"]
    assert summary["deletion"]["n"] == 4 and (output_directory / "deletion.svg").exists()
    for curve in summary["deletion"]["curves"].values():
        assert curve[0] == pytest.approx(expected.confidences.mean(), abs=1e-5)

    assert_user_error(cli(*command, output_directory), "not empty")
    assert_user_error(cli(*command, images / "out"), "inside the data")


def test_explain_compares_test_heatmaps_with_masks(finished_run, image_directory, cli, tmp_path):
    masks = shutil.copytree(image_directory.parent / "masks", tmp_path / "masks")
    blank, missing, full, *valid = (x["path"] for x in read_csv(finished_run / "predictions.csv"))
    Image.new("1", (128, 128)).save(masks / blank)
    (masks / missing).unlink()
    shutil.copy(image_directory / full, masks / full)
    result = cli("explain", finished_run, "--masks", masks, "--out", tmp_path / "out")
    assert "Centered blob" in result.out and "Random map" in result.out and missing in result.err

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["images"], summary["blank_masks"], summary["localisation"]["n"]) == (8, 2, 5)
    explanations = biacnet.load(finished_run).explain([image_directory / path for path in valid])
    heatmaps = np.stack([explanations.on_original(index) for index in range(5)])
    mask_arrays = np.stack([Image.open(masks / path) for path in valid])
    expected = np.mean((heatmaps * mask_arrays).sum((1, 2)) / heatmaps.sum((1, 2)))
    assert summary["localisation"]["heat_map"]["heat_inside"] == pytest.approx(expected, abs=1e-4)

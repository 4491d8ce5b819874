import re
import shutil
from pathlib import Path

import pytest

from biacnet_jax import UserError
from biacnet_jax.data.input_images import find_input_images
from tests.helpers import zip_directory

REPORT_FIGURES = ["figures/roc.png", "figures/roc.new.png", "gradcam.png", "gradcam-2.png"]
# For each kind of output directory: its marker, its other files, and its figures.
OUTPUTS = {
    "run": (".biacnet-run", ["config.json", "splits.csv", "checksums.csv"], REPORT_FIGURES),
    "results": (
        ".biacnet-results",
        ["metrics.json", "predictions.csv", "report.html"],
        [*REPORT_FIGURES, "biacnet-backup-1/figures/roc.png"],
    ),
    "check": (".biacnet-check", ["check.json", "duplicates.csv"], ["contact_sheets/001-a.png"]),
    "explain": (
        ".biacnet-explain",
        ["explanations.csv", "summary.json", "maps/a.npy", "maps/b/c.npy"],
        ["a.png", "b/c.png"],
    ),
    "study": (
        ".biacnet-study",
        ["results-val.csv", "results-val.md", "results-val.tex"],
        ["results-val.png"],
    ),
}


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def find_relative_paths(source):
    return [file.path.removeprefix(f"{source}/") for file in find_input_images(source)]


@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("form", ["interrupted", "copied", "zipped"])
def test_figures_inside_the_input_are_skipped(tmp_path, capsys, kind, form):
    marker, files, figures = OUTPUTS[kind]
    if form == "interrupted":
        files = [marker, *(name for name in files if name.startswith("maps/"))]
    expected = ["figures/roc.png", "gradcam.png", "work/output/new_images/x.png"]
    source = create_files(tmp_path / "data", expected)
    create_files(source / "work/output", [*files, *figures])
    source = zip_directory(source, tmp_path / "data.zip") if form == "zipped" else source
    assert find_relative_paths(source) == expected
    assert f"Skipped {len(figures)} figure" in capsys.readouterr().err


@pytest.mark.parametrize("kind", OUTPUTS)
def test_output_directory_or_its_figure_as_argument_raises(tmp_path, kind):
    marker, files, figures = OUTPUTS[kind]
    output = create_files(tmp_path / "output", [marker, *files, *figures])
    images = create_files(tmp_path / "images", ["x.png"])
    (link := tmp_path / "link").symlink_to((output / figures[0]).parent)
    for argument in (output, output / figures[0], link):
        with pytest.raises(UserError, match=re.escape(str(argument))):
            find_input_images(argument)
    input_files = find_input_images([output / figures[0], images, link / Path(figures[0]).name])
    assert [file.path for file in input_files] == [str(images / "x.png")]


def test_user_subdirectory_of_an_output_directory_is_accepted(tmp_path):
    create_files(tmp_path, [".biacnet-run", "new_images/x.png"])
    assert find_relative_paths(tmp_path / "new_images") == ["x.png"]


def test_images_beside_the_results_of_evaluate_are_found(tmp_path):
    create_files(tmp_path, [".biacnet-results", "x.png", *REPORT_FIGURES])
    assert find_relative_paths(tmp_path) == ["x.png"]


def test_model_directory_as_argument_raises(tmp_path):
    create_files(tmp_path, ["model.json", "weights.safetensors"])
    with pytest.raises(UserError, match="holds a model"):
        find_input_images(tmp_path)


def test_figures_of_a_copied_run_are_skipped(finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns(".*"))
    assert len(list(tmp_path.rglob("*.png"))) > 5
    assert find_relative_paths(create_files(tmp_path, ["x.png"])) == ["x.png"]

import json
import shutil

import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import assert_user_error, make_test_config, make_test_options, write_images


@pytest.fixture
def data_directory(image_directory, tmp_path):
    return shutil.copytree(image_directory, tmp_path / "data")


@pytest.fixture
def run_check(cli):
    def run_command(data_directory, output_directory, *options):
        paths = ["--data", data_directory, "--out", output_directory]
        return cli("check", *paths, "--set", "model.image_size=32", *options)

    return run_command


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def write_resized_copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    Image.open(source).resize((100, 100)).save(target, quality=90)


def test_check_matches_training_split_and_leaves_the_dataset_unchanged(
    data_directory, finished_run, run_check, tmp_path
):
    original_mtimes = get_mtimes(data_directory)
    result = run_check(data_directory, tmp_path / "out")
    assert result.status == 0
    for expected in ("7       1       2      10  ringed", "128×128 (40)", "PNG, 8-bit colour (40)"):
        assert expected in result.out
    assert read_csv(tmp_path / "out/splits.csv") == read_csv(finished_run / "splits.csv")
    assert len(list(tmp_path.glob("out/contact_sheets/*.png"))) == 4
    assert get_mtimes(data_directory) == original_mtimes
    assert_user_error(run_check(data_directory, data_directory / "out"), "inside the data")
    assert_user_error(run_check(data_directory, finished_run), "not empty")


def test_check_reports_duplicates_conflicts_and_unreadable_files(
    data_directory, run_check, tmp_path
):
    write_resized_copy(
        data_directory / "round/synthetic_001.png", data_directory / "round/copy.jpg"
    )
    write_resized_copy(
        data_directory / "round/synthetic_002.png", data_directory / "ringed/mislabeled.jpg"
    )
    (data_directory / "round/empty.png").touch()
    result = run_check(data_directory, tmp_path / "out")
    assert_user_error(result, "round/empty.png", "data.skip_unreadable")
    findings = json.loads((tmp_path / "out/check.json").read_text())
    assert findings["conflicts"] == [["ringed/mislabeled.jpg", "round/synthetic_002.png"]]
    assert findings["duplicates"][1:] == [["round/copy.jpg", "round/synthetic_001.png"]]
    set_splits = {
        (row["picture"], row["split"]) for row in read_csv(tmp_path / "out/duplicates.csv")
    }
    assert len(set_splits) == 2
    result = run_check(data_directory, tmp_path / "out", "--set", "data.skip_unreadable=true")
    assert result.status == 0 and "round/empty.png" in result.out


def test_skipped_checks_are_not_reported_as_passed(data_directory, tmp_path):
    for label in ("round", "ringed"):
        Image.new("RGB", (32, 32)).save(data_directory / label / "blank.png")
    result = biacnet.check(
        make_test_config(data_directory, {"augment.enabled": False}), tmp_path / "out"
    )
    assert "None found: unreadable files, duplicates, conflicting labels\n" in result.text
    assert "Not examined: leakage of known groups (no patient" in result.text
    assert "duplicates of 2 blank images" in result.text
    findings = json.loads((tmp_path / "out/check.json").read_text())
    assert (findings["largest_group"], findings["group_pattern"]) == (1, "")
    assert list(findings["not_examined"]) == ["leaks"]
    assert findings["shortcuts"] == result.findings["shortcuts"]
    assert "Image border: no clear signal" in result.text


def test_check_names_a_class_that_is_too_small(run_check, tmp_path):
    write_images(tmp_path / "data", ["a/1.png", "a/2.png", "a/3.png", "<b>=1+1 $病$/1.png"])
    result = run_check(tmp_path / "data", tmp_path / "out")
    assert_user_error(result, "too small", "<b>=1+1 $病$: 1")
    assert "leakage of known groups (the data could not be split)" in result.out
    assert "Shortcuts: not examined" in result.out
    assert len(list(tmp_path.glob("out/contact_sheets/*.png"))) == 2


def test_dataset_with_100_classes_is_split(tmp_path):
    write_images(tmp_path, [f"{label:02}/{n}.png" for label in range(100) for n in range(3)])
    dataset = DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0)
    examples = dataset.split_and_scale().examples
    assert len({(example.label, example.split) for example in examples}) == 300


def test_splits_csv_as_label_table_reproduces_the_split(data_directory, run_check, tmp_path):
    (data_directory / "round").rename(data_directory / "=1+1, é")
    (data_directory / "ringed").rename(data_directory / " 'ringed")
    first = tmp_path / "first/splits.csv"
    run_check(data_directory, first.parent, "--set", "data.split_seed=7")
    run_check(data_directory, tmp_path / "second", "--labels", first)
    assert (tmp_path / "second/splits.csv").read_bytes() == first.read_bytes()


def test_check_preserves_an_edited_split_table(image_directory, tmp_path):
    config = make_test_config(image_directory, {"augment.enabled": False})
    table = tmp_path / "splits.csv"
    biacnet.check(config, tmp_path)
    original = table.read_text()
    table.write_text(edited := original.replace(",train\n", ",test\n", 1))
    (tmp_path / "contact_sheets/notes.txt").write_text("user content")
    biacnet.check(config.override({"data.labels": table}), tmp_path)
    biacnet.check(config, tmp_path)
    assert table.read_text() == edited != original == (tmp_path / "splits.new.csv").read_text()
    assert (tmp_path / "contact_sheets/notes.txt").read_text() == "user content"


def test_leakage_in_predefined_splits_is_logged_first_and_evaluated_separately(
    image_directory, cli, tmp_path
):
    """Also covers a split smaller than a batch, a missing class and a skipped file."""
    data_directory = tmp_path / "data"
    for path in sorted(image_directory.glob("*/synthetic_000.png")):
        write_resized_copy(path, data_directory / "train" / path.parent.name / "0.jpg")
    for split, label, index in [
        ("val", "round", 1),
        ("test", "round", 2),
        ("test", "speckled", 0),
    ]:
        (data_directory / split / label).mkdir(parents=True)
        shutil.copy(
            image_directory / label / f"synthetic_00{index}.png", data_directory / split / label
        )
    (data_directory / "test/round/broken.png").touch()
    options = make_test_options({"data.skip_unreadable": True, "augment.enabled": False})
    result = cli("train", "--data", data_directory, "--out", tmp_path / "run", *options)
    assert result.err.splitlines()[1].startswith("Warning: Data leakage in 1 test image:")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    image_counts = {name: split_metrics["n"] for name, split_metrics in metrics.items()}
    assert image_counts == {"val": 1, "test": 2, "test_unseen": 1}
    assert metrics["test_unseen"]["per_class"]["round"]["n"] == 1
    assert biacnet.evaluate(tmp_path / "run")["test_unseen"]["n"] == 1


def test_dataset_without_test_split_reports_validation_metrics(data_directory, cli, tmp_path):
    rows = [
        f"{x.relative_to(data_directory)},{x.parent.name},{'val' if '9' in x.name else 'train'}"
        for x in data_directory.glob("*/*.png")
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,split", *rows]))
    command = ["train", "--data", data_directory, "--labels", tmp_path / "labels.csv"]
    command += ["--out", tmp_path / "run", *make_test_options({"augment.enabled": False})]
    result = cli(*command)
    assert "There is no test split" in result.out
    assert list(json.loads((tmp_path / "run/metrics.json").read_text())) == ["val"]

    (tmp_path / "labels.csv").write_text(
        "\n".join(["file,label,split", *rows]).replace("train", "val", 1)
    )
    assert_user_error(cli(*command), "has moved to val")


def test_evaluate_detects_leakage_in_an_external_dataset(
    finished_run, image_directory, cli, tmp_path
):
    rows = read_csv(finished_run / "splits.csv")
    train_row, test_row = (
        next(x for x in rows if x["split"] == split) for split in ("train", "test")
    )
    write_resized_copy(image_directory / train_row["path"], tmp_path / "external/a.jpg")
    write_resized_copy(image_directory / test_row["path"], tmp_path / "external/b.jpg")
    write_images(tmp_path / "external", ["c.png", "d.png"])
    table = "image,truth,notes,patient\na,round,,1\nb,round,,2\nc,round,,1\nd,ringed,,3"
    (tmp_path / "labels.csv").write_text(table)
    options = ["--data", tmp_path / "external", "--labels", tmp_path / "labels.csv"]
    options += ["--set", "data.label_column=truth", "--out", tmp_path / "out"]
    assert cli("evaluate", finished_run, *options).status == 0
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["test"]["n"], metrics["test_unseen"]["n"]) == (4, 2)
    assert "since the scored images need 20" in (tmp_path / "out/report.html").read_text("utf-8")
    assert_user_error(cli("evaluate", finished_run, *options, "--set", "data.window=0,9"), "fixed")

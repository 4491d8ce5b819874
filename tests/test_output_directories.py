import json
import os
import shutil
from itertools import count

import pytest

from biacnet_jax import UserError
from biacnet_jax.output_directories import (
    CHECK,
    RESULTS,
    RUN,
    STUDY,
    check_replaceable,
    is_marked,
    mark_directory,
    overwrite_outputs,
    stage_outputs,
)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_outputs(directory, files, kind=RESULTS, input_paths=()):
    with stage_outputs(directory, kind, input_paths) as staging_directory:
        write_files(staging_directory, files)


def read_visible_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    files = {str(path.relative_to(directory)): path.read_text() for path in paths}
    return {name: text for name, text in files.items() if not name.startswith(".")}


def test_only_unmodified_outputs_are_replaced_or_removed(tmp_path, capsys):
    names = ("metrics.json", "seen.csv", "gradcam-2.png", "figures/roc.svg")
    write_outputs(tmp_path, dict.fromkeys(names, "old"))
    user_files = {"figures/roc.svg": "edited", "gradcam-2.png": "edited", "gradcam.png": "created"}
    user_files |= {"figures/roc.ai": "created", "gradcam_annotated.png": "created"}
    write_files(tmp_path, user_files)
    for version in ("new", "newer"):
        write_outputs(tmp_path, dict.fromkeys((names[0], names[3], "gradcam.png"), version))
        expected = dict.fromkeys(
            ("metrics.json", "figures/roc.new.svg", "gradcam.new.png"), version
        )
        assert read_visible_files(tmp_path) == user_files | expected
    messages = capsys.readouterr().err
    assert "roc.new.svg" in messages and "gradcam-2.png is outdated" in messages


def test_modified_alternative_is_kept_and_unused_one_is_removed(tmp_path):
    write_files(tmp_path, {"splits.csv": "first", "splits.new.csv": "second"})
    write_outputs(tmp_path, {"splits.csv": "output"}, CHECK)
    assert (tmp_path / "splits.new-2.csv").read_text() == "output"
    (tmp_path / "splits.csv").unlink()
    write_outputs(tmp_path, {"splits.csv": "output"}, CHECK)
    assert read_visible_files(tmp_path) == {"splits.csv": "output", "splits.new.csv": "second"}


def test_user_file_equal_to_an_output_stays_protected(tmp_path):
    write_outputs(tmp_path, {"splits.csv": "output"}, CHECK)
    write_files(tmp_path, {"splits.csv": "edited"})
    write_outputs(tmp_path, {"splits.csv": "edited"}, CHECK)
    assert read_visible_files(tmp_path) == {"splits.csv": "edited"}
    write_outputs(tmp_path, {"splits.csv": "output"}, CHECK)
    assert read_visible_files(tmp_path) == {"splits.csv": "edited", "splits.new.csv": "output"}


def test_unmodified_output_is_kept_if_it_is_an_input(tmp_path):
    write_outputs(tmp_path, {"splits.csv": "old"}, CHECK)
    write_outputs(tmp_path, {"splits.csv": "new"}, CHECK, [tmp_path / "splits.csv"])
    assert read_visible_files(tmp_path) == {"splits.csv": "old", "splits.new.csv": "new"}


def test_symlink_and_directory_count_as_user_files(tmp_path):
    (tmp_path / "a.csv").symlink_to("missing")
    (tmp_path / "b.csv").mkdir()
    write_outputs(tmp_path, {"a.csv": "a", "b.csv": "b"})
    assert read_visible_files(tmp_path) == {"a.new.csv": "a", "b.new.csv": "b"}


def test_incremental_kind_keeps_other_outputs(tmp_path):
    write_files(tmp_path, {STUDY.marker: "", "results-test.md": "legacy"})
    write_outputs(tmp_path, {"results-val.md": "val"}, STUDY)
    write_outputs(tmp_path, {"results-test.md": "test"}, STUDY)
    assert read_visible_files(tmp_path) == {
        "results-val.md": "val",
        "results-test.md": "test",
        "biacnet-backup-1/results-test.md": "legacy",
    }


@pytest.mark.parametrize("marker", ["", '{"metrics.js', "[1]"])
def test_outputs_without_digests_are_backed_up(tmp_path, marker):
    legacy_files = {"metrics.json": "old", "seen.csv": "old", "figures/roc.svg": "edited"}
    kept_files = {"report.html": "same", "figures/roc.ai": "a", "gradcam_annotated.png": "b"}
    write_files(tmp_path, {RESULTS.marker: marker} | legacy_files | kept_files)
    check_replaceable(tmp_path, RESULTS, legacy_files)
    outputs = {"metrics.json": "new", "figures/roc.svg": "new", "report.html": "same"}
    write_outputs(tmp_path, outputs)
    backup = {f"biacnet-backup-1/{name}": text for name, text in legacy_files.items()}
    assert read_visible_files(tmp_path) == backup | kept_files | outputs


def test_legacy_splits_csv_keeps_its_path(tmp_path):
    write_files(tmp_path, {CHECK.marker: "", "splits.csv": "edited"})
    write_outputs(tmp_path, {"splits.csv": "output"}, CHECK)
    assert read_visible_files(tmp_path) == {"splits.csv": "edited", "splits.new.csv": "output"}


def test_manifest_ignores_paths_outside_its_directory(tmp_path):
    write_files(tmp_path, {"notes.txt": "a", f"out/{RESULTS.marker}": '{"../notes.txt": []}'})
    write_outputs(tmp_path / "out", {"metrics.json": "new"})
    assert (tmp_path / "notes.txt").read_text() == "a"


def test_stage_outputs_keeps_earlier_outputs_on_error(tmp_path):
    write_outputs(tmp_path, {"metrics.json": "old"})
    with pytest.raises(UserError), stage_outputs(tmp_path, RESULTS) as staging_directory:
        write_files(staging_directory, {"metrics.json": "new"})
        raise UserError
    assert sorted(path.name for path in tmp_path.iterdir()) == [RESULTS.marker, "metrics.json"]
    assert read_visible_files(tmp_path) == {"metrics.json": "old"}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_stage_outputs_recovers_from_a_kill_at_any_operation(tmp_path, monkeypatch, is_legacy):
    """A copy of the directory before each rename and deletion is what a kill would leave."""
    directory, indices = tmp_path / "out", count()
    write_outputs(directory, dict.fromkeys(("metrics.json", "seen.csv", "report.html"), "old"))
    write_files(directory, {RESULTS.marker: ""} if is_legacy else {})
    write_files(directory, {"gradcam.png": "edited"})
    names = ("metrics.json", "report.html", "predictions.csv", "gradcam.png")

    def add_snapshot(operation):
        def run_operation(*arguments, **options):
            shutil.copytree(directory, tmp_path / f"snapshot-{next(indices)}")
            return operation(*arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        write_outputs(directory, dict.fromkeys(names, "new"))

    snapshots = list(tmp_path.glob("snapshot-*"))
    assert len(snapshots) >= 8
    for snapshot in snapshots:
        files = read_visible_files(snapshot)
        if "metrics.json" in files:
            assert files["report.html"] == files["metrics.json"]
        write_outputs(snapshot, dict.fromkeys(names, "newest"))
        files = read_visible_files(snapshot)
        assert "edited" in files.values() and "new" not in files.values()
        assert [files[name] for name in names[:3]] == ["newest"] * 3 and "seen.csv" not in files
        assert not list(snapshot.glob(".*.staging"))


def test_overwrite_outputs_backs_up_a_modified_file(tmp_path):
    for text in ("epoch 1", "epoch 2"):
        with overwrite_outputs(tmp_path, RUN, ["history.csv"]):
            write_files(tmp_path, {"history.csv": text})
    assert list(json.loads((tmp_path / RUN.marker).read_text())) == ["history.csv"]
    write_files(tmp_path, {"history.csv": "edited"})
    with overwrite_outputs(tmp_path, RUN, ["history.csv"]):
        write_files(tmp_path, {"history.csv": "epoch 3"})
    expected = {"history.csv": "epoch 3", "biacnet-backup-1/history.csv": "edited"}
    assert read_visible_files(tmp_path) == expected


def test_mark_directory_creates_the_marker_and_keeps_a_manifest(tmp_path):
    directory = tmp_path / "studies/first"
    assert not is_marked(directory, STUDY)
    mark_directory(directory, STUDY)
    assert is_marked(directory, STUDY) and not is_marked(directory, RUN)
    write_outputs(directory, {"results.md": "table"}, STUDY)
    mark_directory(directory, STUDY)
    assert list(json.loads((directory / STUDY.marker).read_text())) == ["results.md"]

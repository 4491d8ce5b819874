"""Compares this release with the files and outputs that each release recorded in tests/fixtures."""

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_metadata
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.run_migrations import RUN_FORMAT_VERSION
from biacnet_jax.artifacts.weight_keys import to_stored_keys
from biacnet_jax.models.weights import get_abstract_state
from biacnet_jax.output_directories import RUN
from biacnet_jax.utils.files import read_json
from tests.fixtures.make_fixtures import (
    FIXTURE_DIRECTORY,
    IMAGE_COUNTS,
    INPUTS_ARCHIVE,
    KILL_STEP,
    SETTINGS,
    extract_archive,
    make_config,
    predict_test_images,
    read_history,
    read_layout,
    read_resnet_layout,
    snapshot_at_kill_step,
)
from tests.helpers import make_model_config

RUN_FORMATS = range(1, RUN_FORMAT_VERSION + 1)
# Absolute. Rounding differs by CPU and JAX version, and accumulates over the training steps.
# Resuming without the optimizer state moves the logits by more than 100 times TRAINING_TOLERANCE.
INFERENCE_TOLERANCE, TRAINING_TOLERANCE = 1e-5, 1e-4


def read_expected(run_format):
    return read_json(FIXTURE_DIRECTORY / f"run_format_{run_format}.json")


def extract_release(run_format, directory, suffix=""):
    return extract_archive(FIXTURE_DIRECTORY / f"run_format_{run_format}{suffix}.tar.xz", directory)


def mark_slow_except(*default_formats):
    return [
        x if x in default_formats else pytest.param(x, marks=pytest.mark.slow) for x in RUN_FORMATS
    ]


def assert_predictions_match(model_path, input_directory, expected, tolerance):
    actual = predict_test_images(model_path, input_directory)
    np.testing.assert_allclose(actual["logits"], expected["logits"], rtol=0, atol=tolerance)
    assert actual["labels"] == expected["labels"]
    return actual


def assert_training_matches(run_path, input_directory, expected):
    """The probabilities are not compared, since the current release fits the calibration."""
    history = read_history(run_path)
    assert history.keys() == expected["history"].keys()
    for column, values in expected["history"].items():
        np.testing.assert_allclose(
            history[column], values, rtol=0, atol=TRAINING_TOLERANCE, err_msg=column
        )
    return assert_predictions_match(
        run_path, input_directory, expected["predictions"], TRAINING_TOLERANCE
    )


def assert_resumes_as_recorded(run_path, input_directory, expected, caplog):
    config = make_config(expected["settings"], input_directory)
    # The run has its own copy of the initial weights, so this file need not exist.
    backbone = RunDirectory(run_path).read_config().model.backbone
    biacnet.train(config.override({"model.backbone": backbone}), run_path)
    assert f"step {KILL_STEP}" in caplog.text
    assert_training_matches(run_path, input_directory, expected)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    return extract_archive(INPUTS_ARCHIVE, tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def current_release(input_directory, tmp_path_factory):
    """The runs `finished` and `killed`, written by this release."""
    directory = tmp_path_factory.mktemp("current")
    with snapshot_at_kill_step(directory / "finished", directory / "killed"):
        biacnet.train(make_config(SETTINGS, input_directory), directory / "finished")
    return directory


@pytest.fixture(scope="module")
def newest_release(tmp_path_factory):
    return extract_release(RUN_FORMAT_VERSION, tmp_path_factory.mktemp("newest"))


@pytest.mark.parametrize("run_format", RUN_FORMATS)
def test_stored_model_predicts_as_recorded(run_format, input_directory, tmp_path):
    expected = read_expected(run_format)["finished"]["predictions"]
    release = extract_release(run_format, tmp_path)
    biacnet.load(release / "model").save(release / "migrated")
    for name in ("model", "finished", "migrated"):
        actual = assert_predictions_match(
            release / name, input_directory, expected, INFERENCE_TOLERANCE
        )
        np.testing.assert_allclose(
            actual["probabilities"], expected["probabilities"], rtol=0, atol=INFERENCE_TOLERANCE
        )


@pytest.mark.parametrize("run_format", RUN_FORMATS)
def test_run_directory_reads_every_file_of_a_stored_run(run_format, tmp_path):
    run = RunDirectory(extract_release(run_format, tmp_path) / "finished")
    image_count = np.sum(list(IMAGE_COUNTS.values()))
    assert run.is_finished() and not run.is_test_withheld()
    assert run.is_before_format_5() == (run_format < 5)
    assert SETTINGS.items() <= run.read_config().to_flat_dict().items()
    assert run.read_resolved_config().train.balance == (0.5 if run_format >= 3 else 0)
    assert run.read_model_metadata().architecture == read_metadata(run.model_directory).architecture
    assert len(run.read_split_records()) == len(run.read_fingerprints()) == image_count
    assert run.get_group_pattern() == "" and run.find_parent_run() is None
    assert run.compute_training_seconds() > 0 and "jax" in run.read_versions()
    assert all((run.path / name).is_file() for name in (RUN.marker, *RUN.signatures[0]))


@pytest.mark.parametrize("run_format", mark_slow_except(1))
def test_evaluate_reproduces_the_metrics_of_a_stored_run(run_format, input_directory, tmp_path):
    run = RunDirectory(extract_release(run_format, tmp_path) / "finished")
    expected = run.read_metrics()
    # On a finished run, `train` only records where the data has moved.
    config = run.read_config().override({"data.path": input_directory / "images"})
    assert biacnet.train(config, run.path).metrics == expected
    metrics = biacnet.evaluate(run.path, out=tmp_path / "results")
    assert metrics.keys() == {"test"}
    for name in ("accuracy", "macro_f1", "loss"):
        assert metrics["test"][name] == pytest.approx(expected["test"][name], abs=1e-4)


# Formats 1 to 3 share one checkpoint layout, and formats 4 to 6 another.
@pytest.mark.parametrize("run_format", mark_slow_except(1, 3, 6))
def test_killed_run_resumes_as_recorded(run_format, input_directory, tmp_path, caplog):
    run_path = extract_release(run_format, tmp_path) / "killed"
    expected = read_expected(run_format)["killed"]
    assert_resumes_as_recorded(run_path, input_directory, expected, caplog)


@pytest.mark.slow
@pytest.mark.parametrize("run_format", [x for x in RUN_FORMATS if "frozen" in read_expected(x)])
def test_run_with_frozen_backbone_resumes_as_recorded(
    run_format, input_directory, tmp_path, caplog
):
    """From format 3 on, it also has progressive resizing, augmentation, dropout and drop path."""
    run_path = extract_release(run_format, tmp_path, "_frozen") / "frozen"
    expected = read_expected(run_format)["frozen"]
    assert_resumes_as_recorded(run_path, input_directory, expected, caplog)


@pytest.mark.slow
@pytest.mark.parametrize("run_format", [x for x in RUN_FORMATS if "partial" in read_expected(x)])
def test_partially_fine_tuned_run_resumes_as_recorded(
    run_format, input_directory, tmp_path, caplog
):
    """It has backbone arguments, fixed views and patch dropout, and its feature cache is gone."""
    run_path = extract_release(run_format, tmp_path, "_partial") / "partial"
    expected = read_expected(run_format)["partial"]
    assert_resumes_as_recorded(run_path, input_directory, expected, caplog)


@pytest.mark.parametrize("run_format", RUN_FORMATS[1:])  # Format 1 had no StableHLO export.
def test_stored_sidecar_has_the_metadata_of_its_model(run_format, tmp_path):
    release = extract_release(run_format, tmp_path)
    sidecar = read_json(release / "export.stablehlo.json")
    assert ModelMetadata.from_dict(sidecar) == read_metadata(release / "model")


@pytest.mark.peer
@pytest.mark.parametrize("run_format", RUN_FORMATS)
def test_stored_pth_export_predicts_as_recorded(run_format, input_directory, tmp_path):
    import torch
    from PIL import Image

    from weights_conversion import torch_twin

    expected = read_expected(run_format)["finished"]["predictions"]
    release = extract_release(run_format, tmp_path)
    biacnet.convert(release / "export.pth", release / "converted")
    actual = assert_predictions_match(
        release / "converted", input_directory, expected, INFERENCE_TOLERANCE
    )
    np.testing.assert_allclose(
        actual["probabilities"], expected["probabilities"], rtol=0, atol=INFERENCE_TOLERANCE
    )

    paths = sorted((input_directory / "images/test").glob("*/*.png"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    images = np.asarray(read_metadata(release / "model").preprocessing.normalise(pixels))
    with torch.no_grad():
        logits = torch_twin.load(release / "export.pth")(torch.tensor(images).permute(0, 3, 1, 2))
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=INFERENCE_TOLERANCE)


def test_new_run_trains_as_the_newest_fixture(current_release, input_directory):
    expected = read_expected(RUN_FORMAT_VERSION)["killed"]
    actual = assert_training_matches(current_release / "finished", input_directory, expected)
    np.testing.assert_allclose(
        actual["probabilities"], expected["predictions"]["probabilities"], rtol=0, atol=1e-3
    )


def test_new_run_has_the_stored_names_of_the_newest_fixture(current_release, newest_release):
    actual = read_layout(current_release / "finished")
    assert list(actual) == read_expected(RUN_FORMAT_VERSION)["finished"]["files"]
    for name, expected in read_layout(newest_release / "finished").items():
        assert actual[name] == expected, name


def test_new_checkpoint_has_the_tree_of_the_newest_fixture(current_release, newest_release):
    actual, expected = (
        {name: x for name, x in read_layout(release / "killed").items() if "checkpoints/" in name}
        for release in (current_release, newest_release)
    )
    assert len(expected) == 3 and actual == expected  # The state, best weights and progress.


def test_new_sidecar_equals_that_of_the_newest_fixture(newest_release, tmp_path):
    biacnet.export(newest_release / "finished", tmp_path / "export.stablehlo", "stablehlo")
    name = "export.stablehlo.json"
    assert (tmp_path / name).read_text() == (newest_release / name).read_text()


@pytest.mark.peer
def test_new_pth_export_equals_that_of_the_newest_fixture(newest_release, tmp_path):
    import torch

    biacnet.export(newest_release / "finished", tmp_path / "export.pth")
    actual, expected = (
        torch.load(x / "export.pth", weights_only=True) for x in (tmp_path, newest_release)
    )
    torch.testing.assert_close(
        actual.pop("model_state"), expected.pop("model_state"), rtol=0, atol=0
    )
    assert actual == expected


def test_resnet_has_the_recorded_weight_keys():
    config = make_model_config(backbone="resnet18", variant="released", image_size=64)
    weights = to_stored_keys(get_abstract_state(config))
    actual = [f"{key} {x.dtype} {list(x.shape)}" for key, x in sorted(weights.items())]
    expected = read_json(FIXTURE_DIRECTORY / "resnet_layout.json")["model/weights.safetensors"]
    assert ["crc32", *actual] == expected


@pytest.mark.slow
def test_resnet_run_has_the_recorded_checkpoint_tree(input_directory, tmp_path):
    expected = read_json(FIXTURE_DIRECTORY / "resnet_layout.json")
    assert read_resnet_layout(input_directory, tmp_path / "run") == expected

"""Whole runs with `train.trainable_blocks`."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.errors import Interrupted, UserError
from biacnet_jax.training.feature_extractor import FeatureExtractor
from biacnet_jax.training.train_state import TrainingProgress
from biacnet_jax.training.trainer import Trainer
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import (
    NO_STREAMS,
    assert_same_result,
    make_test_config,
    read_probabilities,
)
from tests.training.frozen_helpers import write_backbone

CLASS_TOKEN = {f"model.{name}": False for name in NO_STREAMS} | {"model.class_token": True}


@pytest.fixture(scope="module")
def frozen_config(image_directory, tmp_path_factory):
    settings = {
        "model.backbone": write_backbone(tmp_path_factory.mktemp("backbone") / "model"),
        "model.pretrained": True,
        "train.trainable_blocks": 1,
        "train.views": 2,
        "train.stochastic_depth": 0.2,
        "train.patch_dropout": 0.25,
        "explain.images": 0,
    }
    return make_test_config(image_directory, settings | CLASS_TOKEN)


@pytest.fixture(scope="module")
def frozen_run(frozen_config, tmp_path_factory):
    return biacnet.train(frozen_config, tmp_path_factory.mktemp("runs") / "run").folder


@pytest.fixture
def computed_views(monkeypatch):
    """Lists each (image index, view) that goes through the frozen layers."""
    views, load_views = [], FeatureExtractor._load_views

    def load_and_record(self, chunk):
        views.extend(chunk)
        return load_views(self, chunk)

    monkeypatch.setattr(FeatureExtractor, "_load_views", load_and_record)
    return views


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BIACNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


def interrupt_after_epoch(monkeypatch, epoch):
    validate_epoch = Trainer._validate_epoch

    def validate_and_signal(trainer, validator):
        validate_epoch(trainer, validator)
        if len(trainer.progress.history) == epoch:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Trainer, "_validate_epoch", validate_and_signal)


def assert_trained_layers(run, source, expected_prefixes):
    before, after = read_model(source)[1], read_model(run)[1]
    names = [name for name in before if name.startswith("backbone.")]
    changed = {name for name in names if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in names if name.startswith(expected_prefixes)}


def assert_predict_matches_test_split(run, image_directory):
    expected = read_probabilities(run / "predictions.csv")
    actual = biacnet.load(run).predict([image_directory / path for path in expected])
    np.testing.assert_allclose(actual.probabilities, list(expected.values()), atol=1e-5)


def test_run_without_cache_equals_run_with_cache(frozen_config, frozen_run, tmp_path, empty_cache):
    biacnet.train(frozen_config.override({"train.feature_cache": False}), tmp_path / "run")
    assert_same_result(tmp_path / "run", frozen_run)
    assert not empty_cache.exists()


def test_only_the_last_block_trains(frozen_config, frozen_run):
    source = Path(frozen_config.model.backbone)
    assert_trained_layers(frozen_run, source, ("backbone.blocks.1.", "backbone.norm."))


def test_saved_model_predicts_the_test_probabilities(frozen_run, image_directory):
    assert_predict_matches_test_split(frozen_run, image_directory)


def test_run_that_does_not_fit_on_disk_computes_nothing(
    frozen_config, tmp_path, empty_cache, computed_views, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"needs .* GB more in .*features.*lower train\.views"):
        biacnet.train(frozen_config, tmp_path / "run")
    assert not computed_views


def test_more_blocks_than_the_backbone_has_is_an_error(frozen_config, tmp_path):
    with pytest.raises(UserError, match="cannot be 3: vit_debug has 2 blocks"):
        biacnet.train(frozen_config.override({"train.trainable_blocks": 3}), tmp_path / "run")


@pytest.mark.slow
def test_other_seed_and_head_compute_no_view(frozen_config, frozen_run, tmp_path, computed_views):
    changes = {"train.seed": 1, "model.class_token": False, "model.global_stream": True}
    changes["train.patch_dropout"] = 0
    biacnet.train(frozen_config.override(changes), tmp_path / "run")
    assert not computed_views


@pytest.mark.slow
def test_damaged_files_are_recomputed(
    frozen_config, frozen_run, tmp_path, empty_cache, computed_views, capfd
):
    biacnet.train(frozen_config.override({"train.seed": 1}), tmp_path / "other")
    assert len(computed_views) == len(set(computed_views)) == 40 + 28
    computed_views.clear()
    truncated, overwritten, swapped, other, *_ = sorted(empty_cache.glob("*/*-[01]"))
    truncated.write_bytes(truncated.read_bytes()[:100])
    overwritten.write_bytes(bytes(8) + overwritten.read_bytes()[8:])
    shutil.copy(other, swapped)
    assert_same_result(biacnet.train(frozen_config, tmp_path / "run").folder, frozen_run)
    assert len(set(computed_views)) == 3 and "has corrupt files" in capfd.readouterr().err


@pytest.mark.slow
def test_unused_views_and_withheld_test_split_are_not_computed(
    frozen_config, tmp_path, empty_cache, computed_views
):
    config = frozen_config.override({"train.epochs": 1, "train.batch_size": 7})
    run = biacnet.train(config.override({"train.evaluate_test": False}), tmp_path / "run").folder
    splits = [row["split"] for row in read_csv(run / "splits.csv")]
    assert sorted(computed_views) == [(i, 0) for i, split in enumerate(splits) if split != "test"]
    biacnet.train(config, run)
    assert sorted(computed_views) == [(index, 0) for index in range(40)]
    assert_same_result(biacnet.train(config, tmp_path / "tested").folder, run)


@pytest.mark.slow
def test_interrupted_run_resumes_exactly_from_empty_cache(
    frozen_config, tmp_path, empty_cache, monkeypatch
):
    # With an early best epoch, the checkpoint has separate best weights.
    monkeypatch.setattr(TrainingProgress, "best_epoch", property(lambda x: min(len(x.history), 2)))
    config = frozen_config.override({"train.freeze_epochs": 1, "train.epochs": 4, "train.views": 3})
    expected_run = biacnet.train(config, tmp_path / "expected").folder
    interrupt_after_epoch(monkeypatch, 3)
    with pytest.raises(Interrupted):
        biacnet.train(config, tmp_path / "run")
    assert list(tmp_path.glob("run/checkpoints/*/best_weights"))
    shutil.rmtree(empty_cache)
    assert_same_result(biacnet.train(config, tmp_path / "run").folder, expected_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "backbone_args", "changes", "trained_prefixes"),
    [
        (
            "resnet18",
            "depths=[1,0,0,1]",
            {"train.views": None, "augment.mixup": 0.5},
            ("backbone.stages.3.",),
        ),
        (
            "densenet121",
            "growth_rate=8,block_config=[1,2],bn_size=1",
            {"train.trainable_blocks": 0, "train.micro_batch_size": 4},
            (),
        ),
        (
            "convnext_atto",
            "depths=[1,1,1,1],dims=[8,8,16,32]",
            {"train.precision": "bfloat16", "train.stochastic_depth": 0.2},
            ("backbone.stages.3.", "backbone.norm."),
        ),
    ],
)
def test_frozen_weights_and_statistics_of_each_family_are_unchanged(
    backbone, backbone_args, changes, trained_prefixes, frozen_config, image_directory, tmp_path
):
    source = write_backbone(tmp_path / "model", backbone=backbone, backbone_args=backbone_args)
    settings = {"model.backbone": source, "model.class_token": False, "train.stochastic_depth": 0}
    settings["train.patch_dropout"] = 0
    config = frozen_config.override(settings | {"train.epochs": 2} | changes)
    run = biacnet.train(config, tmp_path / "run").folder
    assert_trained_layers(run, source, trained_prefixes)
    assert_predict_matches_test_split(run, image_directory)

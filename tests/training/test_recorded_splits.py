import shutil
from dataclasses import replace

import pytest

from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.recorded_splits import restore_split, split_by_reference_groups
from biacnet_jax.utils.files import read_json, write_json


@pytest.fixture
def earlier_run(finished_run, tmp_path):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    write_json(
        run.path / "config.json", read_json(run.path / "config.json") | {"format_version": 4}
    )
    return run


def load_dataset(run, **changes):
    return SplitDataset.from_config(replace(run.read_config().data, **changes), 32)


def merge_groups(dataset):
    """Simulates the grouping of a later release: one group per class, too few for any split."""
    return replace(dataset, examples=[replace(x, group=x.label) for x in dataset.examples])


def test_earlier_run_keeps_split_when_groups_change(earlier_run):
    dataset = merge_groups(load_dataset(earlier_run))
    dataset = replace(dataset, config=replace(dataset.config, labels="labels.csv"))
    assert restore_split(dataset, earlier_run).to_records() == earlier_run.read_split_records()
    assert (
        split_by_reference_groups(dataset, earlier_run).to_records()
        == earlier_run.read_split_records()
    )


def test_new_fold_is_split_by_recorded_groups(earlier_run):
    dataset = load_dataset(earlier_run, folds=2, fold=2)
    assert (
        split_by_reference_groups(merge_groups(dataset), earlier_run).to_records()
        == dataset.split_and_scale().to_records()
    )

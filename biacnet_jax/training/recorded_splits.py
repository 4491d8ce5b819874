"""Applies the split of an existing run to a dataset."""

from collections.abc import Iterable
from dataclasses import replace

from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.training.dataset import SplitDataset

_SPLIT_KEYS = ("split_by", "split_seed", "folds", "fold")


def restore_split(dataset: SplitDataset, run: RunDirectory) -> SplitDataset:
    """Returns the unsplit `dataset` with the groups, splits and intensity ranges of `run`."""
    # Under the current grouping rules, an older run may get another split, or too few groups.
    is_reproducible = not (
        run.is_before_format_5() or run.read_stored_settings().is_split_inherited
    )
    if is_reproducible:
        dataset = dataset.assign_splits()
    records = run.read_split_records()
    # The split column of a label table may have been edited.
    check_splits = is_reproducible and bool(dataset.config.labels)
    dataset.check_records(records, run.path, check_splits)
    return _apply_recorded_ranges(dataset.apply_records(records), run)


def split_by_reference_groups(dataset: SplitDataset, reference: RunDirectory) -> SplitDataset:
    """Splits `dataset` by the groups of `reference`, a run of an earlier release in its study."""
    reference_config = reference.read_config().data
    if all(getattr(reference_config, key) == getattr(dataset.config, key) for key in _SPLIT_KEYS):
        return restore_split(dataset, reference)
    records = reference.read_split_records()
    dataset.check_records(records, reference.path, check_splits=False)
    # The stored groups define the split. The migrated ones, which reveal leakage, replace them.
    dataset = _assign_groups(dataset, reference.read_stored_split_records()).assign_splits()
    return _apply_recorded_ranges(_assign_groups(dataset, records), reference)


def _apply_recorded_ranges(dataset: SplitDataset, run: RunDirectory) -> SplitDataset:
    return dataset.apply_intensity_ranges(run.read_model_metadata().preprocessing.intensity_ranges)


def _assign_groups(dataset: SplitDataset, records: Iterable[SplitRecord]) -> SplitDataset:
    groups = {record.path: record.group for record in records}
    return replace(dataset, examples=[replace(x, group=groups[x.path]) for x in dataset.examples])

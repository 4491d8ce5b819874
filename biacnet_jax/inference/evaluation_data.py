"""Selects and groups the labeled images on which a trained model is evaluated."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import DataConfig
from biacnet_jax.data.dataset_index import group_by_dicom_identifiers
from biacnet_jax.data.duplicates import compute_duplicate_ids
from biacnet_jax.data.examples import Example, normalize_name
from biacnet_jax.data.grouping import (
    describe_groups,
    group_by_path,
    infer_group_pattern,
    match_group_keys,
)
from biacnet_jax.data.sources import list_source_images, load_examples
from biacnet_jax.data.sources.tables.matching import FileMatcher
from biacnet_jax.data.splits import group_duplicate_indices, merge_example_groups
from biacnet_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationData:
    """The images of one evaluation.

    Attributes:
        examples: The images to evaluate, with their groups.
        dataset: The images of all splits, to which the rows of a label table are matched.
        description: A phrase for logs and the report, such as `the test set`.
        is_external: Whether the data is other than the run's own test split.
        group_pattern: The pattern that grouped external data by path. It is None if there is none,
            and empty if the user has disabled grouping by path.
    """

    examples: list[Example]
    dataset: list[Example]
    description: str
    is_external: bool = False
    group_pattern: str | None = None


def load_test_data(run: RunDirectory) -> EvaluationData:
    """Returns the run's test split, with the labels and groups that the run recorded."""
    dataset = load_run_dataset(run)
    return EvaluationData(_select_test_split(run, dataset), dataset, "the test set")


def load_external_data(config: DataConfig, runs: Sequence[RunDirectory]) -> EvaluationData:
    """Returns the dataset's test split, or else its validation split, or else all of it."""
    dataset = load_examples(config.resolve_paths())
    examples, description = _select_external_split(dataset)
    examples, pattern = group_external_examples(examples, config, runs)
    group_pattern = "" if config.group_pattern == "" else pattern or None
    return EvaluationData(examples, dataset, description, True, group_pattern)


def load_run_dataset(run: RunDirectory) -> list[Example]:
    """Returns the examples of all splits, from the location that the run recorded."""
    try:
        return load_run_examples(run, run.read_config().data)
    except UserError as error:
        raise UserError(
            "The run's data cannot be loaded. If it has moved, repeat the run's `train` command "
            f"with the new --data, which only records the new location. {error}"
        ) from error


def load_run_examples(run: RunDirectory, config: DataConfig) -> list[Example]:
    """Returns the examples at `config`'s location, as the release that started `run` read them."""
    if not run.is_before_format_5():
        return load_examples(config)
    # The current loaders may interpret the directories or the table differently, or reject them.
    matcher = FileMatcher(list_source_images(config))
    return [
        Example(replace(file, path=record.path), record.label, record.group)
        for record in run.read_split_records()
        for file in matcher.find_files(record.path)[:1]
    ]


def group_external_examples(
    examples: Sequence[Example], config: DataConfig, runs: Sequence[RunDirectory]
) -> tuple[list[Example], str]:
    """Returns the result of `group_by_path`, with the first run's pattern as a fallback.

    An external dataset may have too few images for a pattern to be inferred from its paths.
    """
    paths, labels = [x.path for x in examples], [x.label for x in examples]
    if runs and config.group_pattern is None:
        run_pattern = runs[0].get_group_pattern()
        if _is_pattern_applicable(run_pattern, paths, labels):
            pattern, alternative = infer_group_pattern(paths, labels, [x.group for x in examples])
            if not (pattern and alternative):  # Otherwise `group_by_path` reports the ambiguity.
                config = replace(config, group_pattern=pattern or run_pattern)
    grouped, pattern = group_by_path(examples, config, will_split=False)
    if pattern:
        logger.debug(f"Group pattern of the external images: {pattern}")
        logger.info(f"Groups from the paths: {describe_groups(paths, pattern)}")
    return grouped, pattern


def group_by_content(examples: Sequence[Example], image_metadata: np.ndarray) -> list[Example]:
    """Merges the groups of duplicates and of each DICOM patient, for the confidence intervals.

    The duplicate search of the leakage check cannot be reused: it also links images through a
    training image, which would make the groups depend on the model.
    """
    duplicate_ids = compute_duplicate_ids(image_metadata["fingerprint"], image_metadata["sha256"])
    duplicates = group_duplicate_indices(duplicate_ids.tolist())
    labels = [example.label for example in examples]
    dicom_groups = group_by_dicom_identifiers(image_metadata["identifiers"], labels)
    return merge_example_groups(examples, [*duplicates, *dicom_groups])


def _select_test_split(run: RunDirectory, dataset: Sequence[Example]) -> list[Example]:
    records = [record for record in run.read_split_records() if record.split == "test"]
    if not records:
        raise UserError(f"The run in {run.path} has no test split. Pass other images.")
    by_path = {example.path: example for example in dataset}
    if missing := [record.path for record in records if record.path not in by_path]:
        raise UserError(
            "These test images are missing from the run's data. "
            f"Restore them:{format_list(missing)}"
        )
    if relabeled := [x.path for x in records if by_path[x.path].label != x.label]:
        logger.warning(
            "The labels of these test images have changed since training. The run's labels are "
            f"used; pass --data to use the new ones:{format_list(relabeled, 3)}"
        )
    return [replace(by_path[x.path], label=x.label, group=x.group) for x in records]


def _select_external_split(dataset: list[Example]) -> tuple[list[Example], str]:
    for split, split_name in (("test", "test"), ("val", "validation")):
        if examples := [example for example in dataset if example.split == split]:
            return examples, f"the {split_name} split of an external dataset"
    return dataset, "an external dataset"


def _is_pattern_applicable(pattern: str, paths: Sequence[str], labels: Sequence[str]) -> bool:
    """Returns whether `pattern` matches most paths, and never captures a class name."""
    keys = match_group_keys(pattern, paths)
    return len(keys) > len(paths) / 2 and {*keys.values()}.isdisjoint(map(normalize_name, labels))

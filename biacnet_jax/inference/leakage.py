"""Detects data leakage: evaluated images that a model has seen in training or validation.

An image counts as seen if it, a duplicate of it, or another image of its group was. Throughout,
`image_metadata` has one row of `IMAGE_METADATA_DTYPE` for each of `examples`.
"""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.data.dataset_index import DatasetIndex, group_by_dicom_identifiers
from biacnet_jax.data.duplicates import compute_duplicate_ids
from biacnet_jax.data.examples import Example, Split, normalize_name
from biacnet_jax.data.grouping import match_group_keys
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.inference.evaluation_data import EvaluationData
from biacnet_jax.inference.predictor import Predictor

logger = logging.getLogger(__name__)

ImageMask = Bool[np.ndarray, " N"]
_LONG_NUMBER = re.compile(r"(?<!\d)0*([1-9]\d{4,})")


class UnseenImages(NamedTuple):
    """For each evaluated image, whether it is new to a predictor."""

    by_own_runs: list[bool]
    by_all_runs: list[bool]
    """Also considers the runs that the predictor's runs were fine-tuned from."""


def find_unseen_images(
    predictor: Predictor, data: EvaluationData, image_metadata: np.ndarray
) -> UnseenImages:
    """Checks `data` against every run of `predictor`, and against the ancestors of each.

    Raises:
        UserError: If an image of the run's own test split has changed since training.
    """
    examples = data.examples
    is_unseen = np.ones(len(examples), bool)
    for run in predictor.runs:
        if data.is_external:
            is_unseen &= _find_unseen_in_external_data(
                run, examples, image_metadata, group_pattern=data.group_pattern
            )
        else:
            is_unseen &= _find_unseen_in_test_split(run, examples, image_metadata)
    if not predictor.runs or len(predictor.runs) < len(predictor.model_paths):
        logger.warning(
            "Overlap with the training images cannot be checked for a model that is not in a run "
            "directory"
        )
    elif data.is_external and is_unseen.all():
        logger.info(
            "No image is a duplicate of the run's images, or has one of their identifiers. "
            "A patient under another identifier cannot be detected."
        )
    by_own_runs = by_all_runs = is_unseen.tolist()
    for run in predictor.runs:
        by_all_runs = find_unseen_by_ancestors(run, examples, image_metadata, by_all_runs)
    return UnseenImages(by_own_runs, by_all_runs)


def find_unseen_by_ancestors(
    run: RunDirectory,
    examples: Sequence[Example],
    image_metadata: np.ndarray,
    unseen: Sequence[bool],
    split: Split = "test",
) -> list[bool]:
    """Returns `unseen`, set to False for the images of any run that `run` was fine-tuned from."""
    is_unseen, visited = np.array(unseen, bool), {run.path.resolve()}
    while (parent := run.find_parent_run()) and parent.path not in visited:
        logger.debug(f"Checking for leakage from the parent run {parent.path}")
        is_unseen &= _find_unseen_in_external_data(parent, examples, image_metadata, split)
        visited.add(parent.path)
        run = parent
    return is_unseen.tolist()


def _get_seen_groups(records: Sequence[SplitRecord], evaluated_split: Split = "test") -> set[str]:
    """Validation images leak into a test split, but not into a later run's validation split."""
    return {record.group for record in records if record.split not in ("test", evaluated_split)}


def _find_unseen_in_test_split(
    run: RunDirectory, examples: Sequence[Example], image_metadata: np.ndarray
) -> list[bool]:
    records = run.read_split_records()
    recorded_checksums = {record.path: record.sha256.encode() for record in records}
    checksums = zip(examples, image_metadata["sha256"], strict=True)
    if changed := [x.path for x, checksum in checksums if recorded_checksums[x.path] != checksum]:
        raise UserError(
            f"These test images have changed since {run.path} was trained. Restore the originals, "
            f"or pass --data to evaluate them as external data:{format_list(changed)}"
        )
    seen_groups = _get_seen_groups(records)
    return [example.group not in seen_groups for example in examples]


def _find_unseen_in_external_data(
    run: RunDirectory,
    examples: Sequence[Example],
    image_metadata: np.ndarray,
    split: Split = "test",
    group_pattern: str | None = None,
) -> list[bool]:
    """`group_pattern` is that of `examples`. If it is empty, paths are not compared."""
    records = run.read_split_records()
    seen_groups = _get_seen_groups(records, split)
    seen_paths = {record.path for record in records if record.group in seen_groups}
    is_seen = _match_duplicates(run, records, seen_groups, image_metadata)
    is_seen |= _match_dicom_patients(run, seen_paths, image_metadata)
    if group_pattern != "":
        is_seen |= _match_path_identifiers(run, seen_paths, examples, image_metadata, group_pattern)
    # An ungrouped image has its path as its group, which identifies nothing in other data.
    leaked_groups = seen_groups - {record.path for record in records}
    leaked_groups |= {examples[index].group for index in np.flatnonzero(is_seen).tolist()}
    leaked_groups = set(map(normalize_name, leaked_groups))
    return [normalize_name(example.group) not in leaked_groups for example in examples]


def _match_duplicates(
    run: RunDirectory,
    records: Sequence[SplitRecord],
    seen_groups: set[str],
    image_metadata: np.ndarray,
) -> ImageMask:
    """Returns whether each image is a duplicate of an image in `seen_groups`."""
    duplicate_ids = compute_duplicate_ids(
        np.concatenate([run.read_fingerprints(), image_metadata["fingerprint"]]),
        np.concatenate([[record.sha256.encode() for record in records], image_metadata["sha256"]]),
    )
    run_ids, evaluated_ids = np.split(duplicate_ids, [len(records)])
    return np.isin(evaluated_ids, run_ids[[record.group in seen_groups for record in records]])


def _match_dicom_patients(
    run: RunDirectory, seen_paths: set[str], image_metadata: np.ndarray
) -> ImageMask:
    """Returns whether each image shares a DICOM patient or study with one of `seen_paths`."""
    is_seen = np.zeros(len(image_metadata), bool)
    if not _has_dicom_identifiers(image_metadata):
        return is_seen
    # A run stores no DICOM tags, not even hashed ones, so its data is read again.
    config = run.read_config()
    try:
        run_data = DatasetIndex.from_config(config.data, config.model.image_size)
    except UserError:
        logger.warning("The run's own data cannot be read, so DICOM patients were not compared")
        return is_seen
    offset = len(run_data.examples)
    identifiers = [run_data.cache.metadata["identifiers"], image_metadata["identifiers"]]
    for indices in group_by_dicom_identifiers(np.concatenate(identifiers)):
        if any(index < offset and run_data.examples[index].path in seen_paths for index in indices):
            is_seen[[index - offset for index in indices if index >= offset]] = True
    return is_seen


def _match_path_identifiers(
    run: RunDirectory,
    seen_paths: set[str],
    examples: Sequence[Example],
    image_metadata: np.ndarray,
    group_pattern: str | None,
) -> ImageMask:
    """Returns whether each image has a patient, slide or video ID from one of `seen_paths`."""
    is_seen = np.zeros(len(examples), bool)
    paths = [example.path for example in examples]
    patterns = {run.get_group_pattern(), group_pattern or ""}
    seen_keys = {
        key for pattern in patterns for key in match_group_keys(pattern, [*seen_paths]).values()
    }
    # In another directory layout, a pattern may capture the class name instead of an ID.
    labels = {normalize_name(example.label) for example in examples}
    for pattern in patterns:
        for index, key in match_group_keys(pattern, paths).items():
            is_seen[index] |= key in seen_keys and key not in labels
    # A long number identifies a patient in any layout, and also as a DICOM PatientID.
    seen_numbers = {number for key in seen_keys for number in _LONG_NUMBER.findall(key)}
    if _has_dicom_identifiers(image_metadata):
        from biacnet_jax.data.decoding.dicom import hash_identifier  # pydicom is slow to import.

        digests = [hash_identifier(number).encode() for number in seen_numbers]
        is_seen |= np.isin(image_metadata["identifiers"][:, 0], digests)
    return is_seen | [not seen_numbers.isdisjoint(_LONG_NUMBER.findall(path)) for path in paths]


def _has_dicom_identifiers(image_metadata: np.ndarray) -> bool:
    return bool((image_metadata["identifiers"] != b"").any())

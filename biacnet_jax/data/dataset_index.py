"""Indexes a dataset: decodes every image, and groups those that must stay in one split."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from biacnet_jax.config import DataConfig
from biacnet_jax.data.cache import ImageCache, cache_duplicate_ids, cache_images
from biacnet_jax.data.decoding.images import UnreadableImageError, raise_if_unreadable
from biacnet_jax.data.decoding.scaling import IntensityRanges, IntensityStats, fit_intensity_ranges
from biacnet_jax.data.duplicates import is_blank
from biacnet_jax.data.examples import SPLITS, Example, get_class_names
from biacnet_jax.data.grouping import group_by_path
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.splits import (
    assign_splits,
    assign_test_fold,
    get_unseen_group_mask,
    group_duplicate_indices,
    merge_example_groups,
)
from biacnet_jax.errors import UserError

logger = logging.getLogger(__name__)

_MIN_PLACEHOLDER_STUDY_COUNT = 5
# The formats that `Scaling.is_legacy` affects even where they need no intensity range.
_LEGACY_FORMATS = (b"DICOM", b"JPEG2000", b"PPM")


@dataclass(frozen=True)
class DatasetIndex:
    """The examples of a dataset with their cached images, as `check` and `train` use them."""

    config: DataConfig
    examples: list[Example]
    """The readable examples."""
    cache: ImageCache
    """One row for each example. If any image needs an intensity range, there are no pixels until
    `apply_intensity_ranges` is called."""
    unreadable: list[UnreadableImageError]
    duplicate_sets: list[list[int]]
    """The row indices of each image that occurs more than once."""
    group_pattern: str
    """The pattern that maps paths to groups, or an empty string."""
    preprocessing: Preprocessing
    """The preprocessing of the cached pixels."""

    @classmethod
    def from_config(cls, config: DataConfig, image_size: int) -> Self:
        """Indexes the dataset that `config` names. An `image_size` of 0 caches no pixels."""
        return cls.from_examples(config, load_examples(config), image_size)

    @classmethod
    def from_examples(cls, config: DataConfig, examples: list[Example], image_size: int) -> Self:
        """Indexes `examples`, which is the result of `load_examples(config)`."""
        examples, group_pattern = group_by_path(examples, config)
        preprocessing = Preprocessing(image_size, window=config.window, intensity_ranges=())
        files = [example.file for example in examples]
        cache, failures = cache_images(
            files, _get_source_id(config), preprocessing, defer_scaling=True
        )
        unreadable = list(failures.values())
        if len(unreadable) == len(examples):
            raise_if_unreadable(unreadable)
        examples = [example for index, example in enumerate(examples) if index not in failures]
        duplicate_sets = group_duplicate_indices(cache_duplicate_ids(cache).tolist())
        labels = [example.label for example in examples]
        dicom_groups = group_by_dicom_identifiers(cache.metadata["identifiers"], labels)
        examples = merge_example_groups(examples, [*duplicate_sets, *dicom_groups])
        return cls(
            config, examples, cache, unreadable, duplicate_sets, group_pattern, preprocessing
        )

    def check_readable(self) -> None:
        """Raises `UserError` if a file is unreadable, unless `data.skip_unreadable` is set."""
        if not self.config.skip_unreadable:
            raise_if_unreadable(self.unreadable, ", or set data.skip_unreadable=true")

    def split_and_scale(self, inherited_ranges: IntensityRanges = ()) -> Self:
        """Assigns the splits, and applies intensity ranges fitted on the training split."""
        dataset = self.assign_splits()
        rows = [row for row, example in enumerate(dataset.examples) if example.split == "train"]
        ranges = fit_intensity_ranges(
            self.cache.metadata["encoding"][rows].astype(str),
            self.cache.metadata["intensity_stats"][rows],
            np.array([dataset.examples[row].label for row in rows]),
            inherited_ranges,
        )
        return dataset.apply_intensity_ranges(ranges)

    def apply_intensity_ranges(self, ranges: IntensityRanges | None) -> Self:
        """Decodes the images that `ranges` affect. See `Preprocessing.intensity_ranges`."""
        preprocessing = replace(self.preprocessing, intensity_ranges=ranges)
        cache, is_affected = self.cache, self.cache.metadata["encoding"] != b""
        if preprocessing.scaling.is_legacy:
            for name in _LEGACY_FORMATS:
                is_affected |= np.strings.startswith(cache.metadata["format"], name)
        if preprocessing.image_size and is_affected.any():
            files = [example.file for example in self.examples]
            cache, failures = cache_images(files, _get_source_id(self.config), preprocessing)
            raise_if_unreadable(list(failures.values()))
        return replace(self, cache=cache, preprocessing=preprocessing)

    def assign_splits(self) -> Self:
        if len(classes := get_class_names(self.examples)) < 2:
            raise UserError(
                f"The dataset has one class, {classes[0]}, and a classifier needs two. Pass --data "
                "with a directory that has one subdirectory per class, or --labels with a label "
                "table."
            )
        config, examples = self.config, self.examples
        seed, by_group = config.split_seed, config.split_by == "group"
        if config.folds:
            if any(example.split for example in examples):
                logger.warning("The folds cover the whole dataset. Its own splits are ignored.")
            examples = assign_test_fold(examples, config.fold, config.folds, seed, by_group)
        return replace(self, examples=assign_splits(examples, seed, by_group))

    def has_groups(self) -> bool:
        """Returns whether any group has several images that are not duplicates of each other."""
        unique_image_count = len(self.examples) - sum(len(x) - 1 for x in self.duplicate_sets)
        return len({example.group for example in self.examples}) < unique_image_count

    def find_label_conflicts(self) -> list[list[int]]:
        """Returns the duplicate sets that have more than one label."""
        return [
            rows
            for rows in self.duplicate_sets
            if len({self.examples[row].label for row in rows}) > 1
        ]

    def find_blank_paths(self) -> list[str]:
        rows = np.flatnonzero(is_blank(self.cache.metadata["fingerprint"]))
        return [self.examples[row].path for row in rows]

    def find_out_of_range_paths(self) -> list[str]:
        """Returns the paths of the images that are clipped or flat in their intensity range."""
        metadata, scaling = self.cache.metadata, self.preprocessing.scaling
        encodings, intensity_stats = metadata["encoding"].astype(str), metadata["intensity_stats"]
        return [
            self.examples[row].path
            for row in np.flatnonzero(encodings != "")
            if scaling.select_window(encodings[row], IntensityStats(*intensity_stats[row]))[1]
        ]

    def find_leaked_examples(self) -> dict[str, list[Example]]:
        """Returns, for `val` and `test`, the examples whose group is also in an earlier split."""
        leaks: dict[str, list[Example]] = {}
        for split in SPLITS[1:]:
            members = [example for example in self.examples if example.split == split]
            pairs = zip(members, get_unseen_group_mask(self.examples, split), strict=True)
            if leaked := [example for example, is_unseen in pairs if not is_unseen]:
                leaks[split] = leaked
        return leaks


def _get_source_id(config: DataConfig) -> str:
    return repr((config.dataset, config.path, config.url))


def group_by_dicom_identifiers(
    identifiers: np.ndarray, labels: Sequence[str] = ()
) -> list[list[int]]:
    """Returns the row indices of each patient and each study that has several images.

    Args:
        identifiers: (N, 2) digests of the patient and study identifiers, empty where missing.
        labels: If given, a patient ID that covers whole classes is treated as a placeholder.
    """
    groups = []
    for tag, digests in zip(("PatientID", "StudyInstanceUID"), identifiers.T, strict=True):
        found = [rows for rows in group_duplicate_indices(digests.tolist()) if digests[rows[0]]]
        if len(found) == 1 and len(found[0]) == np.count_nonzero(digests):
            logger.warning(f"All DICOM files have the same {tag}. It is ignored as a placeholder.")
        elif tag == "PatientID" and labels:
            groups += _drop_class_wide_patients(found, identifiers, labels)
        else:
            groups += found
    return groups


def _drop_class_wide_patients(
    patients: list[list[int]], identifiers: np.ndarray, labels: Sequence[str]
) -> list[list[int]]:
    """Drops each patient ID that covers whole classes and many studies, as a placeholder."""
    class_sizes = Counter(labels[row] for row, digest in enumerate(identifiers[:, 0]) if digest)
    real_patients = []
    for rows in patients:
        classes = sorted({labels[row] for row in rows})
        is_class_wide = len(rows) == sum(class_sizes[name] for name in classes)
        if (
            is_class_wide
            and len({identifiers[row, 1] or row for row in rows}) >= _MIN_PLACEHOLDER_STUDY_COUNT
        ):
            logger.warning(
                f"All DICOM files of {', '.join(classes)} have the same PatientID. "
                "It is ignored as a placeholder."
            )
        else:
            real_patients.append(rows)
    return real_patients

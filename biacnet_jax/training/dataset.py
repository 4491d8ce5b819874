"""The decoded and split images of a run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.data.cache import read_rows
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.examples import Example, Split
from biacnet_jax.data.preprocessing import Color
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.inference.batching import DeviceBatch
from biacnet_jax.inference.classifier import Classifier
from biacnet_jax.runtime.distributed import all_gather_rows, get_process_shard
from biacnet_jax.tasks import Task, create_task
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.console import create_progress_bar


@dataclass(frozen=True)
class SplitDataset(DatasetIndex):
    """A `DatasetIndex` with access to each split, once every example has one."""

    @cached_property
    def task(self) -> Task:
        return create_task(example.label for example in self.examples)

    @cached_property
    def targets(self) -> np.ndarray:
        """The label of each example, as `task` encodes it."""
        return self.task.encode_labels([example.label for example in self.examples])

    def get_indices(self, split: Split) -> np.ndarray:
        return np.flatnonzero([example.split == split for example in self.examples])

    def get_examples(self, split: Split) -> list[Example]:
        return [example for example in self.examples if example.split == split]

    def load_batches(
        self, classifier: Classifier, split: Split, max_size: int | None = None
    ) -> Iterator[DeviceBatch]:
        """Yields this process's shard of `split`, on the devices of `classifier`."""
        shard = get_process_shard(self.get_indices(split))
        indices = create_progress_bar(f"Evaluating {split}", iterable=shard)
        images = (read_rows(self.cache.eval_images, index) for index in indices)
        return classifier.to_batches(images, max_size=max_size)

    def predict_split(
        self, classifier: Classifier, split: Split, batches: Iterable[DeviceBatch] | None = None
    ) -> LabeledPredictions:
        """Returns the predictions of all processes. `batches` is a result of `load_batches`."""
        shard = classifier.predict_batches(batches or self.load_batches(classifier, split))
        return self.gather_predictions(shard, split)

    def gather_predictions(self, shard: Predictions, split: Split) -> LabeledPredictions:
        """Joins the predictions for each process's shard of `split`."""
        examples = self.get_examples(split)
        predictions = replace(shard, logits=all_gather_rows(shard.logits, len(examples)))
        return LabeledPredictions.from_examples(examples, predictions)

    def compute_mean_and_std(self, max_images: int | None, seed: int) -> tuple[Color, Color]:
        """Returns the statistics of each channel, over a seeded sample of the training split."""
        images = self.cache.eval_images
        indices = np.random.default_rng(seed).permutation(self.get_indices("train"))[:max_images]
        histograms = sum(np.array(Image.fromarray(images[index]).histogram()) for index in indices)
        frequencies = np.reshape(histograms, (3, 256)) / (len(indices) * images[0, ..., 0].size)
        levels = np.arange(256) / 255
        mean = frequencies @ levels
        std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(1))
        # A constant channel is left unscaled.
        return tuple(mean.tolist()), tuple(np.where(std > 1e-9, std, 1).tolist())

    def to_records(self) -> list[SplitRecord]:
        return [
            SplitRecord(example.path, example.label, example.group, str(example.split), checksum)
            for example, checksum in zip(self.examples, self.cache.checksums, strict=True)
        ]

    def check_records(
        self, records: Sequence[SplitRecord], run_path: Path, check_splits: bool
    ) -> None:
        """Raises `UserError` if the images, the labels or, optionally, the splits differ."""
        recorded = {record.path: record for record in records}
        current = {record.path: record for record in self.to_records()}
        differences = [f"{path} is missing" for path in recorded if path not in current]
        for path, record in current.items():
            if path not in recorded:
                differences.append(f"{path} is new")
            elif (record.label, record.sha256) != (recorded[path].label, recorded[path].sha256):
                differences.append(f"{path} has changed")
            elif check_splits and record.split != recorded[path].split:
                differences.append(f"{path} has moved to {record.split}")
        if differences:
            raise UserError(
                f"{run_path} contains a run on other images. Check --data and --labels to resume "
                f"it, or pass --out with a new directory:{format_list(differences)}"
            )

    def apply_records(self, records: Sequence[SplitRecord]) -> Self:
        """Returns a copy with the groups and splits of `records`, which have the same paths."""
        recorded = {record.path: record for record in records}
        examples = [
            replace(x, group=recorded[x.path].group, split=recorded[x.path].split)  # type: ignore[arg-type]
            for x in self.examples
        ]
        return replace(self, examples=examples)

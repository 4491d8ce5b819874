"""The inputs of a report, apart from the predictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.data.audit.shortcuts import ShortcutAudit
from biacnet_jax.tasks.evaluation import MetricsDict


@dataclass(frozen=True)
class ReportContext:
    """The model and the data that a report describes.

    Attributes:
        title: The page's heading.
        split_description: Completes "The model was evaluated on", as "the test set" does.
        metadata: The evaluated model's metadata.
        run: The run that trained the model, or None for a standalone model directory.
        precision: The precision of the evaluation, which may differ from that of training.
        flips: Whether the evaluation used test-time augmentation.
        shortcuts: The result of the shortcut audit, if there was one.
    """

    title: str
    split_description: str
    metadata: ModelMetadata
    run: RunDirectory | None
    precision: str = "float32"
    flips: bool = False
    shortcuts: ShortcutAudit | None = None


@dataclass(frozen=True)
class ReportedSplit:
    """The metrics of the split that a report shows: the test split, or else validation.

    Attributes:
        is_validation: Whether the split is the validation split.
        all_metrics: The metrics on all images of the split.
        unseen_metrics: The metrics without the leaked images, or None if no image is leaked.
    """

    is_validation: bool
    all_metrics: MetricsDict
    unseen_metrics: MetricsDict | None

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, MetricsDict]) -> Self:
        """Selects the split from the content of `metrics.json`."""
        split = "test" if "test" in metrics else "val"
        return cls(split == "val", metrics[split], metrics.get(f"{split}_unseen"))

    @property
    def metrics(self) -> MetricsDict:
        """The reported metrics, which exclude the leaked images unless all images are leaked."""
        unseen = self.unseen_metrics
        return unseen if unseen and unseen["n"] else self.all_metrics

    @property
    def leaked_count(self) -> int:
        return self.all_metrics["n"] - self.unseen_metrics["n"] if self.unseen_metrics else 0

    @property
    def has_excluded_images(self) -> bool:
        return self.metrics is not self.all_metrics

"""The inputs and the result of reading a checkpoint's metadata."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from biacnet_jax.artifacts.exports import get_embedded_metadata
from biacnet_jax.config import ModelConfig
from biacnet_jax.config.backbone_args import BackboneArgs
from biacnet_jax.config.schema import Variant
from biacnet_jax.data.preprocessing import Color, Preprocessing
from biacnet_jax.interop.architecture_detection import DetectedArchitecture
from biacnet_jax.tasks.predictions import Calibration, DecisionRule

DEFAULT_IMAGE_SIZE = 224


@dataclass(frozen=True)
class MetadataOverrides:
    """The options of `convert`."""

    classes: tuple[str, ...] = ()
    variant: Variant | None = None
    mean: Color | None = None
    std: Color | None = None
    image_size: int | None = None
    backbone_args: BackboneArgs = field(default_factory=BackboneArgs)
    purpose: Literal["training", "embedding", "prediction"] = "training"
    """Training needs neither the published resizing nor the classifier, and embedding only the
    resizing. What is not needed may be unsupported."""


@dataclass(frozen=True)
class CheckpointInfo:
    path: Path
    entries: dict[str, Any]
    """The file's entries other than its state dict."""
    detected: DetectedArchitecture

    @property
    def dataset(self) -> str:
        return str(self.entries.get("dataset", ""))

    @property
    def is_export(self) -> bool:
        """Whether `biacnet export` wrote the file."""
        return get_embedded_metadata(self.entries) is not None

    def count_classes(self, classifier_prefix: str) -> int | None:
        """Returns the number of the classifier's outputs, or None if there is no classifier."""
        tensors = (self.detected.tensors.get(classifier_prefix + x) for x in ("weight", "bias"))
        return next((len(x) for x in tensors if x is not None and x.ndim), None)


@dataclass(frozen=True)
class CheckpointMetadata:
    architecture: ModelConfig
    preprocessing: Preprocessing
    class_count: int | None
    """None unless the checkpoint has a usable classifier."""
    classes: tuple[str, ...] | None
    reasons: dict[str, str]
    """The origin of each setting, by `InferredSetting.subject`."""
    calibration: Calibration = field(default_factory=Calibration)
    decision_rule: DecisionRule = field(default_factory=DecisionRule)
    resamples_positions: bool = False
    """Whether the library resamples the position embedding for `preprocessing.image_size`."""

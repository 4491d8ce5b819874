"""The format of `model.json`, which `config.json` and the exports also embed."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from biacnet_jax.artifacts.model_migrations import MODEL_FORMAT_VERSION, migrate_metadata
from biacnet_jax.config import ModelConfig
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.errors import UserError
from biacnet_jax.tasks import MulticlassTask, Task
from biacnet_jax.tasks.predictions import Calibration, DecisionRule

FORMAT_ERRORS = (KeyError, TypeError, AttributeError, ValueError, UserError)
"""The exceptions that `ModelMetadata.from_dict` raises for malformed content."""

# The attribute of `Preprocessing` for each stored key.
_PREPROCESSING_KEYS = {
    "image_size": "image_size",
    "mean": "mean",
    "std": "std",
    "interpolation": "interpolation",
    "centre_crop": "center_crop",
    "window": "window",
    "intensity_ranges": "intensity_ranges",
    "crop_mode": "crop_mode",
    "crop_rounding": "crop_rounding",
}


@dataclass(frozen=True)
class ModelMetadata:
    """Everything that defines a model apart from its weights.

    Attributes:
        classes: The class names, in the order of the logits.
        architecture: The config of the network, with its defaults resolved.
        preprocessing: The conversion from an image to the network's input.
        origin: The weights that the model was initialized or converted from.
        calibration: The conversion from logits to probabilities, fitted on the validation split.
        decision_rule: The rule that selects the predicted class.
    """

    classes: tuple[str, ...]
    architecture: ModelConfig
    preprocessing: Preprocessing
    origin: str
    calibration: Calibration = field(default_factory=Calibration)
    decision_rule: DecisionRule = field(default_factory=DecisionRule)

    @property
    def task(self) -> Task:
        """The model's task. No format stores it, since every model is a multiclass classifier."""
        return MulticlassTask(self.classes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of `model.json`, in built-in types, which a `.pth` can pickle."""
        return {
            "format_version": MODEL_FORMAT_VERSION,
            "classes": self.classes,
            "architecture": _serialize_architecture(self.architecture),
            "preprocessing": _serialize_preprocessing(self.preprocessing),
            "origin": self.origin,
            "calibration": _serialize_calibration(self.calibration, len(self.classes)),
            "decision_rule": {"type": self.decision_rule.type},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parses the content of `model.json`.

        Args:
            stored: The content, in any model format up to the current one.

        Returns:
            The metadata, migrated to the current format.

        Raises:
            Exception: One of `FORMAT_ERRORS`, if `stored` is malformed or has a newer format.
        """
        content = migrate_metadata(stored)
        return cls(
            classes=tuple(content["classes"]),
            architecture=ModelConfig(**content["architecture"]),
            preprocessing=_parse_preprocessing(content["preprocessing"]),
            origin=content["origin"],
            calibration=_parse_calibration(content["calibration"], len(content["classes"])),
            decision_rule=DecisionRule(content["decision_rule"]["type"]),
        )


def _serialize_architecture(architecture: ModelConfig) -> dict[str, Any]:
    """Returns the public config keys."""
    return dataclasses.asdict(architecture) | {"backbone_args": dict(architecture.backbone_args)}


def _serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    content = {key: getattr(preprocessing, name) for key, name in _PREPROCESSING_KEYS.items()}
    if ranges := preprocessing.intensity_ranges:
        content["intensity_ranges"] = [
            [str(x.encoding), float(x.low), float(x.high)] for x in ranges
        ]
    return content


def _parse_preprocessing(content: Mapping[str, Any]) -> Preprocessing:
    """Parses the `preprocessing` entry. A key that an earlier release lacked gets its default."""
    if unknown_keys := content.keys() - _PREPROCESSING_KEYS.keys():
        raise ValueError(f"preprocessing has the unknown keys {sorted(unknown_keys)}")
    attributes: dict[str, Any] = {
        _PREPROCESSING_KEYS[key]: tuple(value) if isinstance(value, list) else value
        for key, value in content.items()
    }
    return Preprocessing(**attributes)


def _serialize_calibration(calibration: Calibration, class_count: int) -> dict[str, Any]:
    return {
        "temperature": calibration.temperature,
        "offsets": calibration.offsets or (0.0,) * class_count,
        "prevalence": calibration.prevalence or None,
    }


def _parse_calibration(content: Mapping[str, Any], class_count: int) -> Calibration:
    temperature = float(content["temperature"])
    offsets = tuple(map(float, content["offsets"] or ()))
    prevalence = tuple(map(float, content["prevalence"] or ()))
    if not 0 < temperature < np.inf:
        raise ValueError(f"calibration.temperature must be positive and finite, not {temperature}")
    if len(offsets) != class_count or not np.isfinite(offsets).all():
        raise ValueError(f"calibration.offsets must be {class_count} finite numbers")
    if len(prevalence) not in (0, class_count):
        raise ValueError(f"calibration.prevalence must be null or {class_count} numbers")
    return Calibration(temperature, offsets if any(offsets) or prevalence else (), prevalence)

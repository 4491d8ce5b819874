"""The metadata that each kind of checkpoint states or implies, before the user's overrides."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from biacnet_jax.artifacts.exports import PTH_METADATA_KEY, get_embedded_metadata
from biacnet_jax.artifacts.model_metadata import FORMAT_ERRORS, ModelMetadata
from biacnet_jax.config import DataConfig, ModelConfig
from biacnet_jax.data.preprocessing import Color, Preprocessing
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASET_CLASSES
from biacnet_jax.errors import UserError
from biacnet_jax.interop.architecture_resolution import resolve_backbone
from biacnet_jax.interop.backbone_metadata import read_backbone_metadata
from biacnet_jax.interop.checkpoint_info import (
    DEFAULT_IMAGE_SIZE,
    CheckpointInfo,
    CheckpointMetadata,
    MetadataOverrides,
)
from biacnet_jax.models.registry import parse_backbone_name
from weights_conversion import ConversionError

_STATISTICS_FILE = "normalization_stats.yaml"


def read_checkpoint_metadata(
    info: CheckpointInfo, overrides: MetadataOverrides
) -> CheckpointMetadata:
    if info.detected.naming != "reference":
        return read_backbone_metadata(info, overrides)
    if (class_count := info.count_classes("classifier.")) is None:
        raise ConversionError("It lacks classifier.weight and classifier.bias. Check the file.")
    if (embedded := get_embedded_metadata(info.entries)) is not None:
        return _parse_export_metadata(embedded, overrides, class_count)
    return _read_reference_metadata(info, overrides, class_count)


def get_variant_marker_key(variant: str | None) -> str:
    """Returns the key of the tensor that holds T, in any model that the reference cannot run."""
    return f"bice.{variant}_variant_steps"


def _parse_export_metadata(
    embedded: Any, overrides: MetadataOverrides, class_count: int
) -> CheckpointMetadata:
    try:
        stored = ModelMetadata.from_dict(embedded)
    except FORMAT_ERRORS as error:
        raise ConversionError(
            f"Its {PTH_METADATA_KEY} entry is corrupt ({error}). Export the model again."
        ) from error
    architecture = replace(
        stored.architecture,
        backbone=parse_backbone_name(stored.architecture.backbone),
        backbone_args=stored.architecture.backbone_args.merge(overrides.backbone_args),
    )
    subjects = ("Backbone", "Variant", "Classes", "Image size", "Mean and std", "Calibration")
    return CheckpointMetadata(
        architecture,
        stored.preprocessing,
        class_count,
        stored.classes,
        dict.fromkeys(subjects, "as stored by `biacnet export`"),
        stored.calibration,
        stored.decision_rule,
    )


def _read_reference_metadata(
    info: CheckpointInfo, overrides: MetadataOverrides, class_count: int
) -> CheckpointMetadata:
    backbone = resolve_backbone(info.detected, None, overrides.backbone_args)
    architecture = ModelConfig(variant="released").resolve_defaults()
    preprocessing = Preprocessing(info.detected.match.default_image_size or DEFAULT_IMAGE_SIZE)
    reasons = {
        "Backbone": backbone.reason,
        "Variant": "the function that the reference implementation computes",
        "Classes": f"assumed to be those of {info.dataset}, in the order of the sorted directory "
        "names; pass --classes if your directories sort differently",
        "Image size": "assumed; pass --image-size if the config had another train.image_size",
        "Mean and std": "assumed to be ImageNet's; pass --mean and --std if the config set others",
    }
    for variant in ("paper", "released"):
        if (steps := info.detected.tensors.get(get_variant_marker_key(variant))) is not None:
            architecture = ModelConfig(variant=variant, steps=int(steps))
            reasons["Variant"] = "from the marker in the state dict"
    statistics_path = info.path.with_name(_STATISTICS_FILE)
    if statistics_path.is_file() and not (overrides.mean or overrides.std):
        mean, std = _read_normalization_statistics(statistics_path, info.dataset)
        preprocessing = replace(preprocessing, mean=mean, std=std)
        reasons["Mean and std"] = f"from {statistics_path}"
    architecture = replace(architecture, backbone=backbone.name, backbone_args=backbone.arguments)
    classes = PUBLIC_DATASET_CLASSES.get(info.dataset)
    return CheckpointMetadata(architecture, preprocessing, class_count, classes, reasons)


def _read_normalization_statistics(path: Path, dataset: str) -> tuple[Color, Color]:
    remedy = "Move it to another directory, or pass --mean and --std."
    try:
        content = yaml.safe_load(path.read_bytes())
        validated = DataConfig(mean=content["mean"], std=content["std"])
    except (yaml.YAMLError, KeyError, TypeError, UserError):
        validated = DataConfig()
    if not (validated.mean and validated.std):
        raise ConversionError(f"{path} must contain a mean and a std of three numbers. {remedy}")
    if dataset and content.get("dataset", dataset) != dataset:
        raise ConversionError(
            f"It was trained on {dataset}, but {path} describes {content['dataset']}. {remedy}"
        )
    return validated.mean, validated.std

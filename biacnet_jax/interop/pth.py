"""Exports a model as a PyTorch checkpoint in the format of the reference implementation."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from biacnet_jax.artifacts.exports import build_pth_entries
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import STREAM_SWITCHES, ModelConfig
from biacnet_jax.config.reference import IMAGENET_MEAN, IMAGENET_STD
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASET_CLASSES
from biacnet_jax.errors import UserError
from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.interop.convert import Arrays, reraise_conversion_errors
from biacnet_jax.interop.imported_metadata import get_variant_marker_key
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.tasks.predictions import Calibration
from biacnet_jax.utils.files import write_atomically
from weights_conversion import to_torch
from weights_conversion.checkpoint_files import Checkpoint, write_checkpoint
from weights_conversion.state_dicts import get_unused_classifier_prefix

_IMAGENET_CLASS_COUNT = 1000


class _ReferenceBackbone(NamedTuple):
    name: str
    fixed_image_size: int | None


_REFERENCE_BACKBONES = {
    "vit_base_patch16_224": _ReferenceBackbone("vit_b_16", 224),
    "resnet101": _ReferenceBackbone("resnet101", None),
}


def write_pth(
    path: Path, metadata: ModelMetadata, weights: Arrays, run: RunDirectory | None
) -> list[str]:
    """Writes the checkpoint, and returns the lines that explain how to use it."""
    metadata, weights = _store_fixed_coefficients(metadata, weights)
    config = metadata.architecture
    arguments = get_torch_model_arguments(config)
    tensors = to_torch(weights, get_key_mapping(config), "reference")
    needs_timm = "timm_name" in arguments["backbone"]
    if not needs_timm:
        tensors |= _create_unused_classifier(config)
    if arguments.get("has_marker") or not (config.is_released and config.steps == 1):
        # The reference's strict loader rejects this key; otherwise it would compute wrong logits.
        tensors[get_variant_marker_key(config.variant)] = np.array(config.steps)
    datasets = (name for name, x in PUBLIC_DATASET_CLASSES.items() if x == metadata.classes)
    entries = build_pth_entries(metadata, arguments, run, next(datasets, None))
    with reraise_conversion_errors(), write_atomically(path) as file:
        write_checkpoint(file, Checkpoint(tensors, entries))
    return _format_instructions(metadata, path, needs_timm)


def get_torch_model_arguments(config: ModelConfig) -> dict[str, Any]:
    """Returns the arguments of the equivalent `TorchBIACNet`. The file stores these keys."""
    config = config.resolve_defaults()
    backbone = get_key_mapping(config).get_torch_twin_arguments()
    if backbone is None:
        raise UserError(
            f"weights_conversion.torch_twin does not implement {config.backbone}, so it cannot be "
            "exported as a .pth file. Use --format stablehlo."
        )
    flags = {
        "class_token": config.class_token,
        # Arguments such as num_heads change the function, but no shape that a loader could check.
        "has_marker": bool(config.backbone_args and _find_reference_incompatibility(config)),
    }
    return {
        "num_classes": config.num_classes,
        "variant": config.variant,
        "steps": config.steps,
        "image_size": config.image_size,
        "dropout": config.dropout,
        "merge": config.merge,
        **{switch: getattr(config, switch) for switch in STREAM_SWITCHES},
        "backbone": backbone,
        # Omitted if false: users' copies of an earlier `torch_twin` reject these arguments.
        **{name: True for name, is_set in flags.items() if is_set},
    }


def _store_fixed_coefficients(
    metadata: ModelMetadata, weights: Arrays
) -> tuple[ModelMetadata, Arrays]:
    """Moves a fixed α or β from the config to the weights, where the reference format has both."""
    config = metadata.architecture
    coefficients = {
        f"communication.{name}": np.array(value, np.float32)
        for name, value in (("alpha", config.alpha), ("beta", config.beta))
        if value is not None and config.communication and config.steps
    }
    config = replace(config, alpha=None, beta=None)
    return replace(metadata, architecture=config), weights | coefficients


def _create_unused_classifier(config: ModelConfig) -> Arrays:
    prefix = get_unused_classifier_prefix(get_key_mapping(config))
    num_features = get_backbone_config(config).num_features
    return {
        f"{prefix}weight": np.zeros((_IMAGENET_CLASS_COUNT, num_features), np.float32),
        f"{prefix}bias": np.zeros(_IMAGENET_CLASS_COUNT, np.float32),
    }


def _format_instructions(metadata: ModelMetadata, path: Path, needs_timm: bool) -> list[str]:
    config, preprocessing = metadata.architecture, metadata.preprocessing
    if reason := _find_reference_incompatibility(config):
        lines = [
            f"The reference implementation cannot run this model ({reason}), and fails to load it.",
            f"In PyTorch, use weights_conversion.torch_twin.load({str(path)!r})"
            + (", which needs timm for this backbone." if needs_timm else "."),
        ]
    else:
        backbone = _find_reference_backbone(config)
        assert backbone
        network = f"BICENet({config.num_classes}, {backbone.name!r})"
        lines = [f"The reference implementation's {network} loads its model_state."]
        if (preprocessing.mean, preprocessing.std) != (IMAGENET_MEAN, IMAGENET_STD):
            lines.append("Set dataset.mean and dataset.std in its config, or predictions differ.")
    if (calibration := metadata.calibration) != Calibration():
        offsets = ", ".join(f"{offset:.6f}" for offset in calibration.offsets)
        formula = f"logits / {calibration.temperature:.6f}" + (f" + [{offsets}]" if offsets else "")
        lines += [f"Probabilities: softmax({formula})", "Predicted class: argmax(logits)"]
    mean, std = list(preprocessing.mean), list(preprocessing.std)
    return [
        *lines,
        f"Input: {preprocessing.describe_resizing()}, mean {mean}, std {std}",
        f"Classes, in order: {', '.join(metadata.classes)}",
    ]


def _find_reference_incompatibility(config: ModelConfig) -> str | None:
    """Returns why the reference implementation cannot run the model, or None if it can."""
    if not config.is_released:
        return "it is the paper variant"
    if config.steps != 1:
        return f"model.steps is {config.steps}, not 1"
    for switch in STREAM_SWITCHES:
        if not getattr(config, switch):
            return f"model.{switch} is false"
    if (backbone := _find_reference_backbone(config)) is None:
        arguments = f" with {config.backbone_args}" if config.backbone_args else ""
        return f"{config.backbone}{arguments} is not among its backbones"
    if backbone.fixed_image_size not in (None, config.image_size):
        return f"its {backbone.name} takes only {backbone.fixed_image_size} px"
    return None


def _find_reference_backbone(config: ModelConfig) -> _ReferenceBackbone | None:
    """Compares networks, since `backbone_args` can change the one that a name stands for."""
    arguments = get_key_mapping(config).get_torch_twin_arguments()
    for name, backbone in _REFERENCE_BACKBONES.items():
        if get_key_mapping(ModelConfig(backbone=name)).get_torch_twin_arguments() == arguments:
            return backbone
    return None

"""Determines the architecture that a run trains, and loads its pretrained weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from biacnet_jax.artifacts.model_directory import is_model_or_run, read_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import Config, DataConfig, ModelConfig
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.errors import UserError, reraise_as_option_errors
from biacnet_jax.interop.checkpoint_info import MetadataOverrides
from biacnet_jax.interop.convert import (
    Arrays,
    import_weights,
    reraise_conversion_errors,
    resize_model,
)
from biacnet_jax.interop.sources import parse_hub_name
from biacnet_jax.models.registry import get_backbone_config, parse_backbone_name
from biacnet_jax.models.weights import get_weight_shapes, resample_weights
from weights_conversion import validate_shapes

logger = logging.getLogger(__name__)


def validate_backbone(config: ModelConfig) -> None:
    """Runs the checks that need no weights, so that they fail before any image is decoded."""
    if not config.pretrained and Path(config.backbone).is_absolute():
        raise UserError(
            f"model.pretrained=false discards the weights in {config.backbone}. "
            "Remove that setting, or set model.backbone to an architecture's name."
        )
    if config.pretrained and Path(config.backbone).exists():
        return
    name = parse_hub_name(config.backbone).architecture if config.pretrained else config.backbone
    if name:
        get_backbone_config(replace(config, backbone=name)).get_grid_size(config.image_size)


def load_backbone_model(
    source: str,
    *,
    mean: Sequence[float] | str | None = None,
    std: Sequence[float] | str | None = None,
    image_size: int | None = None,
    backbone_args: Mapping[str, Any] | str | None = None,
) -> tuple[ModelMetadata, Arrays]:
    """Loads a published backbone with its library's pooling and preprocessing.

    Args:
        source: Any value of `model.backbone`. A BIAC-Net keeps its streams.
        mean: The normalization mean of a checkpoint, in place of the published or assumed one.
        std: Its standard deviation.
        image_size: The input size in pixels. By default, the published one.
        backbone_args: The value of `model.backbone_args`.

    Returns:
        The metadata and the weights. Without a usable classifier, the metadata has no classes and
        the weights lack `classifier.*`.

    Raises:
        UserError: If `source` is unavailable, unsupported or ambiguous, or an argument is invalid.
    """
    settings: dict[str, Any] = {} if image_size is None else {"image_size": image_size}
    with reraise_as_option_errors():
        arguments = ModelConfig(backbone_args=backbone_args, **settings).backbone_args  # type: ignore[arg-type]
        data = DataConfig(mean=mean, std=std)  # type: ignore[arg-type]
    overrides = MetadataOverrides(
        mean=data.mean, std=data.std, backbone_args=arguments, purpose="embedding"
    )
    return resize_model(*_read_source_model(source, overrides), image_size)


def load_pretrained_weights(
    config: Config, classes: tuple[str, ...]
) -> tuple[ModelMetadata, Arrays]:
    """Returns the metadata of the model to train, and the weights that `model.backbone` gives it.

    These are all the source's weights that the new model has; the classifier is included only if
    the class names are the same.
    """
    architecture, data = config.model, config.data
    if architecture.num_classes not in (None, len(classes)):
        raise UserError(
            f"model.num_classes is {architecture.num_classes}, but the data has {len(classes)} "
            "classes. Leave it unset."
        )
    architecture = replace(architecture, num_classes=len(classes))
    if architecture.pretrained:
        overrides = MetadataOverrides(backbone_args=architecture.backbone_args)
        source, weights = _read_source_model(architecture.backbone, overrides)
        architecture = _inherit_architecture(architecture, source.architecture)
        weights = _adapt_weights(weights, source, architecture, classes)
        origin, default = source.origin, source.preprocessing
    else:
        backbone = parse_backbone_name(architecture.backbone)
        architecture = replace(architecture, backbone=backbone).resolve_defaults()
        weights, origin, default = {}, "random weights", Preprocessing(architecture.image_size)
    if default.window and not data.window:
        raise UserError(
            f"{origin} was trained with a window. Set data.window={default.window[0]:g},"
            f"{default.window[1]:g}, or another window."
        )
    mean, std = data.mean or default.mean, data.std or default.std
    # The run keeps the source's ranges where they suit its training split, and refits the others.
    ranges = () if data.window else default.intensity_ranges or ()
    preprocessing = Preprocessing(
        architecture.image_size, mean, std, window=data.window, intensity_ranges=ranges
    )
    return ModelMetadata(classes, architecture, preprocessing, origin), weights


def _read_source_model(source: str, overrides: MetadataOverrides) -> tuple[ModelMetadata, Arrays]:
    path = Path(source).expanduser()
    if is_model_or_run(path):
        metadata, weights = read_model(path)
        arguments = metadata.architecture.backbone_args.merge(overrides.backbone_args)
        architecture = replace(metadata.architecture, backbone_args=arguments)
        with reraise_conversion_errors(f"model.backbone_args contradicts {source}. "):
            validate_shapes(weights, get_weight_shapes(architecture))
        return replace(metadata, architecture=architecture, origin=source), weights
    imported = import_weights(source, overrides)
    for setting in imported.decisions:
        if setting.subject == "Backbone" and "assumed" in setting.reason:
            logger.warning(f"The file has no config. {setting}")
        if setting.subject == "Mean and std" and setting.reason.startswith("assumed"):
            keys = (
                "data.mean and data.std" if overrides.purpose == "training" else "--mean and --std"
            )
            logger.warning(f"The file has no mean and std: {keys} default to {setting.value}")
    return imported.description, imported.weights


def _inherit_architecture(config: ModelConfig, source: ModelConfig) -> ModelConfig:
    """Takes the source's backbone and, if it has streams, its variant and steps where unset."""
    if source.global_stream or source.local_stream or source.communication:
        config = replace(config, variant=config.variant or source.variant)
        if config.variant == source.variant and config.steps is None:
            config = replace(config, steps=source.steps)
    config = replace(config, backbone=source.backbone, backbone_args=source.backbone_args)
    return config.resolve_defaults()


def _adapt_weights(
    weights: Arrays, source: ModelMetadata, config: ModelConfig, classes: tuple[str, ...]
) -> Arrays:
    """Drops unused weights, resamples for the image size, and reorders the classifier's outputs."""
    shapes = get_weight_shapes(config)
    weights = resample_weights(config, {name: x for name, x in weights.items() if name in shapes})
    for name in {"classifier.kernel", "classifier.bias"} & set(weights):
        if set(source.classes) == set(classes) and source.architecture.merge == config.merge:
            weights[name] = weights[name][..., [source.classes.index(x) for x in classes]]
        else:
            del weights[name]
    return weights

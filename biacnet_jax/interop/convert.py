"""Imports checkpoints of the reference implementation, and published backbones."""

import csv
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from biacnet_jax.artifacts.model_directory import write_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import DataConfig, ModelConfig
from biacnet_jax.config.backbone_args import BackboneArgs
from biacnet_jax.config.schema import Variant
from biacnet_jax.errors import UserError, reraise_as_option_errors
from biacnet_jax.interop.architecture_detection import detect_architecture, get_key_mapping
from biacnet_jax.interop.checkpoint_info import CheckpointInfo, MetadataOverrides
from biacnet_jax.interop.imported_metadata import get_variant_marker_key
from biacnet_jax.interop.metadata_inference import InferredSetting, infer_metadata
from biacnet_jax.interop.sources import locate_weights
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import get_weight_shapes, resample_weights
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, check_directory_empty
from weights_conversion import ConversionError, from_torch
from weights_conversion.checkpoint_files import read_checkpoint
from weights_conversion.state_dicts import get_classifier_prefix, get_unused_classifier_prefix

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ImportedModel:
    """The result of `convert`.

    Attributes:
        description: The model's classes, architecture, preprocessing and calibration.
        weights: Its weights, by name.
        decisions: Each setting with its origin, as `biacnet convert` prints them.
    """

    description: ModelMetadata
    weights: Arrays
    decisions: list[InferredSetting]


@with_default_logging
def convert(
    source: PathLike,
    out: PathLike,
    *,
    classes: Sequence[str] | str | None = None,
    variant: Variant | None = None,
    mean: Sequence[float] | str | None = None,
    std: Sequence[float] | str | None = None,
    image_size: int | None = None,
    backbone_args: Mapping[str, Any] | str | None = None,
) -> ImportedModel:
    """Converts a PyTorch, timm or transformers checkpoint to a model directory.

    An option that is None is read from the checkpoint or the files beside it, or else assumed.

    Args:
        source: A weights file, a directory with published files, a timm name, or a repository on
            the Hugging Face hub.
        out: The model directory to write. It must be new or empty.
        classes: The class names in the order of the logits, as a sequence or as a CSV row.
        variant: "paper" or "released", for a BIAC-Net checkpoint.
        mean: The normalization mean of each RGB channel, in [0, 1]. It needs `std`.
        std: The normalization standard deviation of each RGB channel. It needs `mean`.
        image_size: The input size in pixels, if the tensors do not fix it.
        backbone_args: Backbone arguments that the checkpoint lacks or that replace its own, as a
            mapping or as "num_heads=12,act_layer=quick_gelu".

    Returns:
        The model's metadata and weights, and the origin of each setting.

    Raises:
        UserError: If `source` is unavailable, has no classifier or is unsupported, if its
            architecture is ambiguous, if an option contradicts it, or if `out` is not empty.
    """
    output_directory = check_directory_empty(Path(out).expanduser())
    with reraise_as_option_errors():
        normalization = DataConfig(mean=mean, std=std)  # type: ignore[arg-type]
        validated = ModelConfig(
            variant=variant,
            image_size=224 if image_size is None else image_size,
            backbone_args=backbone_args,  # type: ignore[arg-type]
        )
    if isinstance(classes, str):
        classes = [name.strip() for name in next(csv.reader([classes], skipinitialspace=True))]
    overrides = MetadataOverrides(
        classes=tuple(classes or ()),
        variant=variant,
        mean=normalization.mean,
        std=normalization.std,
        image_size=image_size,
        backbone_args=validated.backbone_args,
        purpose="prediction",
    )
    imported = import_weights(str(source), overrides)
    if not imported.description.classes:
        raise UserError(
            f"{source} has no classifier, so it cannot predict. "
            f"To train from it, pass it without conversion: --set model.backbone={source}"
        )
    metadata, weights = resize_model(imported.description, imported.weights)
    write_model(output_directory, metadata, weights)
    return ImportedModel(metadata, weights, imported.decisions)


def import_weights(source: str, overrides: MetadataOverrides) -> ImportedModel:
    """Reads and converts a checkpoint. If it has no classifier, the result has no classes.

    Position embeddings keep their published size, so that a caller resamples them only once.
    """
    with reraise_conversion_errors():
        path, origin, implied_arguments = locate_weights(source)
    backbone_args = BackboneArgs(implied_arguments).merge(overrides.backbone_args)
    with reraise_conversion_errors(f"{origin} cannot be converted. "):
        checkpoint = read_checkpoint(path)
        info = CheckpointInfo(path, checkpoint.metadata, detect_architecture(checkpoint.tensors))
        metadata, settings = infer_metadata(info, replace(overrides, backbone_args=backbone_args))
        logger.debug(f"{path} has {info.detected.naming} keys. " + ". ".join(map(str, settings)))
        weights = _convert_tensors(info, metadata)
    return ImportedModel(replace(metadata, origin=origin), weights, settings)


def resize_model(
    metadata: ModelMetadata, weights: Arrays, image_size: int | None = None
) -> tuple[ModelMetadata, Arrays]:
    """Adapts a model to `image_size`, which is by default that of its preprocessing."""
    image_size = image_size or metadata.preprocessing.image_size
    architecture = replace(metadata.architecture, image_size=image_size)
    get_backbone_config(architecture).get_grid_size(image_size)  # Rejects an invalid size.
    preprocessing = replace(metadata.preprocessing, image_size=image_size)
    return (
        replace(metadata, architecture=architecture, preprocessing=preprocessing),
        {name: np.asarray(x) for name, x in resample_weights(architecture, weights).items()},
    )


def _convert_tensors(info: CheckpointInfo, metadata: ModelMetadata) -> Arrays:
    key_mapping, naming = get_key_mapping(metadata.architecture), info.detected.naming
    shapes = get_weight_shapes(metadata.architecture)
    unused_prefixes = [get_unused_classifier_prefix(key_mapping)]
    unused_prefixes += map(get_variant_marker_key, ("paper", "released"))
    if not metadata.classes:
        shapes = {name: x for name, x in shapes.items() if not name.startswith("classifier.")}
        classifier_prefix = get_classifier_prefix(key_mapping, naming)
        unused_prefixes += [f"{classifier_prefix}weight", f"{classifier_prefix}bias"]
    tensors = {
        name: tensor
        for name, tensor in info.detected.tensors.items()
        if not name.startswith(tuple(unused_prefixes))
    }
    weights = from_torch(tensors, shapes, key_mapping, naming)
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise ConversionError(f"{name} is not finite. Use an earlier checkpoint.")
    return weights


@contextmanager
def reraise_conversion_errors(message_prefix: str = "") -> Iterator[None]:
    """Turns a `ConversionError` into a `UserError`."""
    try:
        yield
    except ConversionError as error:
        raise UserError(f"{message_prefix}{error}") from error

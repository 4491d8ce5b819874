"""Reads and writes a model directory: `model.json` and `weights.safetensors`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from biacnet_jax.artifacts.file_names import (
    METADATA_FILE,
    MODEL_DIRECTORY,
    SPLITS_FILE,
    WEIGHTS_FILE,
)
from biacnet_jax.artifacts.integrity import compute_checksum, find_corruption
from biacnet_jax.artifacts.model_metadata import FORMAT_ERRORS, ModelMetadata
from biacnet_jax.artifacts.model_migrations import MODEL_FORMAT_VERSION
from biacnet_jax.artifacts.weight_keys import from_stored_keys, to_stored_keys
from biacnet_jax.errors import UserError
from biacnet_jax.models.weights import get_weight_shapes
from biacnet_jax.utils.files import PathLike, read_versioned_json, replace_atomically, write_json
from weights_conversion import ConversionError, validate_shapes

# It is in the safetensors header, since a process may be killed between writing the two files.
_CHECKSUM_KEY = "crc32"


def write_model(directory: Path, metadata: ModelMetadata, weights: Mapping[str, Any]) -> None:
    """Writes both files, each atomically."""
    tensors = {key: np.asarray(x, order="C") for key, x in to_stored_keys(weights).items()}
    header = {_CHECKSUM_KEY: compute_checksum(tensors)}
    with replace_atomically(directory / WEIGHTS_FILE) as temporary_path:
        try:
            safetensors.numpy.save_file(tensors, temporary_path, header)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
    write_metadata(directory, metadata)


def write_metadata(directory: Path, metadata: ModelMetadata) -> None:
    write_json(directory / METADATA_FILE, metadata.to_dict())


def is_model_or_run(path: Path) -> bool:
    """Returns whether `path` is a model directory or a run directory, which may lack its model."""
    names = (METADATA_FILE, f"{MODEL_DIRECTORY}/{METADATA_FILE}", SPLITS_FILE)
    return any((path / name).is_file() for name in names)


def find_model_directory(model_path: PathLike) -> Path:
    """Returns `model_path` if it is a model directory, or the model directory of that run."""
    path = Path(model_path).expanduser()
    for directory in (path, path / MODEL_DIRECTORY):
        if (directory / METADATA_FILE).is_file():
            return directory
    if (path / SPLITS_FILE).is_file():
        raise UserError(f"The run in {path} has no model yet. Train it for at least one epoch.")
    problem = f"contains no {METADATA_FILE}" if path.is_dir() else "is not a directory"
    raise UserError(
        f"{path} {problem}. Pass a directory that `biacnet train` or `biacnet convert` wrote."
    )


def read_metadata(directory: Path) -> ModelMetadata:
    path = directory / METADATA_FILE
    content = read_versioned_json(path, MODEL_FORMAT_VERSION)
    try:
        metadata = ModelMetadata.from_dict(content)
        if len(set(metadata.classes)) != (class_count := metadata.architecture.num_classes):
            raise ValueError(f"classes must have {class_count} distinct names")
    except FORMAT_ERRORS as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a backup.") from error
    return metadata


def read_model(model_path: PathLike) -> tuple[ModelMetadata, dict[str, np.ndarray]]:
    """Returns the metadata and the verified weights of a model directory or a run directory."""
    directory = find_model_directory(model_path)
    metadata, path = read_metadata(directory), directory / WEIGHTS_FILE
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
        if fault := next(find_corruption(tensors, checksum), None):
            raise ConversionError(fault)
    except (OSError, safetensors.SafetensorError, ConversionError) as error:
        raise UserError(
            f"{path} is missing or corrupt. Restore it from a backup. {error}"
        ) from error
    shapes = get_weight_shapes(metadata.architecture)
    try:
        validate_shapes(tensors, to_stored_keys(shapes))
    except ConversionError as error:
        raise UserError(
            f"{path} does not match {METADATA_FILE}. Restore both from a backup or, if "
            f"{metadata.architecture.backbone} is a custom backbone, register it as it was in "
            f"training. {error}"
        ) from error
    return metadata, from_stored_keys(tensors, shapes)

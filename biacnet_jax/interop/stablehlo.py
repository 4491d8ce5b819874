"""Exports a model as one `jax.export` file, which runs without this package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from biacnet_jax.artifacts.exports import get_sidecar_path, write_sidecar
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.errors import format_truncated_list
from biacnet_jax.models.options import PORTABLE_OPTIONS
from biacnet_jax.models.weights import build_model
from biacnet_jax.utils.files import check_path_absent, write_atomically


def write_stablehlo(path: Path, metadata: ModelMetadata, weights: Mapping[str, Any]) -> list[str]:
    """Writes a function from resized uint8 images to probabilities, for any batch size.

    Returns the lines that explain how to use it.
    """
    sidecar_path = check_path_absent(get_sidecar_path(path))
    preprocessing, size = metadata.preprocessing, metadata.preprocessing.image_size

    def compute_probabilities(pixels: jax.Array) -> jax.Array:
        constants = jax.tree.map(jnp.asarray, dict(weights))
        model = build_model(metadata.architecture, constants, PORTABLE_OPTIONS)
        logits = model(preprocessing.normalise(pixels))
        return metadata.task.apply_activation(metadata.calibration.scale_logits(logits))

    pixels = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {size}, {size}, 3"), jnp.uint8)
    exported = jax.export.export(jax.jit(compute_probabilities), platforms=("cpu", "cuda"))(pixels)
    with write_atomically(path) as file:
        file.write(exported.serialize())
    write_sidecar(path, metadata)
    resizing = preprocessing.describe_resizing()
    offsets = " - calibration.offsets" if metadata.calibration.offsets else ""
    return [
        f"Input: uint8 RGB of shape (batch, {size}, {size}, 3); {resizing}",
        f"Output: the probabilities of {format_truncated_list(metadata.classes)}",
        f"Predicted class: argmax(log(probabilities){offsets})",
        f"{sidecar_path} lists these settings. The model includes normalization and calibration.",
    ]

"""The BIAC-Net of a `BACKBONE:SIZE` argument, with random weights."""

from pathlib import Path

import biacnet_jax as biacnet
from benchmarks.speed.workload import CLASS_COUNT
from biacnet_jax.artifacts.model_directory import write_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.interop.pretrained import load_pretrained_weights
from biacnet_jax.models.weights import initialize_weights


def create_metadata(model: str) -> ModelMetadata:
    backbone, _, size = model.partition(":")
    settings = {"model.backbone": backbone, "model.image_size": size, "model.pretrained": False}
    config = biacnet.Config().override(settings)
    return load_pretrained_weights(config, tuple(map(str, range(CLASS_COUNT))))[0]


def write_random_model(directory: Path, metadata: ModelMetadata) -> None:
    write_model(directory, metadata, initialize_weights(metadata.architecture, 0, {}))

"""The metadata in exported files: the entries of a `.pth` file, and the StableHLO sidecar."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.utils.files import write_json

PTH_METADATA_KEY = "biacnet_jax"


def build_pth_entries(
    metadata: ModelMetadata,
    torch_model_arguments: Mapping[str, Any],
    run: RunDirectory | None,
    dataset: str | None,
) -> dict[str, Any]:
    """Returns the entries of a `.pth` export other than its state dict.

    Args:
        metadata: The metadata of the exported model.
        torch_model_arguments: The arguments with which `torch_twin.load` builds the network.
        run: The run that trained the model, if known. It provides the epoch and its macro-F1.
        dataset: The name of the public dataset that has the model's classes, if any.
    """
    best = None
    if run and run.history_path.is_file():
        best = find_best_epoch(run.read_history(), metadata.task.selection_metric)
    return {
        "epoch": int(best["epoch"]) if best else None,
        "f1": float(best["val_macro_f1"]) if best and best["val_macro_f1"] else None,
        "dataset": dataset or "custom",
        # `origin` may be a path on the author's machine.
        PTH_METADATA_KEY: replace(metadata, origin="").to_dict()
        | {"twin": dict(torch_model_arguments)},
    }


def get_embedded_metadata(entries: Mapping[str, Any]) -> Any | None:
    """Returns the input for `ModelMetadata.from_dict`, or None if `export` did not write it."""
    return entries.get(PTH_METADATA_KEY)


def get_sidecar_path(export_path: Path) -> Path:
    return Path(f"{export_path}.json")


def write_sidecar(export_path: Path, metadata: ModelMetadata) -> None:
    """Writes `metadata` beside the StableHLO file `export_path`."""
    write_json(get_sidecar_path(export_path), metadata.to_dict())

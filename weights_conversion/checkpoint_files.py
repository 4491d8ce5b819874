"""Reads and writes PyTorch checkpoints and safetensors files."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
import safetensors.numpy

from weights_conversion.key_mapping import rename_keys
from weights_conversion.shape_validation import ConversionError

SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar", ".safetensors")
INDEX_SUFFIX = ".index.json"
"""The end of the name of a sharded checkpoint's index."""
NEEDS_PYTORCH = "needs PyTorch: pip install torch. Its smaller CPU build is enough."

_STATE_DICT_KEYS = ("model_state", "state_dict", "model", "model_state_dict", "teacher", "student")
_KEY_REPLACEMENTS = {
    r"(?<![^.])(module\.|_orig_mod\.)+": "",
    # Earlier versions of torchvision named the layers of a transformer's MLP differently.
    r"\.mlp\.linear_1\.": ".mlp.0.",
    r"\.mlp\.linear_2\.": ".mlp.3.",
}
# Training scripts store their arguments and NumPy learning rates beside the weights.
_IGNORED_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(f"{module}.PosixPath" for module in ("pathlib", "pathlib._local")),
)


class _IgnoredValue:
    """Is unpickled in place of `_IGNORED_GLOBALS`, so that none of their code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class Checkpoint(NamedTuple):
    tensors: dict[str, np.ndarray]
    metadata: dict[str, Any]
    """The file's entries other than its state dict."""


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a file or a shard index, and removes the key prefixes of PyTorch's wrappers."""
    tensors, metadata = _read_shards(path) if path.name.endswith(INDEX_SUFFIX) else _read_file(path)
    tensors = rename_keys(tensors, _KEY_REPLACEMENTS)
    teacher = {
        k.removeprefix("teacher."): x for k, x in tensors.items() if k.startswith("teacher.")
    }
    if 0 < len(teacher) < len(tensors):
        _check_self_distillation(teacher)
    return Checkpoint(teacher or tensors, metadata)


def read_shard_names(index_path: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
        if names and all(Path(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ConversionError(
        f"{index_path} must have a weight_map that names files beside it. Download it again."
    )


def write_checkpoint(file: IO[bytes], checkpoint: Checkpoint) -> None:
    torch = _import_torch()
    state_dict = {
        key: torch.from_numpy(np.array(x, order="C")) for key, x in checkpoint.tensors.items()
    }
    try:
        torch.save({"model_state": state_dict, **checkpoint.metadata}, file)
    except RuntimeError as error:  # PyTorch's writer replaces the OSError of a full disk.
        raise error.__context__ or error from None


def _check_self_distillation(teacher: Mapping[str, Any]) -> None:
    """The result of DINO is its teacher, but that of knowledge distillation is its student."""
    if not any(re.search(r"head\.(mlp|last_layer)\.", str(key)) for key in teacher):
        raise ConversionError(
            "It has a teacher and another model, and is not a DINO checkpoint. Save the state dict "
            "of the model to use in a file of its own."
        )


def _read_shards(index_path: Path) -> Checkpoint:
    tensors: dict[str, np.ndarray] = {}
    for path in map(index_path.with_name, read_shard_names(index_path)):
        if not path.is_file():
            raise ConversionError(f"Its shard {path} is missing. Download it.")
        tensors |= _read_file(path).tensors
    return Checkpoint(tensors, {})


def _read_file(path: Path) -> Checkpoint:
    return _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            keys = file.keys()
            return Checkpoint({key: file.get_tensor(key) for key in keys}, file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise ConversionError(
            f"It is a corrupt or truncated safetensors file ({error}). Download it again."
        ) from error


def _read_torch(path: Path) -> Checkpoint:
    torch = _import_torch()
    substitutes = [(_IgnoredValue, name) for name in _IGNORED_GLOBALS]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.serialization.safe_globals(substitutes),
        ):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # PyTorch raises many exception types for a corrupt file.
        pickled_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and pickled_global:
            raise ConversionError(
                f"Unpickling it would run code ({pickled_global[1]}), so it was not loaded. If you "
                "trust it, load it yourself, and save only model.state_dict()."
            ) from error
        raise ConversionError(
            "It is corrupt, truncated or not a PyTorch checkpoint. Copy it again, or save "
            "model.state_dict() with torch.save."
        ) from error
    entries = dict(content) if isinstance(content, Mapping) else {}
    key = next((key for key in _STATE_DICT_KEYS if isinstance(entries.get(key), Mapping)), None)
    state_dict, metadata = (entries.pop(key), entries) if key else (entries, {})
    if not state_dict or not all(isinstance(x, torch.Tensor) for x in state_dict.values()):
        raise ConversionError(
            f"It has no state dict, at the top level or under {', '.join(_STATE_DICT_KEYS)}. "
            "Save model.state_dict() in one of these ways."
        )
    if key == "teacher" and "student" in metadata:
        _check_self_distillation(state_dict)
    tensors = {
        str(name): (x.float() if x.is_floating_point() else x).detach().numpy()
        for name, x in state_dict.items()
    }
    return Checkpoint(tensors, metadata)


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise ConversionError(f"This file format {NEEDS_PYTORCH}") from None
    return torch

"""Atomic writes, JSON files, the cache directory, and checks of output paths."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import platformdirs

from biacnet_jax.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def get_cache_directory(name: str) -> Path:
    root = os.environ.get("BIACNET_CACHE") or platformdirs.user_cache_dir("biacnet")
    directory = Path(root).absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def fsync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yields a binary file that replaces `path` once it is completely on disk."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but yields a temporary path, for libraries that need one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        yield temporary_path
        if temporary_path.stat().st_mode != default_mode:  # The library created a private file.
            temporary_path.chmod(default_mode)
        fsync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. "
            "Check the path and the free space, then run the same command again."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a backup.") from error


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by biacnet: it has no format_version.")
    if version > max_version:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {max_version}. "
            "Upgrade biacnet-jax."
        )
    return content


def is_directory_empty(directory: Path) -> bool:
    """Whether `directory` is absent, or holds only hidden files."""
    return not directory.exists() or (directory.is_dir() and not any(directory.glob("[!.]*")))


def check_outside_data(output_path: Path, data_path: Path) -> None:
    if output_path.resolve().is_relative_to(data_path.resolve()):
        raise UserError(
            f"{output_path} lies inside the data, which is never written to. "
            "Pass --out with a directory outside it."
        )


def check_path_absent(path: Path) -> Path:
    if path.exists():
        raise UserError(f"{path} exists, and is not overwritten. Pass a new path.")
    return path


def check_directory_empty(directory: Path) -> Path:
    if not is_directory_empty(directory):
        raise UserError(f"{directory} is not empty. Pass a new or empty directory.")
    return directory

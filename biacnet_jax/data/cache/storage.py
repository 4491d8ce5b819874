"""Integrity checks, locking and eviction for the entries of the image and feature caches."""

import fcntl
import logging
import math
import os
import shutil
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from biacnet_jax.errors import UserError
from biacnet_jax.utils.files import get_cache_directory, write_atomically
from biacnet_jax.utils.locking import hold_lock
from biacnet_jax.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "BIACNET_CACHE_LIMIT_GB", 20
_BLOCK_SIZE, _READ_SIZE = 2**25, 2**18


class Lease:
    """A shared lock that protects `directory` from eviction until it is garbage-collected.

    It creates the directory if necessary, and marks it as recently used.
    """

    def __init__(self, directory: Path) -> None:
        with _lock_cache(directory.parent):
            directory.mkdir(exist_ok=True)
            descriptor = _open_lock_file(directory)
            self.release = weakref.finalize(self, os.close, descriptor)
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(directory)


def remove_unless_leased(directory: Path) -> bool:
    """Removes `directory` if no process holds a `Lease` on it. Returns whether it is gone."""
    with _lock_cache(directory.parent), suppress(FileNotFoundError, PermissionError):
        descriptor = _open_lock_file(directory)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                return False
        finally:
            os.close(descriptor)
        shutil.rmtree(directory, ignore_errors=True)
    return not directory.exists()


def evict_entries(cache_name: str, reserved_byte_count: int = 0) -> None:
    """Removes the least recently used entries until `reserved_byte_count` fits the size limit.

    Each cache has the limit to itself. With a common one, opening a dataset's images would evict
    the features that the run is about to lease.
    """
    entries = []
    for directory in get_cache_directory(cache_name).iterdir():
        with suppress(FileNotFoundError):  # Another process has just removed it.
            if directory.is_dir():
                byte_count = sum(path.stat().st_size for path in directory.rglob("*"))
                entries.append((directory.stat().st_mtime_ns, byte_count, directory))
    used_byte_count = sum(byte_count for _, byte_count, _ in entries)
    excess_byte_count = used_byte_count + reserved_byte_count - _get_size_limit()
    for _, byte_count, directory in sorted(entries):
        if excess_byte_count > 0 and remove_unless_leased(directory):
            logger.debug(f"Evicted the cache entry {directory}")
            excess_byte_count -= byte_count


def compute_crcs(paths: Sequence[Path]) -> list[int]:
    """Returns the CRC-32 of each block of the files, computed in parallel."""
    from imagecodecs import zlibng_crc32  # Several times as fast as `zlib.crc32`.

    def compute_crc(block: tuple[Path, int]) -> int:
        path, offset = block
        crc, buffer = 0, memoryview(bytearray(_READ_SIZE))
        with path.open("rb") as file:
            file.seek(offset)
            while file.tell() < offset + _BLOCK_SIZE and (byte_count := file.readinto(buffer)):
                crc = zlibng_crc32(buffer[:byte_count], crc)
        return crc

    blocks = [(x, offset) for x in paths for offset in range(0, x.stat().st_size, _BLOCK_SIZE)]
    return list(map_in_threads(compute_crc, blocks))


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with write_atomically(path) as file:
        np.savez(file, **arrays)


def load_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray] | None:
    """Returns None if the file is missing or corrupt, which the CRCs of the zip format detect."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return [arrays[name] for name in names]
    except Exception:  # NumPy and zipfile raise many exception types for a corrupt file.
        return None


def _get_size_limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    limit = math.nan
    with suppress(ValueError):
        limit = float(text)
    if not limit >= 0:
        raise UserError(f"{_LIMIT_VARIABLE} is {text!r}. Set it to a number of gigabytes.")
    return limit * 1e9


def _lock_cache(cache_directory: Path) -> AbstractContextManager[None]:
    return hold_lock(cache_directory / "eviction.lock")


def _open_lock_file(directory: Path) -> int:
    return os.open(directory / "lease.lock", os.O_RDWR | os.O_CREAT, 0o666)

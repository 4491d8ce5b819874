"""The on-disk format of the feature cache: one directory per function, one file per input.

A file is named after an image's checksum and a view, and holds the raw array and a CRC-32 of the
name and the array. No file is trusted without its CRC, so writing needs no lock, rename or fsync:
whatever a killed process leaves is recomputed. Files are read, not mapped, so that they never
count toward the resident set.
"""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from biacnet_jax.data.cache.storage import Lease, evict_entries
from biacnet_jax.errors import UserError
from biacnet_jax.utils.files import get_cache_directory

logger = logging.getLogger(__name__)

_CACHE_NAME, _CRC_BYTES = "features", 4
_DISK_REMEDY = (
    "Free disk space, set BIACNET_CACHE to a directory on another disk, lower train.views, or set "
    "train.feature_cache=false."
)


class FeatureEntry:
    """The arrays of one `shape` and `dtype` that were computed under `key`."""

    def __init__(self, key: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.file_size = math.prod(shape) * np.dtype(dtype).itemsize + _CRC_BYTES
        self._is_corruption_logged = False
        with convert_write_errors():
            self.directory = get_cache_directory(_CACHE_NAME) / key
            self._lease = Lease(self.directory)

    def has_file(self, name: str) -> bool:
        """Returns whether `name` was written completely. Only `read_into` verifies its content."""
        with suppress(OSError):
            return (self.directory / name).stat().st_size == self.file_size
        return False

    def read_into(self, name: str, output: np.ndarray) -> bool:
        """Fills the contiguous array `output`. Returns false if the file is missing or corrupt."""
        content = output.reshape(-1).view(np.uint8)
        try:
            with (self.directory / name).open("rb") as file:
                file.readinto(content.data)
                if file.read(_CRC_BYTES + 1) == _compute_crc(name, content):
                    return True
        except OSError:
            return False
        if not self._is_corruption_logged:
            self._is_corruption_logged = True
            logger.warning(f"The feature cache {self.directory} has corrupt files. Replacing them.")
        return False

    def write_array(self, name: str, array: np.ndarray) -> None:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with convert_write_errors():
            self.directory.mkdir(parents=True, exist_ok=True)  # The user may have cleared it.
            # Not truncated first: a concurrent run may be reading or writing the same bytes.
            descriptor = os.open(self.directory / name, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content.data)
                file.write(_compute_crc(name, content))
                file.truncate()


def reserve_disk_space(file_counts: Mapping[FeatureEntry, int]) -> None:
    """Evicts unused entries, and raises `UserError` unless the new files of each entry fit."""
    byte_count = sum(entry.file_size * count for entry, count in file_counts.items())
    directory = get_cache_directory(_CACHE_NAME)
    with convert_write_errors():
        evict_entries(_CACHE_NAME, byte_count)
    if byte_count > (free_byte_count := shutil.disk_usage(directory).free):
        raise UserError(
            f"The feature cache needs {byte_count / 1e9:,.2f} GB more in {directory}, and "
            f"{free_byte_count / 1e9:,.2f} GB are free. {_DISK_REMEDY}"
        )


@contextmanager
def convert_write_errors() -> Iterator[None]:
    """Raises `UserError` in place of an `OSError`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write the feature cache in {get_cache_directory('')}: {error.strerror}. "
            f"{_DISK_REMEDY}"
        ) from error


def _compute_crc(name: str, content: np.ndarray) -> bytes:
    from imagecodecs import zlibng_crc32  # Several times as fast as `zlib.crc32`.

    return zlibng_crc32(content.data, zlibng_crc32(name.encode())).to_bytes(_CRC_BYTES)

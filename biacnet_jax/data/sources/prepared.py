"""Downloaded datasets in the cache, where TFDS records replace the archives.

TFDS is slow to import, so it is imported to prepare or read records, but not to list the examples.
"""

import logging
import shutil
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Example
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.download import get_download_path
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASETS
from biacnet_jax.errors import UserError
from biacnet_jax.utils.console import suppress_logger
from biacnet_jax.utils.files import compute_cache_key, get_cache_directory, read_json
from biacnet_jax.utils.locking import hold_lock

logger = logging.getLogger(__name__)

RECORDS_VERSION = "2.0.0"
"""Increment it whenever the records or their metadata change."""


def get_config_name(name: str, config: DataConfig) -> str:
    """Returns a hash of all URLs and checksums, so that each mirror has its own records."""
    return compute_cache_key(*PUBLIC_DATASETS[name].list_downloads(config))


def build_metadata(examples: Sequence[Example]) -> dict[str, Any]:
    """Returns the content of TFDS's `metadata.json`, with one row per record."""
    return {"examples": [(x.path, x.file.version_key, x.label, x.group, x.split) for x in examples]}


def load_prepared_examples(name: str, config: DataConfig) -> list[Example]:
    """Returns the examples of a public dataset, which is downloaded and prepared on first use."""
    directory = get_cache_directory("tfds") / name / get_config_name(name, config) / RECORDS_VERSION
    with hold_lock(get_cache_directory("tfds") / f"{name}.lock"):
        if not directory.exists():
            _prepare_records(name, config, directory)
        for download in PUBLIC_DATASETS[name].list_downloads(config):
            get_download_path(*download).unlink(missing_ok=True)
    logger.debug(f"Reading the prepared records in {directory}")
    reader = _RecordReader(directory)
    rows = read_json(directory / "metadata.json")["examples"]
    return [
        Example(
            FileEntry(path, version_key, partial(reader.read_image, index)), label, group, split
        )
        for index, (path, version_key, label, group, split) in enumerate(rows)
    ]


def _prepare_records(name: str, config: DataConfig, directory: Path) -> None:
    from biacnet_jax.data.sources.builders import BUILDERS, prepare_builder

    # Remove older versions, and the `incomplete.*` directory that TFDS leaves when it is killed.
    for path in directory.parents[1].glob("*/*"):
        if path.name != RECORDS_VERSION:
            shutil.rmtree(path, ignore_errors=True)
    try:
        prepare_builder(BUILDERS[name](config))
    except OSError as error:
        raise UserError(
            f"Could not write the records of {name} to {get_cache_directory('tfds')}: "
            f"{error.strerror or error}. "
            "Free some space, or set BIACNET_CACHE to a directory on another disk."
        ) from error


class _RecordReader:
    """Opens the records on first use, and supports concurrent reads."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._records: Sequence[dict[str, Any]] | None = None

    def read_image(self, index: int) -> bytes:
        try:
            return self._open_records()[index]["image"]
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The records in {self._directory} cannot be read ({error}). "
                "Delete that directory, and run the same command to download them again."
            ) from error

    def _open_records(self) -> Sequence[dict[str, Any]]:
        with self._lock:
            if self._records is None:
                import tensorflow_datasets as tfds

                with suppress_logger("absl"):
                    builder = tfds.builder_from_directory(self._directory)
                    decoders = {"image": tfds.decode.SkipDecoding()}
                    self._records = builder.as_data_source("train", decoders=decoders)
            return self._records

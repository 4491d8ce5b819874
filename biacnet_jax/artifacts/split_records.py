"""A run's record of its images: `splits.csv`, `checksums.csv` and `fingerprints.npy`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from biacnet_jax.artifacts.file_names import CHECKSUMS_FILE, FINGERPRINTS_FILE, SPLITS_FILE
from biacnet_jax.data.duplicates import FINGERPRINT_DTYPE
from biacnet_jax.errors import UserError
from biacnet_jax.utils.csv_files import SPLITS_HEADER, read_csv, write_csv
from biacnet_jax.utils.files import write_atomically

_CHECKSUMS_HEADER = ("path", "sha256")
# NumPy casts structured arrays by position, so `FINGERPRINT_DTYPE` may name its fields differently.
_STORED_FINGERPRINT_DTYPE = np.dtype(
    [("grey", np.uint8, (32, 32)), ("colours", np.uint8, (4, 4, 3))]
)


class SplitRecord(NamedTuple):
    """One image of a run. `path` is relative to the dataset, and `sha256` is that of the file."""

    path: str
    label: str
    group: str
    split: str
    sha256: str


def write_split_records(directory: Path, records: Sequence[SplitRecord]) -> None:
    rows = ((x.path, x.label, x.group, x.split) for x in records)
    write_csv(directory / SPLITS_FILE, SPLITS_HEADER, rows)
    write_csv(directory / CHECKSUMS_FILE, _CHECKSUMS_HEADER, ((x.path, x.sha256) for x in records))


def read_split_records(directory: Path) -> list[SplitRecord]:
    try:
        checksums = {row["path"]: row["sha256"] for row in read_csv(directory / CHECKSUMS_FILE)}
        rows = read_csv(directory / SPLITS_FILE)
        if rows and (unknown_columns := rows[0].keys() - SPLITS_HEADER):
            raise ValueError(f"unknown columns {sorted(unknown_columns)}")
        return [
            SplitRecord(x["path"], x["label"], x["group"], x["split"], checksums[x["path"]])
            for x in rows
        ]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{SPLITS_FILE} or {CHECKSUMS_FILE} in {directory} is missing or was modified "
            f"({error}). Restore it from a backup."
        ) from error


def write_fingerprints(directory: Path, fingerprints: np.ndarray) -> None:
    with write_atomically(directory / FINGERPRINTS_FILE) as file:
        np.save(file, fingerprints.astype(_STORED_FINGERPRINT_DTYPE, copy=False))


def read_fingerprints(directory: Path) -> np.ndarray:
    path = directory / FINGERPRINTS_FILE
    try:
        stored = np.load(path)
        if stored.dtype != _STORED_FINGERPRINT_DTYPE:
            raise ValueError(f"unexpected dtype {stored.dtype}")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is missing or corrupt. Restore it from a backup.") from error
    return stored.astype(FINGERPRINT_DTYPE, copy=False)

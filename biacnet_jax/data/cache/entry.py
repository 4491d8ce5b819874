"""The on-disk format of one entry of the image cache: three `.npy` files and a manifest."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from biacnet_jax.data.cache.resizing import get_precrop_size
from biacnet_jax.data.cache.storage import Lease, compute_crcs, load_arrays, save_arrays
from biacnet_jax.data.image_metadata import IMAGE_METADATA_DTYPE
from biacnet_jax.utils.files import fsync_file

# Part of the cache key: increase it whenever the decoded pixels, the metadata or the names below
# change. Entries of other versions are never read, and are evicted like any unused entry.
READER_VERSION = 5
_ARRAY_FILES = ("eval_images.npy", "train_images.npy", "metadata.npy")
_MANIFEST_FILE = "manifest.npz"
_MANIFEST_ARRAYS = ("source_key", "scaling_key", "file_keys", "checksums", "crcs")

CacheRow = tuple[np.ndarray | None, ...]
"""The evaluation image, training image and metadata of a file. Deferred images are None."""


@dataclass(frozen=True)
class ImageCache:
    """An open cache entry, with one row for each readable file."""

    eval_images: np.ndarray
    """(N, S, S, 3), the same pixels that `predict` passes to the model."""
    train_images: np.ndarray
    """(N, 8S/7, 8S/7, 3), large enough that random crops are not blurred by upsampling."""
    metadata: np.ndarray
    """(N,) records of `IMAGE_METADATA_DTYPE`."""
    lease: Lease

    @property
    def checksums(self) -> list[str]:
        """The SHA-256 digest of each file."""
        return self.metadata["sha256"].astype(str).tolist()

    @property
    def original_shapes(self) -> np.ndarray:
        """(N, 2), the height and width of each image before resizing."""
        return self.metadata["shape"]


class Manifest(NamedTuple):
    """The index of an entry. It is written last, so an entry without one is incomplete."""

    source_key: str
    """Identifies the dataset that last used the entry."""
    scaling_key: str
    """Identifies the intensity ranges that were applied to the pixels."""
    file_keys: list[bytes]
    """A hash of each file's path and version key, which gives its checksum without a read."""
    checksums: list[bytes]
    crcs: list[int]


def load_manifest(directory: Path) -> Manifest | None:
    """Returns None if the manifest is missing or corrupt."""
    arrays = load_arrays(directory / _MANIFEST_FILE, _MANIFEST_ARRAYS)
    return Manifest(*(array.tolist() for array in arrays)) if arrays else None


def save_manifest(directory: Path, manifest: Manifest) -> None:
    save_arrays(directory / _MANIFEST_FILE, dict(zip(_MANIFEST_ARRAYS, manifest, strict=True)))


def compute_entry_crcs(directory: Path) -> list[int]:
    return compute_crcs([directory / name for name in _ARRAY_FILES])


def map_entry(directory: Path, lease: Lease) -> ImageCache:
    """Memory-maps the arrays in `directory`, without verifying them."""
    eval_images, train_images, metadata = (
        np.load(directory / name, mmap_mode="r") for name in _ARRAY_FILES
    )
    return ImageCache(eval_images, train_images, metadata, lease)


def read_rows(array: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    """Returns a copy of `array[rows]`, and drops the mapped pages from the resident set."""
    selected = np.array(array[rows])
    if isinstance(array.base, mmap.mmap):
        array.base.madvise(mmap.MADV_DONTNEED)
    return selected


def write_rows(directory: Path, rows: Iterable[CacheRow], image_size: int) -> None:
    """Streams `rows` to the array files in `directory`."""
    paths, row_counts = [directory / name for name in _ARRAY_FILES], [0] * len(_ARRAY_FILES)
    # Not through a memory map, where a full disk raises SIGBUS instead of OSError.
    with ExitStack() as stack:
        outputs = [stack.enter_context(path.open("wb")) for path in paths]
        _write_headers(outputs, row_counts, image_size)
        for row in rows:
            for column, array in enumerate(row):
                if array is not None:
                    outputs[column].write(array.tobytes())
                    row_counts[column] += 1
        _write_headers(outputs, row_counts, image_size)
    for path in paths:
        fsync_file(path)


def _write_headers(
    outputs: Sequence[IO[bytes]], row_counts: Sequence[int], image_size: int
) -> None:
    """Overwrites the `.npy` headers, which NumPy pads to the same length for any row count."""
    sizes = image_size, get_precrop_size(image_size)
    templates = [np.empty((0, size, size, 3), np.uint8) for size in sizes]
    for output, row_count, template in zip(
        outputs, row_counts, [*templates, np.empty(0, IMAGE_METADATA_DTYPE)], strict=True
    ):
        header = np.lib.format.header_data_from_array_1_0(template)
        header["shape"] = (row_count, *template.shape[1:])
        output.seek(0)
        np.lib.format.write_array_header_1_0(output, header)

"""Finds the cache entry for a list of files, or builds it from cached and newly decoded rows."""

import hashlib
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from biacnet_jax.data.cache.entry import (
    READER_VERSION,
    CacheRow,
    ImageCache,
    Manifest,
    compute_entry_crcs,
    load_manifest,
    map_entry,
    save_manifest,
    write_rows,
)
from biacnet_jax.data.cache.resizing import get_precrop_size, resize_for_cache
from biacnet_jax.data.cache.storage import Lease, evict_entries, remove_unless_leased
from biacnet_jax.data.decoding.images import UnreadableImageError, try_read_image
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.image_metadata import (
    IMAGE_METADATA_DTYPE,
    DecodedImage,
    read_image_with_metadata,
)
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.errors import UserError
from biacnet_jax.utils.console import create_progress_bar
from biacnet_jax.utils.files import compute_cache_key, get_cache_directory
from biacnet_jax.utils.locking import hold_lock
from biacnet_jax.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

# The scaling key of an entry that has no pixels for the images that need an intensity range.
_DEFERRED = "deferred"
_HASH_SAMPLE_COUNT = 16
_Failures = dict[int, UnreadableImageError]


def cache_images(
    files: Sequence[FileEntry],
    source: str,
    preprocessing: Preprocessing,
    defer_scaling: bool = False,
) -> tuple[ImageCache, _Failures]:
    """Opens the cache entry of `files`, decoding those whose content is not cached.

    Args:
        files: The image files.
        source: Identifies the dataset, so that a new entry replaces its previous version.
        preprocessing: The image size and intensity scaling. An `image_size` of 0 caches only the
            metadata.
        defer_scaling: If true, the result has no pixels when any image needs an intensity range.
            A second call, with the fitted ranges, decodes only those images again.

    Returns:
        The cache, with one row for each readable file, and the errors by index into `files`.

    Raises:
        UserError: If the cache directory cannot be written.
    """
    scaling = preprocessing.scaling
    settings_key = compute_cache_key(get_decoder_settings(scaling), preprocessing.image_size)
    source_key = compute_cache_key(source)
    scaling_key = _DEFERRED if defer_scaling else repr(scaling.ranges)
    try:
        with hold_lock(get_cache_directory("images") / f"{settings_key}-{source_key}.lock"):
            request = _CacheRequest(files, preprocessing, settings_key, source_key, scaling_key)
            cache, failures = request.find_entry() or request.build_entry()
        evict_entries("images")
    except OSError as error:
        raise UserError(
            f"Could not write the image cache in {get_cache_directory('')}: {error.strerror}. "
            "Free disk space, or set BIACNET_CACHE to a directory on another disk."
        ) from error
    if len(cache.eval_images) < len(cache.metadata):
        empty_images = np.empty((len(cache.metadata), 0, 0, 3), np.uint8)
        cache = replace(cache, eval_images=empty_images, train_images=empty_images)
    return cache, failures


def get_decoder_settings(scaling: Scaling) -> tuple[object, ...]:
    """Returns what the decoded pixels depend on, apart from the file and the intensity ranges."""
    versions = (READER_VERSION, Image.__version__, IMAGE_METADATA_DTYPE.descr)
    return (*versions, scaling.window, scaling.is_legacy)


class _ReusableRows:
    """The rows of an existing entry that are valid in a new entry with `scaling_key`."""

    def __init__(self, cache: ImageCache, manifest: Manifest, scaling_key: str) -> None:
        self._cache = cache
        self._scaling_key, self._stored_scaling_key = scaling_key, manifest.scaling_key
        self._rows = {checksum: row for row, checksum in enumerate(manifest.checksums)}
        self._needs_range = cache.metadata["encoding"] != b""
        self._pixel_rows = np.cumsum(~self._needs_range | (manifest.scaling_key != _DEFERRED)) - 1

    def get_row(self, checksum: bytes) -> CacheRow | None:
        if (row := self._rows.get(checksum)) is None:
            return None
        cache, pixel_row = self._cache, self._pixel_rows[row]
        if self._needs_range[row] and self._scaling_key == _DEFERRED:
            return None, None, cache.metadata[row]
        if self._needs_range[row] and self._scaling_key != self._stored_scaling_key:
            return None
        return cache.eval_images[pixel_row], cache.train_images[pixel_row], cache.metadata[row]


class _CacheRequest:
    """Matches `files` against the entries that have the same `settings_key`."""

    def __init__(
        self,
        files: Sequence[FileEntry],
        preprocessing: Preprocessing,
        settings_key: str,
        source_key: str,
        scaling_key: str,
    ) -> None:
        self._files, self._preprocessing = files, preprocessing
        self._source_key, self._scaling_key = source_key, scaling_key
        self._directory_prefix = f"{settings_key}-{source_key}-"
        self._file_keys = [compute_cache_key(x.path, x.version_key).encode() for x in files]
        self._manifests: dict[Path, Manifest] = {}
        for directory in sorted(get_cache_directory("images").glob(f"{settings_key}-*-*")):
            if manifest := load_manifest(directory):
                self._manifests[directory] = manifest
            # An incomplete entry of another source may still be written by another process.
            elif directory.name.startswith(self._directory_prefix):
                remove_unless_leased(directory)
        self._checksums = self._resolve_checksums()

    def find_entry(self) -> tuple[ImageCache, _Failures] | None:
        """Opens an entry that has exactly the readable files. Failed files are always retried."""
        for directory, manifest in list(self._manifests.items()):
            if manifest.scaling_key != self._scaling_key:
                continue
            stored_checksums = set(manifest.checksums)
            if [x for x in self._checksums if x in stored_checksums] != manifest.checksums:
                continue
            failures = self._retry_missing_files(stored_checksums)
            if failures is not None and (cache := self._open_entry(directory)):
                file_keys = self._get_readable_file_keys(failures)
                updated = manifest._replace(source_key=self._source_key, file_keys=file_keys)
                if updated != manifest:
                    save_manifest(directory, updated)
                logger.debug(f"Image cache hit: {directory}")
                return cache, failures
        return None

    def build_entry(self) -> tuple[ImageCache, _Failures]:
        """Writes a new entry, and removes the previous version of the same source."""
        reusable, image_size = self._find_reusable_rows(), self._preprocessing.image_size
        row_bytes = 3 * (image_size**2 + get_precrop_size(image_size) ** 2)
        evict_entries("images", len(self._files) * row_bytes)
        name = f"{self._directory_prefix}{uuid.uuid4().hex[:8]}"
        directory = get_cache_directory("images") / name
        logger.debug(f"Image cache miss: writing {directory}")
        lease = Lease(directory)
        failures: _Failures = {}
        try:
            write_rows(directory, self._generate_rows(reusable, failures), image_size)
            cache = map_entry(directory, lease)
            checksums = cache.metadata["sha256"].tolist()
            file_keys, crcs = self._get_readable_file_keys(failures), compute_entry_crcs(directory)
            manifest = Manifest(self._source_key, self._scaling_key, file_keys, checksums, crcs)
            save_manifest(directory, manifest)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        del reusable  # Releases the lease on the previous version.
        for previous_directory, previous in self._manifests.items():
            if previous.source_key == self._source_key and previous.checksums != checksums:
                remove_unless_leased(previous_directory)
        return cache, failures

    def _resolve_checksums(self) -> list[bytes]:
        """Returns the checksum of each file, or b"" where it is unknown.

        Files without a known key are hashed only if a sample of them has cached content.
        """
        known: dict[bytes, bytes] = {}
        for manifest in self._manifests.values():
            known.update(zip(manifest.file_keys, manifest.checksums, strict=True))
        checksums = [known.get(key, b"") for key in self._file_keys]
        indices = [index for index, checksum in enumerate(checksums) if not checksum]
        unknown, stored = [self._files[index] for index in indices], set(known.values())
        sample = unknown[:: len(unknown) // _HASH_SAMPLE_COUNT + 1]
        if stored and unknown and not stored.isdisjoint(map_in_threads(_hash_file, sample)):
            hashes = map_in_threads(_hash_file, unknown)
            progress_bar = create_progress_bar("Hashing", iterable=hashes, total=len(unknown))
            for checksum, index in zip(progress_bar, indices, strict=True):
                checksums[index] = checksum
        return checksums

    def _get_readable_file_keys(self, failures: _Failures) -> list[bytes]:
        return [key for index, key in enumerate(self._file_keys) if index not in failures]

    def _try_decode(self, index: int) -> DecodedImage | UnreadableImageError:
        read = partial(read_image_with_metadata, scaling=self._preprocessing.scaling, warn=False)
        return try_read_image(read, self._files[index])

    def _retry_missing_files(self, stored_checksums: set[bytes]) -> _Failures | None:
        """Returns the errors of the files that an entry lacks, or None if one is readable."""
        failures = {}
        for index, checksum in enumerate(self._checksums):
            if checksum not in stored_checksums:
                if not isinstance(result := self._try_decode(index), UnreadableImageError):
                    return None
                failures[index] = result
        return failures

    def _open_entry(self, directory: Path) -> ImageCache | None:
        """Verifies the CRCs of an entry and maps it. Removes a corrupt entry, and returns None."""
        lease = Lease(directory)
        with suppress(OSError):
            if compute_entry_crcs(directory) == self._manifests[directory].crcs:
                return map_entry(directory, lease)
        logger.warning(f"The image cache entry {directory} is corrupt. Rebuilding it.")
        del self._manifests[directory]
        lease.release()
        shutil.rmtree(directory, ignore_errors=True)
        return None

    def _find_reusable_rows(self) -> _ReusableRows | None:
        """Opens the entry that has the most files in common with the request."""
        checksums = set(self._checksums)
        ranking = [
            (len(checksums.intersection(x.checksums)), x.scaling_key == self._scaling_key, path)
            for path, x in self._manifests.items()
        ]
        for common_count, _, directory in sorted(ranking, reverse=True):
            if common_count and (cache := self._open_entry(directory)):
                return _ReusableRows(cache, self._manifests[directory], self._scaling_key)
        return None

    def _generate_rows(
        self, reusable: _ReusableRows | None, failures: _Failures
    ) -> Iterator[CacheRow]:
        """Yields the row of each readable file, and adds the other files' errors to `failures`."""

        def load_row(index: int) -> CacheRow | UnreadableImageError:
            if reusable and (row := reusable.get_row(self._checksums[index])):
                return row
            if isinstance(result := self._try_decode(index), UnreadableImageError):
                return result
            if self._scaling_key == _DEFERRED and result.metadata["encoding"].item():
                return None, None, result.metadata
            return *resize_for_cache(result.image, self._preprocessing), result.metadata

        rows = map_in_threads(load_row, range(len(self._files)))
        progress_bar = create_progress_bar("Decoding", iterable=rows, total=len(self._files))
        for index, row in enumerate(progress_bar):
            if isinstance(row, UnreadableImageError):
                failures[index] = row
            else:
                yield row


def _hash_file(file: FileEntry) -> bytes:
    try:
        return hashlib.sha256(file.read()).hexdigest().encode()
    except OSError:
        return b""  # The error is reported when the file is decoded.

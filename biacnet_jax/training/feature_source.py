"""Serves the output of the frozen layers from the feature cache, and computes what it lacks."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

import jax
import numpy as np
from jaxtyping import Int

from biacnet_jax.data.cache.features import FeatureEntry, convert_write_errors, reserve_disk_space
from biacnet_jax.errors import format_count
from biacnet_jax.training.feature_extractor import FeatureExtractor, ViewIndex
from biacnet_jax.utils.console import create_progress_bar
from biacnet_jax.utils.locking import hold_lock

logger = logging.getLogger(__name__)

# XLA's CPU backend uses an array with this alignment in place, and copies any other.
_ALIGNMENT_BYTES = 64


class FeatureSource:
    """The hidden states of a dataset's views, in one precision.

    Args:
        extractor: Computes them.
        checksums: The checksum of each image of the dataset.
        row_spec: The shape and dtype of one hidden state.
        is_cached: If false, every read computes them again.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        checksums: list[str],
        row_spec: jax.ShapeDtypeStruct,
        is_cached: bool,
    ) -> None:
        self._extractor, self._checksums = extractor, checksums
        self._row_spec, self._is_cached = row_spec, is_cached
        self._entries: dict[bool, FeatureEntry] = {}

    def read_features(self, indices: Int[np.ndarray, " N"], views: np.ndarray) -> np.ndarray:
        """Returns the hidden state of view `views[i]` of image `indices[i]`, for each i."""
        rows = self._allocate_rows(len(indices))
        view_indices = list(zip(indices.tolist(), views.tolist(), strict=True))
        missing = [
            position
            for position, x in enumerate(view_indices)
            if not self._is_cached
            or not self._get_entry(x).read_into(self._get_name(x), rows[position])
        ]
        if missing:
            computed = self._compute_and_store(view_indices[position] for position in missing)
            for row, position in zip(computed, missing, strict=True):
                rows[position] = row
        return rows

    def find_missing_views(self, view_indices: Iterable[ViewIndex]) -> list[ViewIndex]:
        """Returns those that the cache lacks. Of identical files, one is enough."""
        by_name = {self._get_name(x): x for x in view_indices}
        return [x for name, x in by_name.items() if not self._get_entry(x).has_file(name)]

    def count_files(self, view_indices: Iterable[ViewIndex]) -> Counter[FeatureEntry]:
        return Counter(map(self._get_entry, view_indices))

    def fill_cache(self, view_indices: list[ViewIndex]) -> None:
        """Computes and stores the views, apart from those that another process stores first."""
        # A lock serializes concurrent runs. The processes of one run start at different offsets.
        start = len(view_indices) * jax.process_index() // jax.process_count()
        lock_path = self._get_entry(view_indices[0]).directory / f"fill-{jax.process_index()}.lock"
        with convert_write_errors(), hold_lock(lock_path):
            ordered = view_indices[start:] + view_indices[:start]
            progress_bar = create_progress_bar("Computing frozen features", iterable=ordered)
            missing = (x for x in progress_bar if self.find_missing_views([x]))
            deque(self._compute_and_store(missing), maxlen=0)

    def _compute_and_store(self, view_indices: Iterable[ViewIndex]) -> Iterator[np.ndarray]:
        pending: deque[ViewIndex] = deque()

        def record_views() -> Iterator[ViewIndex]:
            for view_index in view_indices:
                pending.append(view_index)
                yield view_index

        with closing(self._extractor.compute_features(record_views())) as rows:
            for row in rows:
                view_index = pending.popleft()
                if self._is_cached:
                    self._get_entry(view_index).write_array(self._get_name(view_index), row)
                yield row

    def _get_entry(self, view_index: ViewIndex) -> FeatureEntry:
        """View 0 has its own entry, which is shared by all augmentation settings."""
        if (is_augmented := view_index[1] > 0) not in self._entries:
            key, spec = self._extractor.get_cache_key(is_augmented), self._row_spec
            self._entries[is_augmented] = FeatureEntry(key, spec.shape, spec.dtype)
        return self._entries[is_augmented]

    def _get_name(self, view_index: ViewIndex) -> str:
        return f"{self._checksums[view_index[0]]}-{view_index[1]}"

    def _allocate_rows(self, row_count: int) -> np.ndarray:
        spec = self._row_spec
        byte_count = row_count * spec.size * spec.dtype.itemsize
        buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
        offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
        return buffer[offset:][:byte_count].view(spec.dtype).reshape(row_count, *spec.shape)


def fill_feature_caches(requests: Mapping[FeatureSource, Iterable[ViewIndex]]) -> None:
    """Stores the views that each source lacks, after checking that all of them fit on the disk."""
    missing = {source: source.find_missing_views(views) for source, views in requests.items()}
    file_counts = sum(
        (x.count_files(views) for x, views in missing.items()), Counter[FeatureEntry]()
    )
    if not file_counts:
        logger.info("The feature cache has every view that this run needs")
        return
    reserve_disk_space(file_counts)
    byte_count = sum(entry.file_size * count for entry, count in file_counts.items())
    logger.info(
        f"Computing the frozen features of {format_count(file_counts.total(), 'view')}, which take "
        f"{byte_count / 1e6:,.1f} MB in {next(iter(file_counts)).directory.parent}"
    )
    for source, view_indices in missing.items():
        if view_indices:
            source.fill_cache(view_indices)

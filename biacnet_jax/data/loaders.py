"""Loads the training batches of each dispatch: images, or the frozen features of fixed views."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import grain
import jax
import numpy as np

from biacnet_jax.config.resolved import ResolvedTrainConfig
from biacnet_jax.data.batches import Batch, FeatureBatch, assign_views, create_batch_sampler
from biacnet_jax.data.cache import read_rows
from biacnet_jax.runtime.distributed import DataParallelMesh, get_process_shard

_PREFETCH_COUNT = 2


@dataclass(frozen=True)
class BatchLoader:
    """Yields the batches of each dispatch, stacked to (`stack_size`, B, ...).

    A dispatch is a range of steps that one call of the compiled program runs. A shorter dispatch is
    padded, so that all have the same shapes. Both ways to load images yield equal arrays.
    """

    source: Batch
    """All images of the dataset, with memory-mapped pixels."""
    train_indices: np.ndarray
    """The indices of the training split in `source`."""
    config: ResolvedTrainConfig
    mesh: DataParallelMesh
    dispatches: Sequence[range]
    stack_size: int
    strata: np.ndarray
    """For each image of `source`, the class index that class-balanced sampling uses."""

    @property
    def byte_count(self) -> int:
        """The size of the training split's pixels."""
        return len(self.train_indices) * self.source.pixels[0].nbytes

    def load_from_device(self) -> Iterator[Batch]:
        """Copies the training split to every device once, and then transfers only indices."""
        resident = self.mesh.replicate(self._read_batch(self.train_indices))
        jitted_gather = jax.jit(_gather_batch, out_shardings=self.mesh.stacked_batch_sharding)
        gather = partial(jitted_gather, resident)
        gather(np.zeros((self.stack_size, self.config.batch_size), np.int32))  # Compiles it.
        return map(gather, self._prefetch_batches(self._get_indices()))

    def stream_from_cache(self) -> Iterator[Batch]:
        """Reads this process's shard of each dispatch, and prefetches it to the devices."""

        def load_shard(indices: np.ndarray) -> Batch:
            shard = np.apply_along_axis(get_process_shard, 1, self.train_indices[indices])
            return self.mesh.shard_stacked_batches(self._read_batch(shard))

        return self._prefetch_batches(self._get_indices().map(load_shard))

    def list_views(self, view_count: int) -> list[tuple[int, int]]:
        """Returns each (index in `source`, view) that `stream_features` reads in this process."""
        samples = self._sample_views(view_count)[self.dispatches[0].start :]
        return [(index, view) for index, view in np.unique(samples.reshape(-1, 2), axis=0).tolist()]

    def stream_features(
        self, view_count: int, read_features: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> Iterator[FeatureBatch]:
        """Like `stream_from_cache`, for the rows that `read_features(indices, views)` returns."""
        samples = self._sample_views(view_count)

        def load_shard(steps: range) -> FeatureBatch:
            indices, views = samples[steps].reshape(-1, 2).T
            batch = FeatureBatch(read_features(indices, views), self.source.labels[indices])
            stacked = (x.reshape(len(steps), -1, *x.shape[1:]) for x in batch)
            return self.mesh.shard_stacked_batches(FeatureBatch(*map(self._pad_stack, stacked)))

        return self._prefetch_batches(grain.MapDataset.source(self.dispatches).map(load_shard))

    @cached_property
    def _sampler(self) -> grain.MapDataset:
        strata = self.strata[self.train_indices]
        return create_batch_sampler(strata, self.config, self.dispatches[-1].stop)

    @cached_property
    def _all_indices(self) -> np.ndarray:
        """The indices into `train_indices` of every step, also those before `dispatches`."""
        return np.array([self._sampler[step] for step in range(len(self._sampler))], np.int32)

    def _sample_views(self, view_count: int) -> np.ndarray:
        """Returns this process's shard of every step, as (S, B, 2) indices and views."""
        views = assign_views(self._all_indices, view_count, self.config.seed)
        samples = np.stack([self.train_indices[self._all_indices], views], axis=-1)
        return samples[:, get_process_shard(np.arange(self.config.batch_size))]

    def _pad_stack(self, stack: np.ndarray) -> np.ndarray:
        padding = [(0, self.stack_size - len(stack))] + [(0, 0)] * (stack.ndim - 1)
        return np.pad(stack, padding) if len(stack) < self.stack_size else stack

    def _get_indices(self) -> grain.MapDataset:
        """Returns, for each dispatch, (`stack_size`, B) indices into `train_indices`."""
        sampler = self._sampler

        def stack_indices(steps: range) -> np.ndarray:
            return self._pad_stack(np.array([sampler[step] for step in steps], np.int32))

        return grain.MapDataset.source(self.dispatches).map(stack_indices)

    def _read_batch(self, indices: np.ndarray) -> Batch:
        return Batch(*(read_rows(array, indices) for array in self.source))

    def _prefetch_batches(self, dataset: grain.MapDataset) -> Iterator:
        options = grain.ReadOptions(self.config.workers, prefetch_buffer_size=_PREFETCH_COUNT)
        return iter(dataset.to_iter_dataset(options))


def _gather_batch(resident: Batch, indices: jax.Array) -> Batch:
    return Batch(*(array[indices] for array in resident))

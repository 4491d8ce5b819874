"""Groups images into padded batches on the devices, and applies a function to each batch."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, UInt8

from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh
from biacnet_jax.utils.parallel import map_in_threads


class DeviceBatch(NamedTuple):
    """A batch that is sharded over the devices. The rows after `image_count` are padding."""

    pixels: UInt8[Array, "B S S 3"]
    image_count: int


def get_batch_size(image_size: int, mesh: DataParallelMesh, max_size: int | None) -> int:
    """Returns the batch size of all devices together, with at most `max_size` images on each."""
    default_size = devices.get_default_micro_batch_size(image_size)
    return min(default_size, max_size or default_size) * mesh.device_count


def create_batches(
    pixels: Iterable[np.ndarray], batch_size: int, mesh: DataParallelMesh
) -> Iterator[DeviceBatch]:
    """Yields batches of exactly `batch_size` rows, so that the network compiles only once."""
    remaining = iter(pixels)
    while batch := list(islice(remaining, batch_size)):
        padded = np.stack(batch + batch[-1:] * (batch_size - len(batch)))
        yield DeviceBatch(mesh.shard_batch(padded), len(batch))


def map_batches(
    function: Callable[[Array], tuple[Array, ...]],
    batches: Iterable[DeviceBatch],
    mesh: DataParallelMesh,
) -> Iterator[list[np.ndarray]]:
    """Yields the outputs of `function` for each batch, on the host and without the padding."""
    default_device, batches = jax.config.jax_default_device, iter(batches)

    def run_batch(batch: DeviceBatch) -> list[np.ndarray]:
        with jax.default_device(default_device):  # The setting is thread-local.
            outputs = function(batch.pixels)
        return [np.asarray(output)[: batch.image_count] for output in outputs]

    # The first batch runs alone, so that only one thread compiles.
    yield from map(run_batch, islice(batches, 1))
    # Two concurrent batches keep one device busy. On several devices they could be enqueued in
    # different orders, and deadlock.
    thread_count = 2 if mesh.device_count == 1 else 1
    yield from map_in_threads(run_batch, batches, thread_count=thread_count, prefetch_count=2)

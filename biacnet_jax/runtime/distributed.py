"""Data parallelism across devices and processes. In a single process, collectives are no-ops."""

import logging
import os
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from biacnet_jax.errors import Interrupted, UserError
from biacnet_jax.runtime import devices, slurm
from biacnet_jax.utils import console

logger = logging.getLogger(__name__)

_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_HEARTBEAT_TIMEOUT_SECONDS = 60


def initialize_distributed() -> None:
    """Connects to the other processes that `srun` or `_VARIABLES` specify, if there are any."""
    address, process_count, process_id = (os.environ.get(name, "") for name in _VARIABLES)
    is_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    is_requested = address or process_count or process_id or is_slurm_step
    if jax.distributed.is_initialized() or not is_requested:
        return
    if not is_slurm_step and (unset := [name for name in _VARIABLES if not os.environ.get(name)]):
        raise UserError(
            f"Set {' and '.join(unset)} too. To train in a single process, set none of "
            f"{', '.join(_VARIABLES)}."
        )
    logger.info("Waiting up to 5 minutes for the other processes")
    # JAX's preemption service would replace the SIGTERM handler with one that only sets a flag.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address or None,
            None if is_slurm_step else int(process_count),
            None if is_slurm_step else int(process_id),
            local_device_ids=slurm.get_local_device_ids(os.environ),
            coordinator_bind_address=address if address.startswith("127.") else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not connect to the other processes ({str(error).splitlines()[0]}). Check "
            f"{', '.join(_VARIABLES)}, and start training before any other use of JAX."
        ) from error
    if not is_primary_process():
        console.disable_output()


def is_primary_process() -> bool:
    """Whether this is process 0, the only one that prints and writes files."""
    return jax.process_index() == 0


def is_multiprocess() -> bool:
    return jax.process_count() > 1


def all_reduce_any(*flags: bool) -> list[bool]:
    """Returns whether each flag is set in any process. Every process must call this."""
    if not is_multiprocess():
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


@contextmanager
def synchronize_processes() -> Iterator[None]:
    """A barrier at the end of the block. If one process fails or is interrupted, all raise."""
    try:
        yield
    except (UserError, OSError, MemoryError, Interrupted) as error:
        is_interrupted = isinstance(error, Interrupted)
        all_reduce_any(not is_interrupted, is_interrupted)
        raise
    has_failed, is_interrupted = all_reduce_any(False, False)
    if has_failed:
        raise UserError("Another process of this run failed. See its error message.")
    if is_interrupted:
        message = "Stopped by a signal to another process. The same command resumes."
        raise Interrupted(message, signal.SIGTERM)


def get_process_shard(indices: np.ndarray) -> np.ndarray:
    """Returns this process's contiguous shard of `indices`, of length ceil(N / process_count).

    If N is not divisible by the process count, the last shard wraps around to the first indices.
    """
    process_count = jax.process_count()
    shard_size = -(-len(indices) // process_count)
    return np.resize(indices, (process_count, shard_size))[jax.process_index()]


def all_gather_rows(shard: np.ndarray, row_count: int) -> np.ndarray:
    """Concatenates the shards of all processes, without the padding of `get_process_shard`."""
    if not is_multiprocess():
        return shard
    return multihost_utils.process_allgather(shard, tiled=True)[:row_count]


class DataParallelMesh:
    """Replicates the model on every device, and shards each batch along its first axis."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        mesh, self.device_count = Mesh(np.array(devices), "batch"), len(devices)
        self.replicated_sharding = NamedSharding(mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self.stacked_batch_sharding = NamedSharding(mesh, PartitionSpec(None, "batch"))

    @classmethod
    def from_batch_size(cls, batch_size: int) -> Self:
        """Uses the largest number of available devices that divides `batch_size`."""
        available = jax.devices() if is_multiprocess() else devices.get_devices()
        if len(set(Counter(device.process_index for device in available).values())) > 1:
            raise UserError(
                "The processes have different numbers of devices. Give each the same number, "
                "with --gpus-per-task or CUDA_VISIBLE_DEVICES."
            )
        device_count = len(available)
        usable_count = max(n for n in range(1, device_count + 1) if batch_size % n == 0)
        if usable_count < device_count:
            remedy = f"Set train.batch_size to a multiple of {device_count}."
            if is_multiprocess():
                raise UserError(
                    f"train.batch_size={batch_size} is not divisible by the device count "
                    f"({device_count}). {remedy}"
                )
            logger.warning(f"Training on {usable_count} of the {device_count} devices. {remedy}")
        return cls(available[:usable_count])

    def replicate(self, tree: Any) -> Any:
        def replicate_array(array: Any) -> jax.Array:
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                if array.sharding == self.replicated_sharding:
                    return array
                array = array.addressable_data(0)
            return self._put_local_data(array, self.replicated_sharding)

        return jax.tree.map(replicate_array, tree)

    def shard_batch(self, tree: Any) -> Any:
        """Returns the global batch, given this process's shard of it."""
        return jax.tree.map(lambda array: self._put_local_data(array, self.batch_sharding), tree)

    def shard_stacked_batches(self, tree: Any) -> Any:
        """Like `shard_batch`, for batches that are stacked along a leading axis."""
        return jax.tree.map(
            lambda array: self._put_local_data(array, self.stacked_batch_sharding), tree
        )

    def to_abstract(self, tree: Any) -> Any:
        """Returns the shapes of `replicate(tree)`, for compiling before the arrays exist."""
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=self.replicated_sharding
            ),
            tree,
        )

    @staticmethod
    def _put_local_data(array: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(array))

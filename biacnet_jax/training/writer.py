"""Writes a run's history, best model and checkpoints in the background, within a time budget."""

import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from biacnet_jax.artifacts.model_directory import write_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.models.weights import Weights
from biacnet_jax.runtime import devices, distributed
from biacnet_jax.runtime.memory import count_bytes, trim_heap
from biacnet_jax.training.checkpoint_conversion import save_checkpoint
from biacnet_jax.training.tensorboard import remove_scalars_after, write_scalars
from biacnet_jax.training.train_state import Checkpoint

logger = logging.getLogger(__name__)

# The limit for writes of the model, and separately of checkpoints, relative to the elapsed time.
_MAX_WRITE_FRACTION = 0.02
# Estimates the duration of the first checkpoint. Later estimates are the previous duration.
_BYTES_PER_SECOND, _LATENCY_SECONDS = 5e8, 0.5
# On a CPU, a background write would need the same cores, and a second copy of the state.
_MAX_CPU_SNAPSHOT_BYTES = 3e8


@dataclass
class WriteBudget:
    """The duration and start time of the latest write of one kind."""

    duration: float
    start_time: float = dataclasses.field(default_factory=lambda: time.monotonic())

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time

    def is_available(self) -> bool:
        """Returns whether another write would stay within `_MAX_WRITE_FRACTION`."""
        return self.duration <= _MAX_WRITE_FRACTION * self.elapsed


class RunWriter:
    """Every process calls the same methods, and only the primary process writes.

    `model/` may be newer than the checkpoint. Each checkpoint therefore holds the best weights up
    to its own step, from which resuming writes `model/` again.
    """

    def __init__(self, run: RunDirectory, metadata: ModelMetadata, state_bytes: int) -> None:
        self._run, self._metadata = run, metadata
        # The history has its own thread, so that it does not queue behind a checkpoint.
        self._history_executor, self._executor = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []
        self._history_future: Future[None] | None = None
        self._checkpoint_future: Future[None] | None = None
        self.model_budget = WriteBudget(0)
        self.checkpoint_budget = WriteBudget(_LATENCY_SECONDS + state_bytes / _BYTES_PER_SECOND)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._history_executor.shutdown()
        self._executor.shutdown()

    def is_idle(self) -> bool:
        """Returns whether no model or checkpoint is being written."""
        return all(x.done() or x is self._history_future for x in self._futures)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        """Replaces the stored history, which may be longer if the run was killed."""

        def write_files() -> None:
            remove_scalars_after(self._run.tensorboard_directory, len(history))
            write_scalars(self._run.tensorboard_directory, history[-1])
            self._run.write_history(history)

        self._history_future = self._submit(self._history_executor, write_files)

    def write_model(self, weights: Weights) -> None:
        """Replaces `model/`. `weights` must not be donated to a later step."""
        write = partial(write_model, self._run.model_directory, self._metadata, weights)
        self._submit_timed("model", self.model_budget, write, time.monotonic())

    def write_checkpoint(self, checkpoint: Checkpoint, is_final: bool = False) -> None:
        """On return, the next step may overwrite the state. No step follows a final checkpoint."""
        start_time, state, history_future = time.monotonic(), checkpoint.state, self._history_future
        snapshot_bytes = count_bytes(state) - count_bytes(state.frozen_weights)
        is_large = devices.is_cpu() and snapshot_bytes > _MAX_CPU_SNAPSHOT_BYTES
        if is_large:
            trim_heap()
        needs_snapshot = not (is_final or is_large)
        if needs_snapshot and distributed.is_primary_process():
            # On a CPU, `device_get` returns views of the arrays.
            copy_tree = partial(jax.tree.map, np.array) if devices.is_cpu() else jax.device_get
            state = state.copy_mutable_arrays(copy_tree)

        def save() -> None:
            if history_future:  # Resuming writes only the last epoch's scalars again.
                history_future.result()
            save_checkpoint(self._run, checkpoint._replace(state=state))

        self._checkpoint_future = self._submit_timed(
            "checkpoint", self.checkpoint_budget, save, start_time
        )
        if is_large and not is_final:
            self.wait_for_all()
            trim_heap()

    def raise_failures(self) -> None:
        """Raises the error of any write that has failed. It does not block."""
        self._collect_results([future for future in self._futures if future.done()])

    def wait_for_model(self) -> None:
        """Blocks until the model and the history are on disk."""
        self._collect_results([x for x in self._futures if x is not self._checkpoint_future])

    def wait_for_all(self) -> None:
        """Blocks until everything is on disk."""
        self._collect_results(list(self._futures))

    def _collect_results(self, futures: list[Future[None]]) -> None:
        with distributed.synchronize_processes():
            for future in futures:
                self._futures.remove(future)
                future.result()

    def _submit_timed(
        self, name: str, budget: WriteBudget, write: Callable[[], None], start_time: float
    ) -> Future | None:
        """Charges `budget` with the write, and with the time since `start_time`."""
        budget.start_time, blocked_seconds = start_time, time.monotonic() - start_time

        def write_and_measure() -> None:
            write_start = time.monotonic()
            write()
            budget.duration = blocked_seconds + time.monotonic() - write_start
            logger.debug(f"Wrote the {name} in {budget.duration:.2f} s")

        return self._submit(self._executor, write_and_measure)

    def _submit(self, executor: ThreadPoolExecutor, write: Callable[[], None]) -> Future | None:
        if not distributed.is_primary_process():
            return None
        self._futures.append(executor.submit(write))
        return self._futures[-1]

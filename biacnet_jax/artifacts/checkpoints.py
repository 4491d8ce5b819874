"""The format of a run's checkpoint. Orbax deletes the old one only once the new one is complete.

`checkpoints/STEP/` has these items:

    state         step, weights/KEY, moments/{rest,backbone}/{count,mu/KEY,nu/KEY}
    progress      JSON with history, losses and seconds
    best_weights  KEY

KEY is a key of `weights.safetensors`. Frozen weights have no moments. `best_weights` is optional,
and omits the weights that `train.trainable_blocks` freezes. Importing this module imports Orbax,
which takes about a second.
"""

import gc
import logging
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.weight_keys import from_stored_keys, to_stored_key, to_stored_keys
from biacnet_jax.errors import UserError
from biacnet_jax.runtime import devices, distributed
from biacnet_jax.runtime.memory import count_bytes
from biacnet_jax.utils.console import suppress_logger

logger = logging.getLogger(__name__)

# After a failed save, the pending writes count as finished once none has reported for this long.
_DRAIN_SECONDS = 1.0

Tree = dict[str, Any]


class AdamState(NamedTuple):
    count: Any
    mu: Tree
    nu: Tree


class StoredState(NamedTuple):
    step: Any
    weights: Tree
    """The parameters and the batch statistics."""
    head_adam_state: AdamState
    backbone_adam_state: AdamState | None


class StoredProgress(NamedTuple):
    history: list[dict[str, Any]]
    epoch_losses: list[float]
    epoch_seconds: float


class StoredCheckpoint(NamedTuple):
    state: StoredState
    progress: StoredProgress
    best_weights: Tree | None


def write_checkpoint(run: RunDirectory, checkpoint: StoredCheckpoint) -> None:
    """Replaces the run's checkpoint. If that fails, it raises `UserError` and keeps the old one."""
    state, progress, best_weights = checkpoint
    trees = {"state": _encode_state(state)}
    if best_weights is not None:
        trees["best_weights"] = to_stored_keys(best_weights)
    if distributed.is_multiprocess():  # Orbax would gather each array from all processes.
        trees = jax.tree.map(np.asarray, trees)
    progress_json = {
        "history": progress.history,
        "losses": progress.epoch_losses,
        "seconds": progress.epoch_seconds,
    }
    directory = run.checkpoint_directory
    if reason := _try_save(directory, int(state.step), trees, progress_json):
        for incomplete in directory.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(incomplete, ignore_errors=True)
        raise UserError(
            f"Could not write a checkpoint of {count_bytes(trees) / 1e6:,.0f} MB to {directory}: "
            "is the disk full? The last good checkpoint is intact. Free some space, and run the "
            f"same command again. ({reason})"
        )
    run.no_checkpoint_marker.unlink(missing_ok=True)


def read_checkpoint(
    run: RunDirectory, get_abstract_state: Callable[[int], StoredState], frozen_keys: Iterable[str]
) -> StoredCheckpoint:
    """Restores the newest checkpoint to one device of this process, whichever devices wrote it.

    Args:
        run: The run.
        get_abstract_state: Returns the shapes and dtypes of the state after a number of steps.
        frozen_keys: The weights that `best_weights` omits.

    Raises:
        UserError: The checkpoint is missing or corrupt, or has other shapes.
    """
    directory = run.checkpoint_directory
    sharding = jax.sharding.make_single_device_sharding(devices.get_device())
    try:
        with _open_manager(directory) as manager:
            step = max(manager.all_steps())
            abstract_state = get_abstract_state(step)
            target = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                _encode_state(abstract_state),
            )
            items = {"state": ocp.args.StandardRestore(target), "progress": ocp.args.JsonRestore()}
            if (directory / str(step) / "best_weights").exists():
                omitted = set(map(to_stored_key, frozen_keys))
                best_target = {key: x for key, x in target["weights"].items() if key not in omitted}
                items["best_weights"] = ocp.args.StandardRestore(best_target)
            restored = manager.restore(step, args=ocp.args.Composite(**items))
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise UserError(
            f"The checkpoint in {directory} is missing or corrupt ({_summarize_error(error)}). "
            "Restore it from a backup, or pass --out with another directory to start a new run."
        ) from error
    keys, progress = abstract_state.weights.keys(), restored["progress"]
    best_weights = restored.get("best_weights")
    return StoredCheckpoint(
        _decode_state(restored["state"], keys),
        StoredProgress(progress["history"], progress["losses"], progress["seconds"]),
        None if best_weights is None else from_stored_keys(best_weights, keys),
    )


def read_legacy_best_weights(run: RunDirectory) -> Tree:
    """Returns the best weights for a checkpoint of run format 3 or earlier, which lacks them.

    In those formats, `model/` was never newer than the checkpoint.
    """
    return read_model(run.model_directory)[1]


def _encode_state(state: StoredState) -> Tree:
    groups = {"rest": state.head_adam_state, "backbone": state.backbone_adam_state}
    moments = {
        group: {"count": adam.count, "mu": to_stored_keys(adam.mu), "nu": to_stored_keys(adam.nu)}
        for group, adam in groups.items()
        if adam is not None
    }
    return {"step": state.step, "weights": to_stored_keys(state.weights), "moments": moments}


def _decode_state(tree: Tree, keys: Iterable[str]) -> StoredState:
    groups = {
        group: AdamState(
            adam["count"], from_stored_keys(adam["mu"], keys), from_stored_keys(adam["nu"], keys)
        )
        for group, adam in tree["moments"].items()
    }
    weights = from_stored_keys(tree["weights"], keys)
    return StoredState(tree["step"], weights, groups["rest"], groups.get("backbone"))


def _try_save(directory: Path, step: int, trees: dict[str, Tree], progress: Tree) -> str | None:
    """Returns the reason if the save fails.

    The exception does not escape: its frames hold failed futures, which log a traceback whenever
    they are garbage-collected.
    """
    arguments = ocp.args.Composite(
        progress=ocp.args.JsonSave(progress),
        **{name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()},
    )
    with _suppress_async_errors() as suppressed:
        try:
            directory.mkdir(exist_ok=True)
            with _open_manager(directory, saved_trees=trees) as manager:
                manager.save(step, args=arguments)
            return None
        except (OSError, ValueError, ExceptionGroup) as error:
            reason = _summarize_error(error) or type(error).__name__
            logger.debug(traceback.format_exc())
        suppressed_count = None
        while suppressed_count != len(suppressed):
            suppressed_count = len(suppressed)
            time.sleep(_DRAIN_SECONDS)
            gc.collect()
        return reason


@contextmanager
def _suppress_async_errors() -> Iterator[list[str]]:
    """Collects the errors that pending writes report after Orbax has closed their event loop."""
    original_hook, suppressed = sys.unraisablehook, list[str]()
    library_loggers = [logging.getLogger(name) for name in ("asyncio", "absl")]

    def handle_unraisable(report: Any) -> None:
        if str(report.exc_value) == "Event loop is closed":
            suppressed.append(str(report.exc_value))
        else:
            original_hook(report)

    def filter_record(record: logging.LogRecord) -> bool:
        if is_from_orbax := "orbax" in record.pathname + record.getMessage():
            suppressed.append(record.getMessage())
        return not is_from_orbax

    sys.unraisablehook = handle_unraisable
    for library_logger in library_loggers:
        library_logger.addFilter(filter_record)
    try:
        yield suppressed
    finally:
        sys.unraisablehook = original_hook
        for library_logger in library_loggers:
            library_logger.removeFilter(filter_record)


@contextmanager
def _open_manager(
    directory: Path, saved_trees: Iterable[str] = ()
) -> Iterator[ocp.CheckpointManager]:
    index = jax.process_index()
    # Every process holds the whole state, so Orbax needs no barrier between them.
    single_process = ocp.options.MultiprocessingOptions(index, {index}, str(index))
    options = ocp.CheckpointManagerOptions(
        save_decision_policy=ocp.checkpoint_managers.FixedIntervalPolicy(1),
        preservation_policy=ocp.checkpoint_managers.LatestN(1),
        enable_async_checkpointing=False,
        create=False,
        cleanup_tmp_directories=distributed.is_primary_process(),
        multiprocessing_options=single_process,
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name in saved_trees:  # Floats barely compress, and compression costs time and memory.
        handler = ocp.PyTreeCheckpointHandler(
            use_compression=False, multiprocessing_options=single_process
        )
        registry.add(name, ocp.args.PyTreeSave, handler)
    # Orbax logs routine events as warnings, and a traceback for each exception that it raises.
    with (
        suppress_logger("absl"),
        ocp.CheckpointManager(
            directory.absolute(), options=options, handler_registry=registry
        ) as manager,
    ):
        yield manager


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300]

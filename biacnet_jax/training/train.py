"""The stages of a run: setup, training, calibration and the test evaluation."""

import atexit
import logging
import os
import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import jax

from biacnet_jax.artifacts.resume_settings import apply_retained_defaults, format_retained_defaults
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config, load_config
from biacnet_jax.errors import UserError
from biacnet_jax.inference.classifier import Classifier
from biacnet_jax.runtime import devices, distributed
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.runtime.memory import count_bytes, trim_heap
from biacnet_jax.runtime.tuning import bypass_unsafe_compilation_cache
from biacnet_jax.tasks.evaluation import MetricsDict
from biacnet_jax.training.setup import load_recorded_dataset, resume_run, start_run
from biacnet_jax.training.signals import allow_interrupt, defer_signals
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        folder: The run directory.
        metrics: The content of `metrics.json`: the metrics of each evaluated split.
    """

    folder: Path
    metrics: dict[str, MetricsDict]


@with_default_logging
def train(
    config: Config | PathLike, out: PathLike | None = None, *, explicit_keys: Collection[str] = ()
) -> TrainResult:
    """Trains, calibrates and tests a model, or resumes the unfinished run in `out`.

    A finished run is not trained again: its stored metrics are returned.

    Args:
        config: A config, or a file or name for `load_config`.
        out: The run directory. The default is `config.out`, or else `runs/NAME`.
        explicit_keys: The dotted config keys that were set deliberately, as by `--set`. A run of an
            earlier release keeps that release's defaults; for these keys, such a difference is an
            error instead.

    Returns:
        The run directory and the metrics.

    Raises:
        UserError: The config or the data is invalid, `out` contains other files or a run with
            another config, the loss is not finite, or memory or disk space ran out.
        KeyboardInterrupt: SIGINT or SIGTERM stopped the run. The same call resumes it.
    """
    config = load_config(config).resolve_paths()
    run = RunDirectory(Path(out or config.out or Path("runs", config.run_name)).expanduser())
    return train_run(run, config, explicit_keys)


def train_run(
    run: RunDirectory,
    config: Config,
    explicit_keys: Collection[str],
    split_reference: RunDirectory | None = None,
) -> TrainResult:
    """Like `train`, for a `config` with absolute paths.

    A new run is split by the groups of `split_reference`, if that is given.
    """
    # No Python signal handler can run while this blocks, so it precedes `defer_signals`.
    distributed.initialize_distributed()
    try:
        with (
            defer_signals(),
            jax.default_device(devices.resolve_device(config.train.device)),
            bypass_unsafe_compilation_cache(),
        ):
            return TrainResult(run.path, _run_stages(run, config, explicit_keys, split_reference))
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if user_error := _to_user_error(error):
            raise user_error from error
        raise


def _run_stages(
    run: RunDirectory,
    config: Config,
    explicit_keys: Collection[str],
    split_reference: RunDirectory | None,
) -> dict[str, MetricsDict]:
    precision = _select_precision(run, config)
    devices.log_device(precision)
    config.data.check_output_outside_data(run.path)
    if config.train.device.startswith("cuda") and devices.is_cpu():
        logger.warning(f"train.device is {config.train.device}, but JAX has no GPU: using the CPU")

    with ExitStack() as stack:
        with distributed.synchronize_processes():
            if distributed.is_primary_process():
                stack.enter_context(run.acquire_lock(config, explicit_keys))
        is_resuming = run.has_progress()
        if all(distributed.all_reduce_any(is_resuming, not is_resuming)):
            raise UserError(f"Not all processes see {run.path}. Put it on a shared file system.")
        if is_resuming:
            config = _retain_earlier_defaults(run, config, explicit_keys)
        if config.train.evaluate_test and run.is_test_withheld():
            return _test_finished_run(run, config)

        compiler = stack.enter_context(BackgroundCompiler())
        with allow_interrupt():
            if is_resuming:
                setup = resume_run(run, config, compiler)
            else:
                setup = start_run(run, config, precision, compiler, split_reference)
        if setup is None:
            return run.read_metrics()
        setup.programs.start_prefetching()
        # Imported while XLA compiles: TensorBoard and Matplotlib are slow to import.
        from biacnet_jax.training.final_evaluation import calibrate_and_test
        from biacnet_jax.training.trainer import Trainer
        from biacnet_jax.training.writer import RunWriter

        dataset, programs, builder = setup.dataset, setup.programs, setup.step_builder
        writer = RunWriter(run, builder.metadata, count_bytes(setup.checkpoint.state))
        trainer = Trainer(*setup, stack.enter_context(writer))
        del setup  # It references the initial state.
        classifier = Classifier(builder.metadata, trainer.run_training())
        has_test = config.train.evaluate_test and dataset.get_examples("test")
        logger.info(
            f"{'Testing' if has_test else 'Calibrating'} the model of epoch "
            f"{trainer.progress.best_epoch}, the best on validation"
        )
        features = trainer.features
        del trainer  # The optimizer state is twice the size of the model.
        trim_heap()
        with allow_interrupt():  # After an interrupt, `writer` completes the final checkpoint.
            programs.wait_for_test()
        return calibrate_and_test(
            run, dataset, classifier, config, builder.config, writer, features
        )


def _select_precision(run: RunDirectory, config: Config) -> str:
    """Returns the precision with which the run began, or else one that all processes support."""
    if run.has_progress():
        precision = run.read_stored_settings().precision
    else:
        precision = devices.resolve_precision(config.train.precision)
    return "float32" if distributed.all_reduce_any(precision == "float32")[0] else precision


def _retain_earlier_defaults(
    run: RunDirectory, config: Config, explicit_keys: Collection[str]
) -> Config:
    retained = run.find_retained_defaults(config, explicit_keys)
    if retained and not run.is_finished():
        settings = format_retained_defaults(retained)
        logger.warning(f"An earlier release began this run. It keeps {settings}.")
    return apply_retained_defaults(config, retained)


def _test_finished_run(run: RunDirectory, config: Config) -> dict[str, MetricsDict]:
    from biacnet_jax.training.final_evaluation import evaluate_withheld_test

    with allow_interrupt():
        dataset = load_recorded_dataset(run, config)
    logger.info(f"The run in {run.path} is trained already. Testing its stored model")
    return evaluate_withheld_test(run, dataset, config)


def _to_user_error(error: Exception) -> UserError | None:
    """Recognizes exhausted memory, and the loss of another process."""
    reason = str(error).partition("\n")[0][:200]
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", reason):
        return UserError(
            f"Out of memory ({reason}). Set train.rematerialise=true or, for a backbone without "
            "BatchNorm, a lower train.micro_batch_size: neither changes the result. Or lower "
            "train.batch_size."
        )
    is_collective_error = re.search("gloo|nccl|coordination", str(error), re.IGNORECASE)
    if distributed.is_multiprocess() and is_collective_error:
        atexit.register(os._exit, 1)  # JAX's exit handler would wait for that process, then abort.
        return UserError(f"Lost another process ({reason}). Restart all processes to resume.")
    return None

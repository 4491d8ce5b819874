"""Logging and progress bars. Both go to standard error; standard output is for results."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from tqdm import tqdm

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_package_logger = logging.getLogger("biacnet_jax")
_is_output_disabled = False


class StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _is_output_disabled:
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            tqdm.write(prefix + self.format(record), file=sys.stderr)


@contextmanager
def log_to_stderr(level: int) -> Iterator[None]:
    """Sends the package's records of `level` and above to standard error only, within the block."""
    logger = _package_logger
    original = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [StderrHandler()], False
    logger.setLevel(level)
    try:
        with preserve_root_logger():
            yield
    finally:
        logger.handlers, logger.propagate = original[:2]
        logger.setLevel(original[2])


@contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Keeps absl, in Orbax and TFDS, from calling `logging.basicConfig` within the block."""
    if logging.root.handlers or not logging.lastResort:
        yield
        return
    logging.root.addHandler(logging.lastResort)  # It is what handles records without any handler.
    try:
        yield
    finally:
        logging.root.removeHandler(logging.lastResort)


def with_default_logging(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes `function` log to standard error if the application has configured no handler."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _package_logger.hasHandlers():
            with preserve_root_logger():
                return function(*args, **kwargs)
        with log_to_stderr(_package_logger.level or logging.INFO):
            return function(*args, **kwargs)

    return call


@contextmanager
def suppress_logger(name: str) -> Iterator[None]:
    """Disables another library's logger within the block."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with preserve_root_logger():
            yield
    finally:
        logger.disabled = was_disabled


def disable_output() -> None:
    """Turns off logs, progress bars and results, for the secondary processes of a run."""
    global _is_output_disabled
    _is_output_disabled = True


def print_result(*lines: str) -> None:
    """Prints `lines` to standard output, at every log level."""
    if not _is_output_disabled:
        print(*lines, sep="\n")


def create_progress_bar(description: str, **options: Any) -> tqdm:
    """Returns a bar that is shown at level INFO, and is rarely redrawn in a log file."""
    is_terminal = sys.stderr.isatty()
    defaults = {
        "unit": " images",
        "disable": _is_output_disabled or not _package_logger.isEnabledFor(logging.INFO),
        "leave": False,
        "dynamic_ncols": True,
        "delay": 0.5 if is_terminal else 10,
        "mininterval": 0.2 if is_terminal else 30,
        "maxinterval": 60,
    }
    return tqdm(desc=description, file=sys.stderr, **defaults | options)


def exclude_elapsed_time(bar: tqdm, seconds: float) -> None:
    """Excludes a pause from the bar's rate. `tqdm.unpause` would also drop the preceding work."""
    if not bar.disable:
        bar.start_t += seconds
        bar.last_print_t += seconds

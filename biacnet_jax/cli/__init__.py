"""The `biacnet` command. JAX is imported only after the arguments are parsed, to keep help fast."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import biacnet_jax
from biacnet_jax.cli.arguments import create_parser
from biacnet_jax.errors import Interrupted, UserError
from biacnet_jax.utils.console import log_to_stderr

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, by default `sys.argv`, and returns its exit status."""
    _configure_interpreter()
    options, unknown = create_parser().parse_known_args(arguments)
    if unknown:
        hint = "Each setting needs its own --set KEY=VALUE. " if hasattr(options, "set") else ""
        return _report_exit(f"Error: unknown arguments: {' '.join(unknown)}. {hint}See --help.", 2)
    with log_to_stderr(getattr(options, "log_level", logging.INFO)):
        try:
            logger.debug(f"biacnet-jax {biacnet_jax.__version__}, Python {sys.version.split()[0]}")
            biacnet_jax.configure_runtime()
            _run_imports(options.import_paths)
            options.command(options)
        except UserError as error:
            return _report_exit(f"Error: {error}", 1)
        except Interrupted as interrupt:
            return _report_exit(str(interrupt), 128 + interrupt.signal_number)
        except KeyboardInterrupt:
            return _report_exit("Stopped.", 128 + signal.SIGINT)
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            reason = error.strerror or error
            return _report_exit(f"Error: {prefix}{reason}. Check the path and the disk.", 1)
    return 0


def _configure_interpreter() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # Skips a 0.4 s garbage collection of JAX's objects at exit.
    gc.set_threshold(50_000)  # At the default of 700, imports and tracing take a third longer.


def _run_imports(paths: Sequence[Path]) -> None:
    from biacnet_jax.config.loading import run_python_file

    for path in paths:
        run_python_file(path.expanduser())


def _report_exit(message: str, exit_status: int) -> int:
    print(message, file=sys.stderr)
    return exit_status

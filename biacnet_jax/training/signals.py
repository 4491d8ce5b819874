"""Defers SIGINT and SIGTERM until the run has saved, except where stopping loses no progress."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from biacnet_jax.errors import Interrupted
from biacnet_jax.runtime import distributed


@dataclass
class _SignalState(threading.local):
    """Handlers run in the main thread, so a run in another thread sees no signal."""

    pending_signal: int | None = None
    is_interruptible: bool = False


_state = _SignalState()


@contextmanager
def defer_signals() -> Iterator[None]:
    """Records the first signal, and raises `Interrupted` on exit unless the block has handled it.

    A second signal goes to the original handler immediately.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    original_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)

    def record_signal(signal_number: int, _: object) -> None:
        # It stays pending, since Python discards an exception from a finalizer or a GC callback.
        _state.pending_signal = signal_number
        restore_handlers()
        if _state.is_interruptible:
            _raise_pending_signal()

    for number in signal_numbers:
        signal.signal(number, record_signal)
    try:
        yield
        with distributed.synchronize_processes():
            _raise_pending_signal()
        restore_handlers()
        _raise_pending_signal()  # It arrived while the processes synchronized.
    finally:
        restore_handlers()
        _state.pending_signal = None


@contextmanager
def allow_interrupt() -> Iterator[None]:
    """A pending or new signal raises `Interrupted`, in all processes.

    All processes must enter the block, and it must contain no collective operation.
    """
    with distributed.synchronize_processes():
        try:
            _state.is_interruptible = True
            _raise_pending_signal()
            yield
        finally:
            _state.is_interruptible = False


def get_pending_signal() -> int | None:
    return _state.pending_signal


def _raise_pending_signal() -> None:
    if number := _state.pending_signal:
        name = signal.Signals(number).name
        raise Interrupted(f"Stopped by {name}. The same command resumes.", number)

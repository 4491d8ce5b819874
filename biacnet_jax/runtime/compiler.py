"""Compiles programs in background threads, while the caller decodes images or trains."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self

import jax
from jax.stages import Compiled, Lowered

from biacnet_jax.runtime import distributed
from biacnet_jax.utils.parallel import get_core_count


class BackgroundCompiler:
    """Programs are traced one at a time, since that holds the GIL, and compiled in parallel."""

    def __init__(self) -> None:
        self._device = jax.config.jax_default_device
        self._tracing_lock = threading.Lock()
        # Autotuning is distributed over the processes, so they must compile in the same order.
        self._executor = ThreadPoolExecutor(
            1 if distributed.is_multiprocess() else get_core_count()
        )
        self._is_closed = False
        self._programs: dict[Hashable, Future[Compiled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False, cancel_futures=True)

    def compile(self, lower: Callable[..., Lowered], *arguments: Hashable) -> Future[Compiled]:
        """Schedules `lower(*arguments).compile()`, once for equal arguments."""

        def lower_and_compile() -> Compiled:
            with jax.default_device(self._device):  # The default device is thread-local.
                with self._tracing_lock:
                    lowered = lower(*arguments)
                if self._is_closed:  # After an error, compiling would only delay the exit.
                    raise CancelledError
                return lowered.compile()

        key = (lower, *arguments)
        if key not in self._programs:
            self._programs[key] = self._executor.submit(lower_and_compile)
        return self._programs[key]

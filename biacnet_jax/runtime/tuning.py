"""XLA compiler options, and the opt-in tuning of the whole process."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from biacnet_jax.runtime import devices
from biacnet_jax.runtime.memory import retain_freed_memory
from biacnet_jax.utils.files import compute_cache_key, get_cache_directory

logger = logging.getLogger(__name__)

# By default XLA uses only half of an AVX-512 register. Other hardware ignores this option.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
_MAX_COMPILATION_CACHE_BYTES = 2 * 10**9


def is_legacy_cpu_backend() -> bool:
    """Whether this is the CPU backend of a JAX before 0.12, such as Python 3.11 resolves."""
    return jax.__version_info__ < (0, 12) and devices.is_cpu()


def get_step_compiler_options() -> dict[str, Any]:
    if is_legacy_cpu_backend():
        # In JAX 0.10 this pass removes optimization barriers too early. The recomputation of
        # `jax.checkpoint` is then scheduled during the forward pass, and saves no memory.
        return COMPILER_OPTIONS | {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return COMPILER_OPTIONS


@functools.cache
def configure_runtime() -> None:
    """Tunes the whole process for speed, as the `biacnet` command does.

    It enables JAX's persistent compilation cache, unless one is configured already. On a CPU it
    also makes dispatch synchronous and glibc retain freed memory, so that the process stays at its
    peak size. The settings last until the process exits. Call it before any other use of JAX, which
    reads the dispatch mode once.
    """
    # Temporary buffers then come from the calling thread's heap, which glibc can retain.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _enable_compilation_cache()
    # Querying the backend here would prevent a later `jax.distributed.initialize`.
    devices.call_after_initialization(_configure_cpu_backend)


@contextlib.contextmanager
def bypass_unsafe_compilation_cache() -> Iterator[None]:
    """Disables the persistent compilation cache within the block, if there are several CPU devices.

    There, a deserialized training step can deadlock in its all-reduce.
    """
    is_unsafe = devices.is_cpu() and jax.device_count() > 1
    if not (is_unsafe and jax.config.jax_enable_compilation_cache):
        yield
        return
    _set_cache_enabled(False)
    try:
        yield
    finally:
        _set_cache_enabled(True)


def _set_cache_enabled(is_enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", is_enabled)
    compilation_cache.reset_cache()  # JAX 0.10 reads the setting only once.


def _configure_cpu_backend() -> None:
    if devices.is_cpu():
        retain_freed_memory()


def _enable_compilation_cache() -> None:
    """Does nothing if the user has configured a cache, or if the cache directory is read-only."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    with contextlib.suppress(OSError):
        # A cluster's nodes share the cache, and machine code for one CPU may crash on another.
        cpu_key = compute_cache_key(sorted(devices.get_cpu_flags()))
        directory = get_cache_directory(f"compiled/{cpu_key}")
        (directory / ".lockfile").touch()
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()
        logger.debug(f"Compilation cache: {directory}")

"""Memory limits, and glibc heap tuning that lets a CPU step reuse its temporary buffers.

Mapping these buffers anew for each step costs a third of the step.
"""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from biacnet_jax.runtime import devices

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
# With this much padding, glibc never unmaps a thread's heap.
_THREAD_HEAP_BYTES = 64 * 2**20
# glibc needs this many extra bytes in a free chunk in order to align a block.
_ALIGNMENT_PADDING_BYTES = 112
_MIN_TRIMMED_BUFFER_BYTES = 200_000_000
# On a CPU the memory-mapped cache is as fast, and does not count as the process's memory.
_MAX_CPU_RESIDENT_BYTES = 100_000_000

_is_memory_retained = False
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc:
    _glibc.malloc.argtypes, _glibc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    _glibc.free.argtypes = [ctypes.c_void_p]
    _glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def retain_freed_memory() -> None:
    """Makes glibc keep freed memory for the rest of the process. Only `trim_heap` releases it."""
    global _is_memory_retained
    if _glibc:
        _is_memory_retained = True
        _glibc.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)


def trim_heap() -> None:
    """Returns free memory to the kernel. Call it between workloads, which fragment the heap."""
    if _glibc:
        _glibc.malloc_trim(0)


def check_memory_limit(compiled: jax.stages.Compiled) -> None:
    """Raises `MemoryError` if `compiled` cannot fit. The kernel would kill the process silently."""
    required, limit = _get_required_bytes(compiled) / 1e9, _get_memory_limit() / 1e9
    if required > limit:
        raise MemoryError(f"a step needs {required:.1f} GB, and the limit is {limit:.1f} GB")


def count_bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def has_device_capacity(byte_count: int, programs: Iterable[jax.stages.Compiled]) -> bool:
    """Whether each device can hold `byte_count` bytes of images while it runs any of `programs`."""
    limit = (devices.get_device().memory_stats() or {}).get("bytes_limit")
    if limit is None:
        return byte_count <= _MAX_CPU_RESIDENT_BYTES
    if byte_count > _get_memory_limit() / 4:  # The images pass through host memory in one piece.
        return False
    # A small dataset does not wait for the programs to compile.
    return byte_count <= 0.02 * limit or all(
        byte_count + _get_required_bytes(program) <= 0.7 * limit for program in programs
    )


def _get_required_bytes(compiled: jax.stages.Compiled) -> int:
    sizes = compiled.memory_analysis()
    return getattr(sizes, "temp_size_in_bytes", 0) + getattr(sizes, "argument_size_in_bytes", 0)


def _get_memory_limit() -> int:
    """Returns the physical memory in bytes, or the cgroup limit of a container or Slurm job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        files = (Path("/sys/fs/cgroup", x, "memory.max") for x in (group, *group.parents))
        limits += [int(text) for x in files if x.exists() and (text := x.read_text())[0].isdigit()]
    return min(limits)


def wrap_with_heap_trimming(compiled: jax.stages.Compiled) -> Callable[..., Any]:
    """Returns `compiled`, preceded by `trim_heap` whenever its temporary buffer would move.

    The free chunk that an aligned buffer leaves is often a few bytes too small for the next one.
    Without trimming, such chunks add up to many times the step's own memory. Huge pages make the
    page faults at the new address cheap.
    """
    size = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
    if _glibc is None or not _is_memory_retained or size < _MIN_TRIMMED_BUFFER_BYTES:
        return compiled
    previous_address = 0

    def run_program(*arguments: Any) -> Any:
        nonlocal previous_address
        address = _glibc.malloc(size + _ALIGNMENT_PADDING_BYTES) or 0
        _glibc.free(address)
        if abs(address - previous_address) > size // 16:
            trim_heap()
            _glibc.madvise(address - address % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
        previous_address = address
        return compiled(*arguments)

    return run_program

"""Queries the local devices, and selects the defaults that depend on them."""

import logging
import platform
from collections.abc import Callable
from pathlib import Path

import jax

from biacnet_jax.errors import UserError, format_count
from biacnet_jax.utils.console import suppress_logger
from biacnet_jax.utils.parallel import get_core_count

logger = logging.getLogger(__name__)

_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_CPU_INFO = Path("/proc/cpuinfo")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}

_local_devices: list[jax.Device] = []
_initialization_callbacks: list[Callable[[], None]] = []


def get_devices() -> list[jax.Device]:
    """Returns this process's devices, or only `jax.default_device` if that is set."""
    default = jax.config.jax_default_device
    return [default] if isinstance(default, jax.Device) else _get_local_devices()


def get_device() -> jax.Device:
    return get_devices()[0]


def resolve_device(name: str) -> jax.Device | None:
    """Returns the device that `train.device` names, or None for all devices.

    Without a GPU, `cuda` and `cuda:N` resolve to the CPU.
    """
    backend, _, index = name.partition(":")
    available = _get_local_devices()
    if name in ("auto", "cuda") or available[0].platform == "cpu":
        return jax.config.jax_default_device
    if backend == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if int(index) >= len(available):
        last_index = len(available) - 1
        raise UserError(f"train.device cannot be {name}. Use cuda:0 to cuda:{last_index}.")
    return available[int(index)]


def call_after_initialization(callback: Callable[[], None]) -> None:
    """Calls `callback` when this module first queries the backend, or at once if it has."""
    if _local_devices:
        callback()
    else:
        _initialization_callbacks.append(callback)


def _get_local_devices() -> list[jax.Device]:
    if not _local_devices:
        # JAX logs a traceback about an unusable GPU, which `log_device` reports in one line.
        with suppress_logger("jax._src.xla_bridge"):
            _local_devices[:] = jax.local_devices()
        while _initialization_callbacks:
            _initialization_callbacks.pop()()
    return _local_devices


def is_cpu() -> bool:
    return get_device().platform == "cpu"


def get_default_micro_batch_size(image_size: int) -> int:
    """On a CPU, a few images are as fast per image as a full batch, in far less memory."""
    return min(max(4 * 224**2 // image_size**2, 1), 32) if is_cpu() else 64


def _read_cpu_info(*keys: str) -> str:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")


def get_cpu_flags() -> set[str]:
    return set(_read_cpu_info("flags", "Features").split())


def get_device_name() -> str:
    """Returns a description such as `GPU (NVIDIA H100) × 4 in each of 2 processes`."""
    device, device_count, process_count = get_device(), len(get_devices()), jax.process_count()
    cpu_model = _read_cpu_info("model name") or platform.machine()
    cpu = f"{cpu_model}, {format_count(get_core_count(), 'core')}"
    name = f"{device.platform.upper()} ({cpu if is_cpu() else device.device_kind})"
    name += f" × {device_count}" * (device_count > 1)
    return name + f" in each of {process_count} processes" * (process_count > 1)


def log_device(precision: str) -> None:
    """Logs the device and `precision`, and warns of a GPU that JAX cannot use."""
    logger.info(f"Device: {get_device_name()}, {precision}")
    if _get_local_devices()[0].platform == "cpu" and _NVIDIA_DRIVER.exists():
        logger.warning(
            "An NVIDIA GPU is present, but JAX cannot use it. Install the cuda12 or cuda13 "
            "extra, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )


def resolve_precision(precision: str) -> str:
    """Resolves `auto` to bfloat16 only with hardware support: emulation is slower than float32."""
    if precision in ("float32", "bfloat16"):
        return precision
    if precision != "auto":
        raise UserError(f"The precision cannot be {precision!r}. Use float32, bfloat16 or auto.")
    return "bfloat16" if _has_native_bfloat16() else "float32"


def _has_native_bfloat16() -> bool:
    if is_cpu():
        return bool(_BFLOAT16_FLAGS & get_cpu_flags())
    capability = str(getattr(get_device(), "compute_capability", ""))
    return get_device().platform == "tpu" or (capability[:1].isdigit() and float(capability) >= 8)

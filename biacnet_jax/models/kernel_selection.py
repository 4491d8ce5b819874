"""Selects the fastest kernels for the device. No other module of `models` queries the device."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from biacnet_jax.config import ModelConfig
from biacnet_jax.models.attention import compute_attention
from biacnet_jax.models.options import AttentionImplementation, ComputeOptions
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.tuning import is_legacy_cpu_backend

logger = logging.getLogger(__name__)


def select_compute_options(
    config: ModelConfig, precision: DTypeLike, *, for_training: bool = False, remat: bool = False
) -> ComputeOptions:
    """Returns the options with which the model runs fastest on the current device.

    Args:
        config: The architecture.
        precision: The dtype of matrix multiplications and convolutions.
        for_training: Whether the model is built for the training step.
        remat: Whether to apply gradient checkpointing to the backbone.
    """
    dtype = jnp.dtype(precision).name
    backbone, is_cpu = get_backbone_config(config), devices.is_cpu()
    use_cudnn = (
        backbone.has_attention
        and dtype == "bfloat16"
        and devices.get_device().platform == "gpu"
        and is_cudnn_attention_supported()
    )
    return ComputeOptions(
        dtype=dtype,
        attention="cudnn" if use_cudnn else "unfused",
        matmul="legacy_cpu" if dtype != "float32" and is_legacy_cpu_backend() else "default",
        # Without barriers, XLA's CPU backend fuses the residual sums of all earlier blocks into
        # each block, and compiles a distinct kernel per block.
        block_barriers=for_training and is_cpu and not backbone.has_convolutions,
        remat=remat,
        convolution="cpu" if is_cpu and not backbone.has_attention else "native",
    )


@functools.cache
def is_cudnn_attention_supported() -> bool:
    """Returns whether the gradient of cuDNN's attention matches the unfused one on this device.

    Support depends on both the GPU and the cuDNN version, so it is tested once per process.
    """
    device = devices.get_device()

    def compute_gradient(implementation: AttentionImplementation) -> np.ndarray:
        def compute_loss(qkv: jax.Array) -> jax.Array:
            output = compute_attention(qkv[0], qkv[1], qkv[2], implementation)
            return (output.astype(jnp.float32) ** 2).sum()

        qkv = np.random.default_rng(0).normal(size=(3, 2, 197, 2, 64)).astype(jnp.bfloat16)
        return np.asarray(jax.jit(jax.grad(compute_loss))(jax.device_put(qkv, device)), np.float32)

    try:
        # Traces are thread-local, so a worker thread computes values even if the caller is traced.
        with ThreadPoolExecutor(1) as pool:
            actual, expected = pool.map(compute_gradient, ("cudnn", "unfused"))
        is_supported = bool(np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected))
    except (RuntimeError, ValueError, NotImplementedError) as error:
        logger.debug(f"cuDNN attention failed: {error}")
        is_supported = False
    if not is_supported:
        logger.warning(
            "cuDNN's fused attention does not work on this GPU; using the slower unfused attention"
        )
    return is_supported

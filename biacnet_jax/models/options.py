"""The precision and the kernels of a model, which leave its weights and its function unchanged."""

from dataclasses import dataclass
from typing import Literal

AttentionImplementation = Literal["unfused", "cudnn"]
ConvolutionImplementation = Literal["native", "cpu"]
MatmulImplementation = Literal["default", "legacy_cpu"]


@dataclass(frozen=True)
class ComputeOptions:
    """How a model is computed. The defaults are float32 kernels that run on every device.

    The value is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        dtype: The dtype of matrix multiplications and convolutions. Weights are always float32.
        attention: "cudnn" selects cuDNN's fused attention, which needs bfloat16 and a GPU.
        matmul: "legacy_cpu" selects the formulation that JAX 0.10 runs in bfloat16 CPU kernels.
        block_barriers: Whether an optimization barrier precedes each residual block.
        remat: Whether to apply gradient checkpointing to each block of the backbone.
        convolution: "cpu" replaces XLA's convolution where a CPU has a faster formulation.
    """

    dtype: str = "float32"
    attention: AttentionImplementation = "unfused"
    matmul: MatmulImplementation = "default"
    block_barriers: bool = False
    remat: bool = False
    convolution: ConvolutionImplementation = "native"


PORTABLE_OPTIONS = ComputeOptions()

"""Dense two-dimensional convolution, with channels last.

XLA's CPU backend computes a bfloat16 convolution in float32, and a kernel's gradient at half the
speed of a matmul. `options.convolution == "cpu"` therefore selects formulations as matmuls.
"""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from biacnet_jax.models.layers import FeatureMap
from biacnet_jax.models.matmul import matmul_in_dtype
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.winograd import convolve_winograd

Kernel = Float[Array, "k k I O"]
Operands = tuple[FeatureMap, Kernel]

_HEIGHT_AXIS, _WIDTH_AXIS = 1, 2
# With fewer input channels, as in a stem, copying the windows takes longer than XLA's convolution.
_MIN_UNFOLDED_CHANNELS = 16


def convolve(
    x: FeatureMap, kernel: Kernel, stride: int, padding: int, options: ComputeOptions
) -> FeatureMap:
    """Computes PyTorch's `conv2d` without bias. Operands and result are in `options.dtype`."""
    x, kernel = x.astype(options.dtype), kernel.astype(options.dtype)
    if (len(kernel), padding) == (1, 0):
        return _multiply_channels(x[:, ::stride, ::stride], kernel, options)
    if options.convolution == "native":
        return _convolve_natively(x, kernel, stride, padding)
    return _convolve_on_cpu(x, kernel, stride, padding, options)


def _convolve_natively(x: FeatureMap, kernel: Kernel, stride: int, padding: int) -> FeatureMap:
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layouts
    )


# With `jax.jit`, the layers of equal shapes are traced once.
@partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_output(
    x: FeatureMap, kernel: Kernel, stride: int, padding: int, options: ComputeOptions
) -> FeatureMap:
    if (len(kernel), stride, padding) == (3, 1, 1):
        if x.dtype == jnp.float32:  # In bfloat16, rounding the transforms would cost precision.
            return convolve_winograd(x, kernel)
        return _convolve_3x3(x, kernel, options)
    if x.shape[-1] < _MIN_UNFOLDED_CHANNELS:
        return _convolve_natively(x, kernel, stride, padding)
    return _convolve_unfolded(x, kernel, stride, padding, options)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compute_cotangents(
    stride: int, padding: int, options: ComputeOptions, operands: Operands, cotangent: FeatureMap
) -> Operands:
    # Without the barrier, XLA would keep the expanded input from the forward pass until here.
    (x, kernel), cotangent = jax.lax.optimization_barrier((operands, cotangent))
    if (len(kernel), stride, padding) != (3, 1, 1):
        compute_output = partial(
            _convolve_unfolded, stride=stride, padding=padding, options=options
        )
        return jax.vjp(compute_output, x, kernel)[1](cotangent)

    def convolve_transposed(kernel: Kernel) -> FeatureMap:
        return _compute_output(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), 1, 1, options)

    # <convolve(x), cotangent> = <x, convolve_transposed(cotangent)>. Differentiating the right
    # side for the kernel lets both gradients share one expansion of `cotangent`.
    x_cotangent, compute_kernel_cotangent = jax.vjp(convolve_transposed, kernel)
    return x_cotangent, compute_kernel_cotangent(x)[0]


_convolve_on_cpu = jax.custom_vjp(_compute_output, nondiff_argnums=(2, 3, 4))
_convolve_on_cpu.defvjp(lambda *x: (_compute_output(*x), x[:2]), _compute_cotangents)


def _convolve_unfolded(
    x: FeatureMap, kernel: Kernel, stride: int, padding: int, options: ComputeOptions
) -> FeatureMap:
    """Multiplies a copy of each window by the kernel (im2col)."""
    for axis in (_WIDTH_AXIS, _HEIGHT_AXIS):
        x = _unfold_axis(x, axis, len(kernel), stride, padding)
    return _multiply_channels(x, kernel, options)


def _convolve_3x3(x: FeatureMap, kernel: Kernel, options: ComputeOptions) -> FeatureMap:
    """Computes a convolution with stride 1 and padding 1 as one matmul, with the fewest copies.

    Each spatial axis triples either the input, which is unfolded before the matmul, or the output,
    which is folded after it.
    """
    in_channels, out_channels = kernel.shape[2:]
    if out_channels > 3 * in_channels:
        return _convolve_unfolded(x, kernel, 1, 1, options)
    if in_channels > 3 * out_channels:
        y = _multiply_channels(x, rearrange(kernel[::-1, ::-1], "i j I O -> I (i j O)"), options)
        return _fold_axis(_fold_axis(y, _HEIGHT_AXIS), _WIDTH_AXIS)
    x, kernel = _unfold_axis(x, _WIDTH_AXIS), rearrange(kernel[::-1], "i j I O -> j I (i O)")
    return _fold_axis(_multiply_channels(x, kernel, options), _HEIGHT_AXIS)


def _unfold_axis(x: Array, axis: int, size: int = 3, stride: int = 1, padding: int = 1) -> Array:
    """Concatenates the channels of each window of `size` positions along `axis`."""
    x = jnp.pad(x, [(padding, padding) if index == axis else (0, 0) for index in range(x.ndim)])
    stop = x.shape[axis] - size + 1
    slices = [jax.lax.slice_in_dim(x, index, stop + index, stride, axis) for index in range(size)]
    return jnp.concatenate(slices, -1)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _fold_axis(x: Array, axis: int) -> Array:
    """The transpose of `_unfold_axis` with its defaults: sums three shifted groups of channels."""
    channels, total = x.shape[-1] // 3, jnp.float32(0)
    for index, shift in enumerate((-1, 0, 1)):
        group = x[..., index * channels : (index + 1) * channels].astype(jnp.float32)
        padding = [(shift, -shift, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        total += jax.lax.pad(group, jnp.float32(0), padding)
    return total.astype(x.dtype)


# JAX's own transpose would copy in float32.
_fold_axis.defvjp(
    lambda x, axis: (_fold_axis(x, axis), None),
    lambda axis, _, cotangent: (_unfold_axis(cotangent, axis),),
)


def _multiply_channels(x: FeatureMap, kernel: Array, options: ComputeOptions) -> FeatureMap:
    """Multiplies each position by `kernel`, all of whose axes but the last are contracted."""
    rows, matrix = x.reshape(-1, x.shape[-1]), kernel.reshape(-1, kernel.shape[-1])
    return matmul_in_dtype(rows, matrix, options.dtype, options.matmul).reshape(*x.shape[:-1], -1)

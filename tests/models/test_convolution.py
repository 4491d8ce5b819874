"""Compares the CPU formulations of the convolutional layers with XLA's own operations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from biacnet_jax.models import ComputeOptions
from biacnet_jax.models.batch_norm import BatchNorm, apply_relu
from biacnet_jax.models.convolution import convolve
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.pooling import apply_max_pool
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.tuning import get_step_compiler_options, is_legacy_cpu_backend
from tests.helpers import make_model_config

TOLERANCES = {"float32": 2e-6, "bfloat16": 1e-2}


def sample_normal(*shape):
    """Returns float32 values that bfloat16 represents exactly."""
    values = np.random.default_rng(shape).standard_normal(shape)
    return values.astype(jnp.bfloat16).astype(np.float32)


def compute_output_and_gradients(function, *inputs):
    output, backward = jax.vjp(function, *inputs)
    return output, *backward(sample_normal(*output.shape).astype(output.dtype))


def assert_same_output_and_gradients(function, reference, inputs, tolerance):
    @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    @jax.default_matmul_precision("highest")
    def compute_both(*inputs):
        return [compute_output_and_gradients(x, *inputs) for x in (function, reference)]

    for actual, expected in zip(*jax.device_get(compute_both(*inputs)), strict=True):
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("dtype", "input_shape", "kernel_size", "out_channels", "stride"),
    [
        pytest.param("float32", (2, 5, 4, 4), 3, 5, 1, id="Winograd"),
        pytest.param("bfloat16", (2, 5, 4, 4), 3, 5, 1, id="unfolded and folded"),
        pytest.param("bfloat16", (2, 4, 5, 8), 3, 2, 1, id="folded twice"),
        pytest.param("bfloat16", (2, 1, 1, 2), 3, 8, 1, id="unfolded twice"),
        pytest.param("bfloat16", (2, 7, 6, 16), 3, 4, 2, id="strided"),
        pytest.param("float32", (2, 9, 8, 3), 7, 4, 2, id="stem"),
    ],
)
def test_cpu_convolution_matches_native(dtype, input_shape, kernel_size, out_channels, stride):
    kernel = sample_normal(kernel_size, kernel_size, input_shape[-1], out_channels)
    function = partial(convolve, stride=stride, padding=kernel_size // 2)
    assert_same_output_and_gradients(
        partial(function, options=ComputeOptions(dtype, convolution="cpu")),
        partial(function, options=ComputeOptions()),
        (sample_normal(*input_shape), kernel),
        TOLERANCES[dtype],
    )


def test_cpu_max_pool_sends_the_gradient_to_the_first_of_equal_maxima():
    assert_same_output_and_gradients(
        partial(apply_max_pool, options=ComputeOptions(convolution="cpu")),
        partial(apply_max_pool, options=ComputeOptions()),
        [sample_normal(2, 7, 6, 4).round() - 2],
        TOLERANCES["float32"],
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_batch_norm_and_relu_match_automatic_differentiation(dtype):
    options = ComputeOptions(dtype, convolution="cpu")

    def apply_layers(x, scale, bias):
        norm = BatchNorm(4, options=options, rngs=nnx.Rngs(0))
        norm.scale[...], norm.bias[...] = scale, bias
        return apply_relu(norm(x.astype(dtype)), options)

    def apply_definition(x, scale, bias):
        centered = x - x.mean((0, 1, 2))
        return jax.nn.relu(centered / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias)

    # With this mean, the variance would cancel out if it were computed as E[x²] - E[x]².
    x = (sample_normal(2, 3, 5, 4) + 20).astype(jnp.bfloat16).astype(np.float32)
    inputs = (x, *sample_normal(2, 4))
    assert_same_output_and_gradients(apply_layers, apply_definition, inputs, TOLERANCES[dtype])


@pytest.mark.skipif(not devices.is_cpu(), reason="concerns XLA's CPU backend")
def test_bfloat16_layer_multiplies_and_stores_activations_in_bfloat16():
    config = make_model_config(backbone="resnet18")
    options = select_compute_options(config, "bfloat16", for_training=True)

    def apply_layers(x, kernel):
        norm = BatchNorm(64, options=options, rngs=nnx.Rngs(0))
        return apply_relu(norm(convolve(x, kernel, 1, 1, options)), options)

    def compute_gradients(x, kernel, cotangent):
        output, backward = jax.vjp(apply_layers, x, kernel)
        return output, backward(cotangent)

    x = jax.ShapeDtypeStruct((5, 14, 14, 64), jnp.bfloat16)
    lowered = jax.jit(compute_gradients).lower(x, sample_normal(3, 3, 64, 64), x)
    program = lowered.compile(get_step_compiler_options()).as_text()
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    matmuls = re.findall(r" (?:dot|convolution)\((%\S+), (%\S+)\)", program)
    assert [dtypes[operand] for matmul in matmuls for operand in matmul] == ["bf16"] * 6
    if not is_legacy_cpu_backend():  # JAX 0.10 concatenates in float32.
        assert not re.findall(r"= f32\[5,14,14,64\]", program.partition("ENTRY")[2])

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from biacnet_jax.models.matmul import matmul_in_dtype, multiply_bfloat16
from biacnet_jax.runtime.tuning import (
    COMPILER_OPTIONS,
    get_step_compiler_options,
    is_legacy_cpu_backend,
)

RNG = np.random.default_rng(0)
ROWS, MATRIX, COTANGENT = (
    RNG.standard_normal(shape).astype(jnp.bfloat16)
    for shape in ((200, 128), (128, 256), (200, 256))
)


def compute_result_and_gradients(multiply, rows, matrix, cotangent):
    result, backward = jax.vjp(multiply, rows, matrix)
    return result, *backward(cotangent)


def test_bfloat16_matmul_and_gradients_match_float64():
    rows, matrix, cotangent = (x.astype(float) for x in (ROWS, MATRIX, COTANGENT))
    expected = rows @ matrix, cotangent @ matrix.T, rows.T @ cotangent
    actual = compute_result_and_gradients(multiply_bfloat16, ROWS, MATRIX, COTANGENT)
    for array, expected_array in zip(actual, expected, strict=True):
        assert array.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.asarray(array, float), expected_array, rtol=2**-8, atol=1e-4)


@pytest.mark.skipif(not is_legacy_cpu_backend(), reason="concerns JAX 0.10 on a CPU")
@pytest.mark.parametrize(
    "options", [get_step_compiler_options(), COMPILER_OPTIONS], ids=["training", "inference"]
)
def test_bfloat16_operands_reach_the_kernels_unconverted(options):
    function = jax.jit(compute_result_and_gradients, static_argnums=0)
    lowered = function.lower(
        lambda *x: matmul_in_dtype(*x, "bfloat16", "legacy_cpu"), ROWS, MATRIX, COTANGENT
    )
    program = lowered.compile(options).as_text()
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    calls = re.findall(r"fusion\((%\S+), (%\S+)\), kind=kCustom", program)
    assert [dtypes[operand] for call in calls for operand in call] == ["bf16"] * 6

import functools

import jax
import numpy as np
import pytest

from biacnet_jax.models.attention import compute_padded_attention, compute_unfused_attention


@pytest.mark.parametrize("token_count", [5, 16, 197])
def test_padding_preserves_output_and_gradients(token_count):
    shape = (4, 2, token_count, 2, 8)
    *qkv, cotangent = np.random.default_rng(0).standard_normal(shape, np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(attention):
        with jax.default_matmul_precision("highest"):
            output, backward = jax.vjp(attention, *qkv)
            return output, *backward(cotangent)

    padded_attention = functools.partial(compute_padded_attention, implementation="xla")
    actual = compute_output_and_gradients(padded_attention)
    expected = compute_output_and_gradients(compute_unfused_attention)
    np.testing.assert_allclose(actual, expected, atol=1e-5)

"""Matrix multiplication in a given dtype."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from biacnet_jax.models.options import MatmulImplementation


def matmul_in_dtype(
    rows: Float[Array, "M K"],
    matrix: Float[Array, "K N"],
    dtype: DTypeLike,
    implementation: MatmulImplementation = "default",
) -> Float[Array, "M N"]:
    """Returns `rows @ matrix`, with both operands and the result in `dtype`."""
    rows, matrix = rows.astype(dtype), matrix.astype(dtype)
    if jnp.dtype(dtype) == jnp.float32:  # Only float32 gains from `with_full_precision`.
        return jnp.matmul(rows, matrix)
    if implementation == "legacy_cpu":
        return multiply_bfloat16(rows, matrix)
    return jnp.matmul(rows, matrix, precision="default")


@jax.custom_vjp
def multiply_bfloat16(rows: Float[Array, "M K"], matrix: Float[Array, "K N"]) -> Array:
    """Returns `rows @ matrix`. JAX 0.10 runs this form and its gradients in bfloat16 CPU kernels.

    That version converts the operands to float32 if the result is bfloat16, or if the first axis
    of the left operand is contracted, as in the gradient of `matrix`.
    """
    return _contract_last_axes(rows, matrix.T)


def _compute_cotangents(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    rows, matrix = operands
    return _contract_last_axes(cotangent, matrix), _contract_last_axes(rows.T, cotangent.T)


multiply_bfloat16.defvjp(lambda *x: (multiply_bfloat16(*x), x), _compute_cotangents)


def _contract_last_axes(left: Float[Array, "M K"], right: Float[Array, "N K"]) -> Array:
    options: dict[str, Any] = {"precision": "default", "preferred_element_type": jnp.float32}
    left, right = _materialize_matrix(left), _materialize_matrix(right)
    return jnp.inner(left, right, **options).astype(left.dtype)


def _materialize_matrix(matrix: Array) -> Array:
    """Forces a row-major buffer. XLA would fold a transpose or a conversion into the matmul."""
    return jax.lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)

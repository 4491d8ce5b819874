"""Counts the parameters and floating-point operations of a model."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from biacnet_jax.config import ModelConfig
from biacnet_jax.models.weights import build_model, get_abstract_state, is_batch_statistic


def count_parameters(config: ModelConfig) -> int:
    state = get_abstract_state(config)
    return sum(array.size for name, array in state.items() if not is_batch_statistic(name))


def count_forward_flops(config: ModelConfig) -> int:
    """Returns the FLOPs of matmuls and convolutions for one image. A multiply-add counts as two."""
    image = jax.ShapeDtypeStruct((1, config.image_size, config.image_size, 3), jnp.float32)
    trace_forward = jax.make_jaxpr(lambda weights, images: build_model(config, weights)(images))
    return _count_jaxpr_flops(trace_forward(get_abstract_state(config), image).jaxpr)


def _count_jaxpr_flops(jaxpr: Jaxpr) -> int:
    """Counts a loop body once per iteration, whereas XLA's cost analysis counts it only once."""
    total = 0
    for equation in jaxpr.eqns:
        nested_flops = sum(map(_count_jaxpr_flops, jaxprs_in_params(equation.params)))
        total += equation.params.get("length", 1) * nested_flops
        total += 2 * _count_multiply_adds(equation)
    return total


def _count_multiply_adds(equation: Any) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    shape, dimensions = equation.invars[1].aval.shape, equation.params["dimension_numbers"]
    axes = dimensions[0][1] if equation.primitive.name == "dot_general" else dimensions.rhs_spec[1:]
    return equation.outvars[0].aval.size * math.prod(shape[axis] for axis in axes)

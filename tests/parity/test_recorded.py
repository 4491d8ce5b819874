import functools

import numpy as np
import pytest
from flax import nnx

from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.models.weights import build_model, get_weight_shapes
from tests.helpers import make_model_config, make_random_weights
from tests.parity.recorded import (
    CASES,
    LIMITS,
    TRAINING_QUANTITIES,
    compute_errors,
    list_quantities,
    read_reference_shapes,
)
from weights_conversion import to_torch

compute_cached_errors = functools.cache(compute_errors)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        # The ResNet's training steps cover the optimizer in less time.
        pytest.param(case, name, marks=[pytest.mark.slow] * ("vit" in case and "adamw" in name))
        for case in CASES
        for name in list_quantities(case)
    ],
)
def test_output_matches_reference_implementation(case, name):
    assert compute_cached_errors(case, name in TRAINING_QUANTITIES)[name] <= LIMITS[name]


@pytest.mark.parametrize("case", CASES)
def test_state_dict_has_reference_keys_and_shapes(case):
    config = CASES[case].resolve_defaults()
    weights = {name: np.broadcast_to(0, x) for name, x in get_weight_shapes(config).items()}
    state_dict = to_torch(weights, get_key_mapping(config), "reference")
    assert {key: list(x.shape) for key, x in state_dict.items()} == read_reference_shapes(case)


def test_every_layer_norm_has_torchvision_epsilon():
    """The recorded logits barely depend on epsilon, so this input has a variance near it."""
    model = build_model(make_model_config(), make_random_weights(make_model_config()))
    tokens = 1e-3 * np.random.default_rng(0).standard_normal((5, 32))
    mean, variance = tokens.mean(1, keepdims=True), tokens.var(1, keepdims=True)
    normalized = (tokens - mean) / np.sqrt(variance + 1e-6)
    norms = [x for _, x in nnx.iter_modules(model) if isinstance(x, nnx.LayerNorm)]
    assert len(norms) == 5
    for norm in norms:
        expected = normalized * norm.scale[...] + norm.bias[...]
        np.testing.assert_allclose(norm(tokens.astype(np.float32)), expected, atol=1e-5)

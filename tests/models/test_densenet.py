import jax
import numpy as np
import pytest

from biacnet_jax import UserError
from biacnet_jax.models.backbones.densenet import DENSENET_CONFIGS
from biacnet_jax.models.registry import get_backbone_config, get_layer_decay_exponent
from biacnet_jax.models.weights import build_model, get_abstract_state
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights

ARGUMENTS = {"growth_rate": 8, "block_config": (1, 2), "bn_size": 1}


def make_config(image_size=16):
    settings = {"backbone": "densenet121", "backbone_args": ARGUMENTS, "image_size": image_size}
    return make_model_config(**settings, **NO_STREAMS)


@pytest.mark.parametrize("image_size", [5, 12, 13])
def test_grid_size_matches_the_feature_map(image_size):
    config = make_config(image_size)
    features = jax.eval_shape(
        lambda weights, images: build_model(config, weights).backbone(images),
        get_abstract_state(config),
        np.zeros((1, image_size, image_size, 3), np.float32),
    )
    grid_size = get_backbone_config(config).get_grid_size(image_size)
    assert features.shape == (1, grid_size, grid_size, 28)


def test_image_without_a_feature_position_raises_user_error():
    with pytest.raises(UserError, match="image_size=28 is too small"):
        DENSENET_CONFIGS["densenet121"].get_grid_size(28)


@pytest.mark.parametrize(
    "arguments", [{"growth_rate": 0}, {"block_config": ()}, {"block_config": (2, 0)}]
)
def test_nonpositive_size_raises_user_error(arguments):
    with pytest.raises(UserError, match=f"{next(iter(arguments))} must be positive"):
        DENSENET_CONFIGS["densenet121"].replace_arguments(arguments)


def test_drop_path_scales_the_new_features_of_one_layer_and_image():
    config = make_config()
    images = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)

    @jax.jit
    def compute_last_stage(weights, mask):
        backbone = build_model(config, weights).backbone
        hidden = backbone.forward_blocks(backbone.forward_stem(images), range(1), mask)
        return backbone.forward_blocks(hidden, range(1, 2), mask)

    weights, mask = make_random_weights(config), np.ones((3, 1, 2), np.float32)
    expected = np.array(compute_last_stage(weights, mask))
    mask[2, 0] = (0, 2)
    expected[..., -8:] *= mask[2, 0, :, None, None, None]
    np.testing.assert_allclose(compute_last_stage(weights, mask), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("weight_name", "expected"),
    [
        ("norm.scale", 0),
        ("stages.3.15.spatial.kernel", 1),
        ("transitions.2.norm.scale", 2),
        ("stem.norm.scale", 5),
    ],
)
def test_transition_belongs_to_the_stage_before_it(weight_name, expected):
    config = make_model_config(backbone="densenet121")
    assert get_layer_decay_exponent(f"backbone.{weight_name}", config) == expected


def test_legacy_torchvision_keys_are_renamed():
    prefix = "features.denseblock1.denselayer12."
    state_dict = {f"{prefix}norm.1.bias": 0, f"{prefix}conv.2.weight": 1, "norm.1.bias": 2}
    expected = {f"{prefix}norm1.bias": 0, f"{prefix}conv2.weight": 1, "norm.1.bias": 2}
    assert DENSENET_CONFIGS["densenet121"].key_mapping.normalize_state_dict(state_dict) == expected

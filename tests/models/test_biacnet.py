import jax
import numpy as np
import pytest
from flax import nnx

from biacnet_jax import BIACNet, ModelConfig, UserError
from biacnet_jax.models.communication import get_communication_coefficients
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.weights import build_model, get_weight_shapes, initialize_weights
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights

IMAGES = np.random.default_rng(0).standard_normal((2, 64, 64, 3), np.float32)


def build_test_model(precision="float32", **settings):
    """Returns a model whose layers have the same weights for all `settings`."""
    config = make_model_config(**settings)
    weights = make_random_weights(make_model_config())
    return build_model(config, weights, select_compute_options(config, precision))


def test_new_layers_have_the_reference_parameter_count():
    shapes = get_weight_shapes(ModelConfig(num_classes=8))
    new_shapes = [shapes[x] for x in shapes if not x.startswith(("backbone", "classifier"))]
    assert sum(np.prod(shape, dtype=int) for shape in new_shapes) == 2_146_660


def test_model_works_as_plain_flax_module():
    model = nnx.jit(lambda: BIACNet(make_model_config(), rngs=nnx.Rngs(0)))()
    forward = nnx.jit(lambda model: model(IMAGES))
    assert [float(x) for x in model.communication.get_coefficients()] == [0, 0]
    assert forward(model).shape == (2, 3)
    assert not np.allclose(forward(model), forward(model))  # Dropout is enabled.
    model.eval()
    np.testing.assert_array_equal(forward(model), forward(model))


def test_disabled_stream_is_the_identity():
    model = build_test_model(global_stream=False, communication=False, gate=False)
    maps = model.feature_maps(IMAGES)
    np.testing.assert_array_equal(maps.global_stream, maps.features)
    np.testing.assert_allclose(maps.fused, (maps.features + maps.local_stream) / 2, atol=1e-6)
    maps = build_test_model(local_stream=False, communication=False).feature_maps(IMAGES)
    np.testing.assert_array_equal(maps.local_stream, maps.features)
    assert not np.allclose(maps.global_stream, maps.features)


def test_fixed_coefficients_are_applied_and_are_not_parameters():
    assert "communication.alpha" not in get_weight_shapes(make_model_config(alpha=0.0))
    independent = build_test_model(communication=False).feature_maps(IMAGES)
    one_way = build_test_model(alpha=0.0, beta=0.5).feature_maps(IMAGES)
    np.testing.assert_allclose(one_way.global_stream, independent.global_stream, atol=1e-6)
    assert not np.allclose(one_way.local_stream, independent.local_stream, atol=1e-2)


def test_communication_coefficients_come_from_weights_or_config():
    weights = {"communication.beta": np.float32(0.25)}
    assert get_communication_coefficients(make_model_config(alpha=0.5), weights) == (0.5, 0.25)
    assert get_communication_coefficients(make_model_config(steps=0), {}) is None


def test_neutral_initialization_preserves_features_and_pretrained_weights():
    config, pretrained = make_model_config(), {"classifier.kernel": np.ones((32, 3), np.float32)}
    model = build_model(config, initialize_weights(config, 0, {}, neutral=True))
    maps = model.feature_maps(IMAGES)
    np.testing.assert_allclose(maps.local_stream, maps.features, atol=1e-6)
    assert maps.fused.any() and not model.forward_head(maps.fused).any()
    assert initialize_weights(config, 0, pretrained, neutral=True)["classifier.kernel"].all()


def test_drop_path_rate_grows_with_depth_and_preserves_the_mean():
    model, keys = build_test_model(), jax.random.split(jax.random.key(0), 4000)
    mask = np.asarray(model.backbone.sample_drop_path_mask(keys, 0.4))
    np.testing.assert_allclose((mask == 0).mean((1, 2)), [0, 0.4], atol=0.02)
    np.testing.assert_allclose(mask.mean(2), 1, atol=0.04)
    keys_dropping_last_block = keys[(mask[1] == 0).all(0)][:2]
    truncated_model = build_test_model(backbone_args="depth=1")
    actual = model(IMAGES, keys_dropping_last_block, 0.4)
    np.testing.assert_allclose(actual, truncated_model(IMAGES), atol=1e-5)


def test_bfloat16_logits_are_close_to_float32():
    bfloat16_logits = nnx.jit(BIACNet.__call__)(build_test_model("bfloat16"), IMAGES)
    assert 0 < np.abs(bfloat16_logits - build_test_model()(IMAGES)).max() < 0.03


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"image_size": 100}, "image_size=100 must be a multiple of 16"),
        ({"image_size": 16, "variant": "released"}, "second scale"),
        ({"backbone": "vit_tiny"}, "not a registered backbone"),
        ({"backbone": "resnet18", "class_token": True, **NO_STREAMS}, "no class token"),
        ({"num_classes": None}, "model.num_classes"),
    ],
)
def test_invalid_config_raises_user_error(settings, expected):
    with pytest.raises(UserError, match=expected):
        BIACNet(make_model_config(**settings), rngs=nnx.Rngs(0))

import jax
import numpy as np
import pytest

from biacnet_jax import Classifier, ExplainConfig, UserError
from biacnet_jax.explainability.gradcam import compute_grad_cam
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.explainability.postprocessing import is_empty
from biacnet_jax.models.registry import get_backbone_config
from tests.families import FAMILIES, make_family_config
from tests.helpers import (
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
)

PIXELS = [make_noise_image(seed, 64, 64) for seed in range(2)]


@pytest.fixture(scope="module")
def classifier():
    config = make_model_config()
    return Classifier(make_model_metadata(config), make_random_weights(config))


@pytest.fixture(scope="module")
def images(classifier):
    return classifier.preprocessing.normalise(np.stack(PIXELS))


@pytest.fixture(scope="module")
def maps(classifier, images):
    return jax.jit(lambda x: classifier.model.feature_maps(x))(images)


@pytest.mark.parametrize("target", [None, "class 0", "class 2"])
def test_grad_cam_at_the_fused_map_equals_its_closed_form(classifier, maps, target):
    explanations = classifier.explain(PIXELS, layer="fused", target=target)
    assert explanations.targets == ([target] * 2 if target else explanations.labels)
    target_indices = np.array([int(name[-1]) for name in explanations.targets])
    class_weights = classifier.weights["classifier.kernel"].T[target_indices]
    expected = np.maximum(np.einsum("bhwc,bc->bhw", maps.fused, class_weights), 0) / 16
    assert expected.max() > 0
    np.testing.assert_allclose(explanations.raw_maps, expected, atol=1e-6)
    np.testing.assert_allclose(explanations.gates, maps.gate.mean(-1), atol=1e-6)


@pytest.mark.parametrize("layer", ["global", "local", "backbone"])
def test_grad_cam_at_an_earlier_map_matches_finite_differences(classifier, maps, layer):
    """The weight of Eq. 17 is the logit's derivative by a constant offset to one channel."""
    model = classifier.model
    activations, to_fused = {
        "global": (maps.global_stream, lambda x: model.fusion(x, maps.local_stream)[0]),
        "local": (maps.local_stream, lambda x: model.fusion(maps.global_stream, x)[0]),
        "backbone": (maps.features, lambda x: model.refine_features(x).fused),
    }[layer]

    @jax.jit
    @jax.vmap
    def compute_logits(offset):
        return model.forward_head(to_fused(activations + offset))[:, 1]

    offsets = 2e-3 * np.eye(32, dtype=np.float32)
    weights = (compute_logits(offsets) - compute_logits(-offsets)) / (4e-3 * 16)
    expected = np.maximum(np.einsum("bhwc,cb->bhw", activations, weights), 0)
    actual = jax.jit(lambda: compute_grad_cam(model, maps, layer, target=1))()
    np.testing.assert_allclose(actual, expected, atol=0.02 * expected.max())
    assert expected.max() > 0


def test_attention_map_matches_finite_differences_of_the_value_scales(classifier, images):
    model = classifier.model

    @jax.jit
    @jax.vmap
    def compute_logits(scales):
        fused = model.feature_maps(images[:1], value_scales={1: scales}).fused
        return model.forward_head(fused)[0, 2]

    steps = 0.05 * np.eye(2 * 17, dtype=np.float32).reshape(-1, 1, 2, 17)  # 2 heads, 17 tokens
    gradients = ((compute_logits(1 + steps) - compute_logits(1 - steps)) / 0.1).reshape(2, 17)
    expected = np.maximum(gradients, 0).sum(0)[1:].reshape(4, 4)
    actual = classifier.explain(PIXELS, target="class 2").raw_maps[0]
    np.testing.assert_allclose(actual, expected, atol=0.02 * expected.max())
    assert expected.max() > 0


@pytest.mark.parametrize(
    ("model_settings", "explain_settings", "expected"),
    [
        ({}, {}, ("attention", None)),
        ({}, {"method": "gradcam++"}, ("fused", "gradcam++")),
        ({}, {"layer": "local"}, ("local", "gradcam")),
        ({"variant": "released"}, {}, ("fused", "gradcam++")),
        ({"backbone": "resnet18"}, {}, ("fused", "gradcam")),
    ],
)
def test_default_method_depends_on_the_model(model_settings, explain_settings, expected):
    config, model = ExplainConfig(**explain_settings), make_model_config(**model_settings)
    assert SaliencyMethod.from_config(config, model) == expected


def test_unsupported_layer_and_unknown_target_raise_user_errors(classifier):
    resnet = make_model_config(backbone="resnet18")
    with pytest.raises(UserError, match="no attention"):
        SaliencyMethod.from_config(ExplainConfig(layer="attention"), resnet)
    with pytest.raises(UserError, match="Did you mean class 1"):
        classifier.explain(PIXELS, target="class1")


@pytest.mark.slow
@pytest.mark.parametrize("has_streams", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_gives_a_heatmap_in_every_family(family, has_streams):
    config = make_family_config(family, has_streams)
    backbone, size = get_backbone_config(config), config.image_size
    model = Classifier(make_model_metadata(config), make_random_weights(config)).model
    default = SaliencyMethod.from_config(ExplainConfig(), config)
    assert default.layer == ("attention" if family.startswith("dino") else "fused")

    @jax.jit
    def compute_raw_maps(images):
        raw_map, maps = default.compute_maps(model, images, 0)[0], model.feature_maps(images)
        layers = ("fused", "global", "local", "backbone")
        return [raw_map, *(compute_grad_cam(model, maps, layer, target=0) for layer in layers)]

    raw_maps = np.stack(compute_raw_maps(np.random.default_rng(0).normal(size=(8, size, size, 3))))
    assert raw_maps.shape[2:] == (backbone.get_grid_size(size),) * 2
    assert np.isfinite(raw_maps).all() and not any(map(is_empty, raw_maps))


def test_class_token_model_has_only_the_attention_map():
    config = make_family_config("dinov2", has_streams=False, class_token=True)
    classifier = Classifier(make_model_metadata(config), make_random_weights(config))
    explanations = classifier.explain(PIXELS)
    assert explanations.raw_maps.shape == (2, 4, 4) and not any(explanations.empty)
    with pytest.raises(UserError, match="class token"):
        classifier.explain(PIXELS, layer="backbone")

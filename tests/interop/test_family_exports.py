"""Both export formats, for every backbone family, under the streams and alone."""

from dataclasses import replace

import jax.export
import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.interop.pth import get_torch_model_arguments
from tests.families import FAMILIES, make_family_config
from tests.helpers import (
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
)

CLASSIC_VIT = {"backbone": "vit_debug", "backbone_args": "num_heads=4", "image_size": 64}
FC_NORM_VIT = CLASSIC_VIT | {"backbone_args": "fc_norm=true,global_pool=avg,norm_eps=0.01"}
CLIP_VIT = CLASSIC_VIT | {"backbone_args": "pre_norm=true,act_layer=quick_gelu"}
PTH_CASES = {
    **{name: (name, True, {}) for name in FAMILIES},
    **{f"{name} alone": (name, False, {}) for name in ("convnext", "swin", "densenet")},
    "convnext released": ("convnext", True, {"variant": "released"}),
    "dinov2 class token": ("dinov2", False, {"class_token": True}),
    "classic class token": ("dinov2", False, CLASSIC_VIT | {"class_token": True}),
    "classic released": ("dinov2", True, CLASSIC_VIT | {"variant": "released"}),
    "clip class token": ("dinov2", False, CLIP_VIT | {"class_token": True}),
    "fc_norm": ("dinov2", True, FC_NORM_VIT),
    "fc_norm alone": ("dinov2", False, FC_NORM_VIT),
    "fc_norm summed": ("dinov2", False, FC_NORM_VIT | {"merge": "sum"}),
}


def save_model(directory, config):
    """Returns the classifier and two images of its size."""
    classifier = biacnet.Classifier(make_model_metadata(config), make_random_weights(config))
    classifier.save(directory)
    size = config.image_size
    return classifier, np.stack([make_noise_image(seed, size, size) for seed in range(2)])


@pytest.mark.peer
@pytest.mark.parametrize("case", PTH_CASES)
def test_pth_preserves_logits_and_grad_cam_and_converts_back(case, tmp_path):
    torch = pytest.importorskip("torch")
    torch_twin = pytest.importorskip("weights_conversion.torch_twin")
    family, has_streams, changes = PTH_CASES[case]
    config = make_family_config(family, has_streams, **changes)
    classifier, pixels = save_model(tmp_path / "model", config)
    expected = classifier.explain(pixels, layer="auto" if config.class_token else "fused")

    instructions = "".join(biacnet.export(tmp_path / "model", tmp_path / "model.pth"))
    twin = torch_twin.load(tmp_path / "model.pth")
    assert ("needs timm" in instructions) == type(twin.backbone).__module__.startswith("timm")
    images = torch.from_numpy(classifier.preprocessing.normalise(pixels)).permute(0, 3, 1, 2)
    fused = twin.forward_features(images)
    logits = twin.forward_head(fused)
    np.testing.assert_allclose(logits.detach(), expected.logits, atol=1e-4, rtol=0)
    if expected.saliency_method.method == "gradcam":
        [gradients] = torch.autograd.grad(logits.amax(1).sum(), fused)
        maps = (gradients.mean((2, 3), keepdim=True) * fused).sum(1).relu().detach().numpy()
        np.testing.assert_allclose(expected.raw_maps, maps, atol=1e-3 * maps.max(), rtol=0)

    restored = biacnet.convert(tmp_path / "model.pth", tmp_path / "restored")
    assert replace(restored.description, origin="a test") == classifier.description
    np.testing.assert_equal(restored.weights, jax.device_get(classifier.weights))


@pytest.mark.parametrize(("num_heads", "has_marker"), [(6, True), (12, False)])
def test_pth_marks_a_vit_that_the_reference_would_misapply(num_heads, has_marker):
    config = make_model_config(
        backbone="vit_base_patch16_224",
        backbone_args={"num_heads": num_heads},
        variant="released",
        image_size=224,
    )
    assert ("has_marker" in get_torch_model_arguments(config)) == has_marker


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_stablehlo_preserves_probabilities_at_any_batch_size(family, tmp_path):
    config = make_family_config(family, has_streams=family != "convnext")
    classifier, pixels = save_model(tmp_path / "model", config)
    biacnet.export(tmp_path / "model", tmp_path / "model.stablehlo", "stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    assert jax.export.is_symbolic_dim(exported.in_avals[0].shape[0])
    expected = classifier.predict(pixels).probabilities
    np.testing.assert_allclose(exported.call(pixels), expected, atol=1e-5)

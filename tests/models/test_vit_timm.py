"""The ViT against timm's, with random weights."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from biacnet_jax.models.backbones.vit_presets import VIT_CONFIGS
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import build_model, get_weight_shapes, resample_weights
from tests.helpers import make_random_weights
from tests.models.vit_helpers import VARIANTS, make_vit_config
from weights_conversion import to_torch

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

TIMM_NAMES = [name for name, config in VIT_CONFIGS.items() if config.pretrained_tag]
TIMM_ACTIVATIONS = {"gelu": "GELU", "quick_gelu": "QuickGELU", "silu": "SiLU"}


def create_timm_model(config, weights):
    key_mapping = get_backbone_config(config).key_mapping
    twin = key_mapping.get_timm_twin_arguments()
    arguments = twin["timm_args"] | {"img_size": config.image_size, "num_classes": 3}
    norm_layer = functools.partial(torch.nn.LayerNorm, eps=arguments.pop("norm_eps"))
    model = timm.create_model(twin["timm_name"], norm_layer=norm_layer, **arguments)
    state_dict = to_torch(weights, key_mapping, "timm")
    model.load_state_dict({key: torch.tensor(x) for key, x in state_dict.items()})
    return model.eval()


def make_inputs(config):
    """Returns the weights, and the same images for Flax and for PyTorch."""
    weights = make_random_weights(config)
    weights |= {name: x + 1 for name, x in weights.items() if name.endswith("layer_scale")}
    shape = (2, config.image_size, config.image_size, 3)
    images = np.random.default_rng(1).standard_normal(shape, np.float32)
    return weights, images, torch.tensor(images).permute(0, 3, 1, 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_patch_tokens_match_timm(variant):
    config = make_vit_config(VARIANTS[variant])
    with_stream = replace(config, class_token=False, global_stream=True)
    weights, images, torch_images = make_inputs(config)
    model = create_timm_model(config, weights)
    with torch.no_grad():
        tokens = model.forward_features(torch_images)
        expected_logits = model.forward_head(tokens)
        expected_patches = model.fc_norm(tokens[:, model.num_prefix_tokens :])

    @jax.jit
    def compute_outputs(weights):
        features = build_model(with_stream, weights).backbone(images)
        return build_model(config, weights)(images), features

    logits, features = compute_outputs(make_random_weights(with_stream) | weights)
    patches = features.reshape(expected_patches.shape)
    print(f"{variant}: {np.abs(patches - expected_patches.numpy()).max():.1e}")
    np.testing.assert_allclose(logits, expected_logits, rtol=0, atol=2e-5)
    np.testing.assert_allclose(patches, expected_patches, rtol=0, atol=2e-5)


@pytest.mark.parametrize("variant", ["many_options", "rope_swiglu", "only_registers"])
def test_gradients_match_timm(variant):
    config = make_vit_config(VARIANTS[variant])
    weights, images, torch_images = make_inputs(config)
    model = create_timm_model(config, weights)
    model(torch_images).square().sum().backward()

    compute_gradients = jax.grad(lambda x: (build_model(config, x)(images) ** 2).sum())
    key_mapping = get_backbone_config(config).key_mapping
    gradients = to_torch(jax.jit(compute_gradients)(weights), key_mapping, "timm")
    errors = {
        key: np.abs(gradients[key] - x.grad.numpy()).max() / x.grad.abs().max().item()
        for key, x in model.named_parameters()
    }
    print(f"{variant}: {max(errors.values()):.1e}")
    assert errors.keys() == gradients.keys() and max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", TIMM_NAMES)
def test_registered_architecture_equals_timm(name):
    vit = VIT_CONFIGS[name]
    with torch.device("meta"):
        model = timm.create_model(name, img_size=4 * vit.patch_size, num_classes=3)
    expected = {key: np.broadcast_to(0, x.shape) for key, x in model.state_dict().items()}
    # One block shows every key, and is faster to trace.
    config = make_vit_config({"depth": 1}, backbone=name, image_size=4 * vit.patch_size)
    weights = {key: np.broadcast_to(0, shape) for key, shape in get_weight_shapes(config).items()}
    assert {key: x.shape for key, x in to_torch(weights, vit.key_mapping, "timm").items()} == {
        key: x.shape
        for key, x in expected.items()
        if key.startswith("blocks.0.") or not key.startswith("blocks.")
    }
    assert vit.replace_arguments(vit.key_mapping.match_state_dict(expected).arguments) == vit

    block = model.blocks[-1]
    assert (len(model.blocks), block.attn.num_heads) == (vit.depth, vit.num_heads)
    assert {x.eps for x in model.modules() if isinstance(x, torch.nn.LayerNorm)} == {vit.norm_eps}
    assert type(block.mlp.act).__name__ == TIMM_ACTIVATIONS[vit.act_layer]
    assert model.global_pool == vit.global_pool
    assert model.pretrained_cfg["tag"] == vit.pretrained_tag
    if vit.has_rope:
        assert type(model.rope).__name__ == "RotaryEmbeddingDinoV3"
        assert model.rope.temperature == vit.rope_temperature and block.attn.rotate_half


@pytest.mark.parametrize("grid_size", [1, 5, 16, 41])
@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize(
    ("variant", "prefix_count"), [("embedded_registers", 3), ("many_options", 0)]
)
def test_resampled_pos_embed_matches_pytorch(variant, prefix_count, library, grid_size):
    arguments, name = VARIANTS[variant] | {"pos_embed_resampling": library}, "backbone.pos_embed"
    pos_embed = np.random.default_rng(0).standard_normal((1, prefix_count + 37**2, 4), np.float32)
    expected = timm.layers.resample_abs_pos_embed(
        torch.tensor(pos_embed),
        [grid_size, grid_size],
        num_prefix_tokens=prefix_count,
        antialias=library == "timm",
    )
    actual = resample_weights(make_vit_config(arguments, grid_size), {name: pos_embed})[name]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5)

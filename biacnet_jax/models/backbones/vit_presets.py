"""The ViTs that have a name in timm, each with timm's default pretrained weights."""

from typing import Any

from biacnet_jax.models.backbones.vit import ViTConfig
from weights_conversion.vit_architecture import LAYER_SCALE_INIT

_SIZES = {  # embed_dim, depth, num_heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "small_plus": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
    "huge_plus": (1280, 32, 20),
    "giant": (1536, 40, 24),
}

_CLIP = {"pre_norm": True, "norm_eps": 1e-5}
_QUICK_CLIP = _CLIP | {"act_layer": "quick_gelu"}
_DINOV2 = {"init_values": LAYER_SCALE_INIT}
_REGISTERS = {"reg_tokens": 4, "no_embed_class": True}
_PACKED_SWIGLU = {"mlp_layer": "swiglu_packed", "act_layer": "silu", "mlp_ratio": 16 / 3}
_SWIGLU = {"mlp_layer": "swiglu", "act_layer": "silu"}
_DINOV3 = {
    "pos_embed": "rope",
    "init_values": LAYER_SCALE_INIT,
    "norm_eps": 1e-5,
    "reg_tokens": 4,
    "global_pool": "avg",
}
_NO_QKV_BIAS = {"qkv_bias": False}

_AUGREG_TAG, _AUGREG2_TAG = "augreg_in21k_ft_in1k", "augreg2_in21k_ft_in1k"
_LAION_TAG = "laion2b_ft_in12k_in1k"

# A row defines vit_{size}_patch{patch size}_{suffix} for each of its sizes.
# fmt: off
_PRESETS: list[tuple[str, int, str, str, dict[str, Any]]] = [
    ("tiny small large", 16, "224", _AUGREG_TAG, {}),
    ("base", 16, "224", _AUGREG2_TAG, {}),
    ("tiny small base large", 16, "384", _AUGREG_TAG, {}),
    ("small base", 32, "224", _AUGREG_TAG, {}),
    ("small base", 32, "384", _AUGREG_TAG, {}),
    ("large", 32, "224", "orig_in21k", {}),
    ("large", 32, "384", "orig_in21k_ft_in1k", {}),
    ("small", 8, "224", "dino", {}),
    ("base", 8, "224", _AUGREG2_TAG, {}),
    ("huge", 14, "224", "orig_in21k", {}),

    ("small base large", 14, "dinov2", "lvd142m", _DINOV2),
    ("giant", 14, "dinov2", "lvd142m", _DINOV2 | _PACKED_SWIGLU),
    ("small base large", 14, "reg4_dinov2", "lvd142m", _DINOV2 | _REGISTERS),
    ("giant", 14, "reg4_dinov2", "lvd142m", _DINOV2 | _REGISTERS | _PACKED_SWIGLU),

    ("small base large", 16, "dinov3", "lvd1689m", _DINOV3 | _NO_QKV_BIAS),
    ("small_plus huge_plus", 16, "dinov3", "lvd1689m", _DINOV3 | _NO_QKV_BIAS | _SWIGLU),
    ("small base large", 16, "dinov3_qkvb", "lvd1689m", _DINOV3),
    ("small_plus huge_plus", 16, "dinov3_qkvb", "lvd1689m", _DINOV3 | _SWIGLU),

    ("base", 32, "clip_224", _LAION_TAG, _CLIP),
    ("base", 32, "clip_384", _LAION_TAG, _CLIP),
    ("base", 16, "clip_224", _LAION_TAG, _CLIP),
    ("base", 16, "clip_384", _LAION_TAG, _CLIP),
    ("large huge", 14, "clip_224", _LAION_TAG, _CLIP),
    ("large huge", 14, "clip_336", _LAION_TAG, _CLIP),
    ("base", 32, "clip_quickgelu_224", "laion400m_e32", _QUICK_CLIP),
    ("base", 16, "clip_quickgelu_224", "metaclip_2pt5b", _QUICK_CLIP),
    ("large", 14, "clip_quickgelu_224", "dfn2b", _QUICK_CLIP),
    ("large", 14, "clip_quickgelu_336", "openai", _QUICK_CLIP),
]
# fmt: on

VIT_CONFIGS = {
    **{
        f"vit_{size}_patch{patch_size}_{suffix}": ViTConfig(
            *_SIZES[size], patch_size, pretrained_tag=tag, **arguments
        )
        for sizes, patch_size, suffix, tag, arguments in _PRESETS
        for size in sizes.split()
    },
    "vit": ViTConfig(*_SIZES["base"]),  # For any other architecture, with `model.backbone_args`.
    "vit_debug": ViTConfig(32, 2, 2),  # For testing a pipeline in seconds.
}

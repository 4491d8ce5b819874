"""Tiny ViTs that together use every option."""

from tests.helpers import NO_STREAMS, make_model_config

LAYER_SCALE = {"init_values": 1e-5}
NO_CLASS_TOKEN = {"class_token": False, "global_pool": "avg"}
ROPE = {"pos_embed": "rope", "reg_tokens": 4, **LAYER_SCALE}
MANY_OPTIONS = {
    **LAYER_SCALE,
    "patch_size": 14,
    "reg_tokens": 3,
    "no_embed_class": True,
    "pre_norm": True,
    "mlp_layer": "swiglu_packed",
    "act_layer": "silu",
}
VARIANTS = {
    "plain": {},
    "sizes": {"embed_dim": 44, "depth": 3, "num_heads": 4, "patch_size": 8, "mlp_ratio": 1.37},
    "many_options": MANY_OPTIONS,
    "embedded_registers": {"reg_tokens": 2},
    "no_embed_class": {"no_embed_class": True},
    "no_qkv_bias": {"qkv_bias": False},
    "quick_gelu": {"pre_norm": True, "act_layer": "quick_gelu"},
    "gelu_tanh": {"act_layer": "gelu_tanh"},
    "norm_eps": {"norm_eps": 0.1},
    "fc_norm": {"global_pool": "avg", "fc_norm": True},
    "fc_norm_on_class_token": {"fc_norm": True},
    "no_class_token": NO_CLASS_TOKEN,
    "only_registers": {**NO_CLASS_TOKEN, "reg_tokens": 2, "fc_norm": True},
    "rope": {**ROPE, "qkv_bias": False, "global_pool": "avg"},
    "rope_swiglu": {**ROPE, "mlp_layer": "swiglu", "act_layer": "silu", "rope_temperature": 30},
    "rope_fc_norm": {**ROPE, "pre_norm": True, "fc_norm": True, "global_pool": "avg"},
}
GRID_SIZE = 3


def make_vit_config(arguments, grid_size=GRID_SIZE, **changes):
    """Returns the backbone alone, with the pooling of `global_pool`."""
    settings = NO_STREAMS | {
        "backbone_args": arguments,
        "image_size": grid_size * arguments.get("patch_size", 16),
        "class_token": arguments.get("global_pool", "token") == "token",
    }
    return make_model_config(**settings | changes)

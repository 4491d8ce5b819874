"""Reads the architecture of a Vision Transformer from its tensors."""

import math
from typing import Any

import numpy as np

from weights_conversion.key_mapping import Match, StateDict, find_tensors
from weights_conversion.vit_architecture import LAYER_SCALE_INIT

_DINOV3_REGISTER_COUNT = 4


def match_vit(state_dict: StateDict) -> Match | None:
    """Returns the fields of `ViTArchitecture` that the tensors show, or None for another family.

    They never show `num_heads`, `norm_eps`, `rope_temperature` or a plain MLP's `act_layer`.

    Raises:
        KeyError: If a tensor that every ViT has is missing.
    """
    norms = find_tensors(state_dict, r"(^blocks\.\d+\.norm1|encoder_layer_\d+\.ln_1)\.weight")
    if not norms:
        return None
    is_timm = bool(find_tensors(state_dict, r"^(cls_token|pos_embed|blocks\.)"))
    embed_dim = norms[0].size
    patch_size = state_dict["patch_embed.proj.weight" if is_timm else "conv_proj.weight"].shape[-1]
    arguments: dict[str, Any] = {
        "embed_dim": embed_dim,
        "depth": len(norms),
        "patch_size": patch_size,
        **_read_mlp_arguments(state_dict, embed_dim, is_timm),
        "qkv_bias": _has_key(state_dict, r"\.(qkv\.bias|q_bias|in_proj_bias)$"),
        "init_values": LAYER_SCALE_INIT if _has_key(state_dict, r"ls1\.gamma|gamma_1") else None,
        "pre_norm": "norm_pre.weight" in state_dict,
        "fc_norm": "fc_norm.weight" in state_dict,
        "class_token": not is_timm or "cls_token" in state_dict,
        "reg_tokens": _count_tokens(state_dict.get("reg_token")),
    }
    if not arguments["class_token"]:
        arguments["global_pool"] = "avg"
    image_size = None
    pos_embed = state_dict.get("pos_embed" if is_timm else "encoder.pos_embedding")
    if position_count := _count_tokens(pos_embed):
        arguments["pos_embed"] = "learn"
        if prefix_count := arguments["class_token"] + arguments["reg_tokens"]:
            arguments["no_embed_class"] = math.isqrt(position_count) ** 2 == position_count
            position_count -= 0 if arguments["no_embed_class"] else prefix_count
        image_size = patch_size * math.isqrt(max(position_count, 1))
    elif _is_dinov3(state_dict, arguments):
        arguments["pos_embed"] = "rope"
    return Match(arguments, "timm" if is_timm else "torchvision", image_size)


def _read_mlp_arguments(state_dict: StateDict, embed_dim: int, is_timm: bool) -> dict[str, Any]:
    if not is_timm:
        mlp_dim = len(state_dict["encoder.layers.encoder_layer_0.mlp.0.weight"])
        mlp_layer = "mlp"
    elif (gate := state_dict.get("blocks.0.mlp.fc1_g.weight")) is not None:
        mlp_dim, mlp_layer = len(gate), "swiglu"
    else:
        mlp_dim = len(state_dict["blocks.0.mlp.fc1.weight"])
        is_packed = mlp_dim == 2 * state_dict["blocks.0.mlp.fc2.weight"].shape[-1]
        mlp_layer = "swiglu_packed" if is_packed else "mlp"
    mlp_ratio = mlp_dim / embed_dim
    if int(embed_dim * mlp_ratio) < mlp_dim:  # The quotient was rounded down.
        mlp_ratio = math.nextafter(mlp_ratio, math.inf)
    arguments = {"mlp_ratio": mlp_ratio, "mlp_layer": mlp_layer}
    return arguments if mlp_layer == "mlp" else arguments | {"act_layer": "silu"}


def _is_dinov3(state_dict: StateDict, arguments: dict[str, Any]) -> bool:
    """No tensor shows the rotation, and timm's other rotary ViTs use a different one."""
    return (
        "blocks.0.gamma_1" in state_dict
        and arguments["class_token"]
        and arguments["reg_tokens"] == _DINOV3_REGISTER_COUNT
    )


def _has_key(state_dict: StateDict, pattern: str) -> bool:
    return bool(find_tensors(state_dict, pattern))


def _count_tokens(tensor: np.ndarray | None) -> int:
    return tensor.shape[1] if tensor is not None and tensor.ndim == 3 else 0

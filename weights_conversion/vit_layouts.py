"""Renames the tensors of other libraries' ViTs to timm's keys, and drops their pretraining heads.

Only the listed tensors are dropped. Any other unknown tensor keeps its key, and fails validation.
"""

import re
from typing import Literal

import numpy as np

from weights_conversion.key_mapping import StateDict, find_tensors, rename_keys

Origin = Literal["transformers", "open_clip", "mae", "dino"]
"""The code that wrote a state dict, if it is neither timm nor torchvision."""

_TRANSFORMERS_PREFIX = r"^(vit|dinov2|dinov2_with_registers|vision_model)\."
_TRANSFORMERS_HEADS = (
    r"^(embeddings\.(mask_token|position_ids)$|pooler\.dense\.|decoder\."
    r"|text_model\.|(text|visual)_projection\.|logit_scale$)"
)
_OPEN_CLIP_PREFIX = r"^visual\.trunk\."
_OPEN_CLIP_HEADS = (
    r"^(visual\.(trunk\.head\.(fc\.)?(weight|bias)$|head\.(proj|mlp)\.)|logit_(scale|bias)$|text\."
    r"|transformer\.|token_embedding\.|ln_final\.|positional_embedding$|text_projection)"
)
_MAE_HEADS = r"^decoder_(embed\.|pos_embed$|blocks\.|norm\.|pred\.)"
_DINO_HEADS = r"^((dino|ibot)_head\.|head\.(mlp|last_layer)\d*\.|masked_embed$)"
_MASK_TOKEN = r"^mask_token$"

# transformers 4 and 5 name the layers of a block differently, and so do ViT, DINOv2 and CLIP.
# fmt: off
_TRANSFORMERS_RENAMINGS = {
    r"^embeddings\.(cls_token|class_embedding)$":                 "cls_token",
    r"^embeddings\.register_tokens$":                             "register_tokens",
    r"^embeddings\.position_embedding(s|\.weight)$":              "pos_embed",
    r"^embeddings\.patch_embedding(s\.projection)?\.":            "patch_embed.proj.",
    r"^pre_layrnorm\.":                                           "norm_pre.",
    r"^(post_)?layernorm\.":                                      "norm.",
    r"^classifier\.":                                             "head.",
    r"^(encoder\.)?layers?\.":                                    "blocks.",
    r"\.(layernorm_before|layer_norm1)\.":                        ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.":                         ".norm2.",
    r"\.attention\.attention\.(q|k|v)(uery|ey|alue)\.":           r".attn.\1_proj.",
    r"\.(attention|self_attn)\.([qkv]_proj)\.":                   r".attn.\2.",
    r"\.(attention|self_attn)\.(output\.dense|o_proj|out_proj)\.": ".attn.proj.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.":                 ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.":       ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1$":                               r".ls\1.gamma",
}
_DINO_RENAMINGS = {
    r"^blocks\.\d+\.(?=\d+\.)": "blocks.",  # In a chunk, a block keeps its overall index.
    r"\.mlp\.w12\.":            ".mlp.fc1.",
    r"\.mlp\.w3\.":             ".mlp.fc2.",
}
# fmt: on


def to_timm_layout(state_dict: StateDict) -> tuple[StateDict, Origin | None]:
    """Converts the state dict of a published backbone.

    Args:
        state_dict: PyTorch tensors, without the prefix "backbone.".

    Returns:
        The tensors under timm's keys, and their origin. A state dict of timm or torchvision is
        returned unchanged, with the origin None.
    """
    if find_tensors(state_dict, r"^(\w+\.)?embeddings\.patch_embedding"):
        return _convert_transformers(state_dict), "transformers"
    if find_tensors(state_dict, _OPEN_CLIP_PREFIX):
        trunk = _drop_tensors(state_dict, _OPEN_CLIP_HEADS)
        return rename_keys(trunk, {_OPEN_CLIP_PREFIX: ""}), "open_clip"
    if find_tensors(state_dict, _MAE_HEADS) or _has_mae_positions(state_dict):
        return _drop_tensors(state_dict, _MAE_HEADS, _MASK_TOKEN), "mae"
    markers = [_DINO_HEADS, _MASK_TOKEN, "^register_tokens$", *_DINO_RENAMINGS]
    if find_tensors(state_dict, "|".join(markers)):
        encoder = _drop_tensors(state_dict, _DINO_HEADS, _MASK_TOKEN)
        return _convert_registers(rename_keys(encoder, _DINO_RENAMINGS)), "dino"
    return state_dict, None


def _has_mae_positions(state_dict: StateDict) -> bool:
    """Recognizes an encoder without its decoder: MAE's fixed embedding starts with known rows."""
    pos_embed = state_dict.get("pos_embed")
    if pos_embed is None or pos_embed.ndim != 3 or pos_embed.shape[1] < 2:
        return False
    class_row, origin_row = pos_embed[0, :2].astype(np.float32)
    return not class_row.any() and set(origin_row.tolist()) == {0, 1}  # sin 0 and cos 0


def _convert_transformers(state_dict: StateDict) -> StateDict:
    tensors = rename_keys(state_dict, {_TRANSFORMERS_PREFIX: ""})
    tensors = rename_keys(_drop_tensors(tensors, _TRANSFORMERS_HEADS), _TRANSFORMERS_RENAMINGS)
    tensors = _concatenate_layers(tensors, ("q_proj", "k_proj", "v_proj"), "qkv")
    tensors = _concatenate_layers(tensors, ("gate_proj", "up_proj"), "fc1")
    for key in {"cls_token", "pos_embed"} & tensors.keys():  # CLIP omits their leading axes.
        tensors[key] = np.array(tensors[key], ndmin=3)
    return _convert_registers(tensors)


def _convert_registers(tensors: dict[str, np.ndarray]) -> StateDict:
    """Folds the class token's position into that token, since DINOv2's registers have none."""
    if not {"register_tokens", "cls_token", "pos_embed"} <= tensors.keys():
        return tensors
    if not tensors["register_tokens"].size:
        return _drop_tensors(tensors, "^register_tokens$")
    pos_embed = tensors["pos_embed"].astype(np.float32)
    if pos_embed[:, :1].shape != tensors["cls_token"].shape:
        return tensors  # Validation reports it.
    return rename_keys(tensors, {"^register_tokens$": "reg_token"}) | {
        "cls_token": tensors["cls_token"].astype(np.float32) + pos_embed[:, :1],
        "pos_embed": pos_embed[:, 1:],
    }


def _concatenate_layers(
    state_dict: StateDict, part_names: tuple[str, ...], fused_name: str
) -> dict[str, np.ndarray]:
    """Fuses linear layers of one input along their outputs, wherever all parts are present."""
    tensors, marker = dict(state_dict), f".{part_names[0]}."
    for key in (key for key in state_dict if marker in key):
        part_keys = [key.replace(marker, f".{name}.") for name in part_names]
        if all(x in tensors and tensors[x].shape == tensors[key].shape != () for x in part_keys):
            fused = np.concatenate([tensors.pop(part_key) for part_key in part_keys])
            tensors[key.replace(marker, f".{fused_name}.")] = fused
    return tensors


def _drop_tensors(state_dict: StateDict, *patterns: str) -> dict[str, np.ndarray]:
    return {key: x for key, x in state_dict.items() if not re.search("|".join(patterns), key)}

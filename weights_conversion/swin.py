"""The key mapping of the Swin Transformer, whose keys are timm's for every naming."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from weights_conversion.key_mapping import (
    IDENTITY,
    LINEAR,
    KeyMapping,
    Library,
    Match,
    Rule,
    StateDict,
    TimmArguments,
    create_patch_layout,
    find_tensors,
    rename_keys,
)

# fmt: off
_BLOCK_RULES = [  # Flax, timm
    ("attention_norm.",      "norm1.",                            IDENTITY),
    ("attention.qkv.",       "attn.qkv.",                         LINEAR),
    ("attention.output.",    "attn.proj.",                        LINEAR),
    ("attention.bias_table", "attn.relative_position_bias_table", IDENTITY),
    ("mlp_norm.",            "norm2.",                            IDENTITY),
    ("mlp.hidden.",          "mlp.fc1.",                          LINEAR),
    ("mlp.output.",          "mlp.fc2.",                          LINEAR),
]
_RULES = [
    ("patch_embedding.",                "patch_embed.proj.",              create_patch_layout(4)),
    ("stem_norm.",                      "patch_embed.norm.",              IDENTITY),
    ("stages.#.downsample.norm.",       "layers.#.downsample.norm.",      IDENTITY),
    ("stages.#.downsample.projection.", "layers.#.downsample.reduction.", LINEAR),
    ("norm.",                           "norm.",                          IDENTITY),
    *((f"stages.#.blocks.#.{flax}", f"layers.#.blocks.#.{timm}", layout)
      for flax, timm, layout in _BLOCK_RULES),
]
# fmt: on

# The original repository assigns each patch merging layer to the stage before it.
_LEGACY_KEYS = {
    **{rf"^layers\.{index}\.downsample": f"layers.{index + 1}.downsample" for index in (2, 1, 0)},
    r"^head\.(?=weight|bias)": "head.fc.",
}
_BUFFER_SUFFIXES = (".attn.relative_position_index", ".attn_mask")
_TABLE_PATTERN = r"^layers\.{}\.blocks\.\d+\.attn\.relative_position_bias_table$"

_FIXED_TIMM_ARGUMENTS: TimmArguments = {
    "in_chans": (3,),
    "global_pool": ("avg", "fast", "fastavg"),
    "patch_size": (4, [4, 4]),
    "mlp_ratio": (4, [4] * 4),
    "qkv_bias": (True,),
    "always_partition": (False,),
    "strict_img_size": (False, True),
}


@dataclass(frozen=True)
class SwinKeyMapping(KeyMapping):
    depths: tuple[int, ...]
    embed_dim: int
    num_heads: tuple[int, ...]
    window_size: int

    def get_rules(self, library: Library) -> list[Rule]:
        return _RULES

    def get_classifier_prefix(self, library: Library) -> str:
        return "head.fc."

    def normalize_state_dict(self, state_dict: StateDict) -> StateDict:
        if not find_tensors(state_dict, _TABLE_PATTERN.format(0)):
            return state_dict
        if "layers.0.downsample.reduction.weight" in state_dict:
            state_dict = rename_keys(state_dict, _LEGACY_KEYS)
        return {key: x for key, x in state_dict.items() if not key.endswith(_BUFFER_SUFFIXES)}

    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        stages = [find_tensors(state_dict, _TABLE_PATTERN.format(index)) for index in range(4)]
        if not all(stages):
            return None
        window_size = (math.isqrt(len(stages[0][0])) + 1) // 2
        arguments = {
            "depths": tuple(map(len, stages)),
            "embed_dim": len(state_dict["patch_embed.proj.weight"]),
            "num_heads": tuple(tables[0].shape[-1] for tables in stages),
            "window_size": window_size,
        }
        # The tables of later stages only bound the image size. By default, the last is one window.
        return Match(arguments, "timm", image_size=None, default_image_size=32 * window_size)

    def convert_timm_arguments(self, model_args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Reduces a square `window_size`, given as [height, width], to one number."""
        match model_args.get("window_size"):
            case [height, width] if height == width:
                return {**model_args, "window_size": height}
        return model_args

    def get_timm_arguments(self) -> TimmArguments:
        return _FIXED_TIMM_ARGUMENTS

    def get_torch_twin_arguments(self) -> dict[str, Any]:
        timm_args = asdict(self) | {"drop_path_rate": 0.0}
        return {"timm_name": "swin_tiny_patch4_window7_224", "timm_args": timm_args}

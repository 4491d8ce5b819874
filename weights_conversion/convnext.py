"""The key mapping of ConvNeXt and ConvNeXt V2, whose keys are timm's for every naming."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from weights_conversion.key_mapping import (
    CONVOLUTION,
    IDENTITY,
    LINEAR,
    POINTWISE,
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

DEFAULT_LAYER_SCALE = 1e-6

# fmt: off
_RULES = [  # Flax, timm
    ("patch_embedding.",                 "stem.0.",                    create_patch_layout(4)),
    ("stem_norm.",                       "stem.1.",                    IDENTITY),
    ("stages.#.downsample.norm.",        "stages.#.downsample.0.",     IDENTITY),
    ("stages.#.downsample.projection.",  "stages.#.downsample.1.",     create_patch_layout(2)),
    ("stages.#.blocks.#.depthwise.",     "stages.#.blocks.#.conv_dw.", CONVOLUTION),
    ("stages.#.blocks.#.norm.",          "stages.#.blocks.#.norm.",    IDENTITY),
    ("stages.#.blocks.#.response_norm.", "stages.#.blocks.#.mlp.grn.", IDENTITY),
    ("stages.#.blocks.#.layer_scale",    "stages.#.blocks.#.gamma",    IDENTITY),
    ("norm.",                            "head.norm.",                 IDENTITY),
]
_LEGACY_KEYS = {  # A pattern of the original repository's keys, and timm's replacement
    r"^downsample_layers\.0\.":    "stem.",
    r"^downsample_layers\.(\d)\.": r"stages.\1.downsample.",
    r"^(stages\.\d)\.(\d+)\.":     r"\1.blocks.\2.",
    r"\.dwconv\.":                 ".conv_dw.",
    r"\.pwconv(\d)\.":             r".mlp.fc\1.",
    r"\.grn\.gamma$":              ".mlp.grn.weight",
    r"\.grn\.beta$":               ".mlp.grn.bias",
    r"^head\.":                    "head.fc.",
    r"^norm\.":                    "head.norm.",
}
# fmt: on

_FIXED_TIMM_ARGUMENTS: TimmArguments = {
    "in_chans": (3,),
    "global_pool": ("avg", "fast", "fastavg"),
    "output_stride": (32,),
    "kernel_sizes": (7, [7] * 4),
    "stem_type": ("patch",),
    "patch_size": (4,),
    "head_norm_first": (False,),
    "conv_bias": (True,),
    "act_layer": ("gelu",),
    "norm_layer": ("layernorm", "layernorm2d"),
}


@dataclass(frozen=True)
class ConvNeXtKeyMapping(KeyMapping):
    depths: tuple[int, ...]
    dims: tuple[int, ...]
    conv_mlp: bool
    use_grn: bool
    ls_init_value: float | None
    norm_eps: float

    def get_rules(self, library: Library) -> list[Rule]:
        mlp_layout = POINTWISE if self.conv_mlp else LINEAR
        return [
            *_RULES,
            ("stages.#.blocks.#.hidden.", "stages.#.blocks.#.mlp.fc1.", mlp_layout),
            ("stages.#.blocks.#.output.", "stages.#.blocks.#.mlp.fc2.", mlp_layout),
        ]

    def get_classifier_prefix(self, library: Library) -> str:
        return "head.fc."

    def normalize_state_dict(self, state_dict: StateDict) -> StateDict:
        if "stages.0.0.pwconv1.weight" not in state_dict:
            return state_dict
        return {
            key: tensor.ravel() if ".grn." in key else tensor
            for key, tensor in rename_keys(state_dict, _LEGACY_KEYS).items()
        }

    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        stages = [
            find_tensors(state_dict, rf"^stages\.{index}\.blocks\.\d+\.conv_dw\.weight$")
            for index in range(4)
        ]
        if not all(stages):
            return None
        has_layer_scale = "stages.0.blocks.0.gamma" in state_dict
        arguments = {
            "depths": tuple(map(len, stages)),
            "dims": tuple(len(kernels[0]) for kernels in stages),
            "conv_mlp": state_dict["stages.0.blocks.0.mlp.fc1.weight"].ndim == 4,
            "use_grn": "stages.0.blocks.0.mlp.grn.weight" in state_dict,
            "ls_init_value": DEFAULT_LAYER_SCALE if has_layer_scale else None,
        }
        return Match(arguments, "timm", image_size=None)

    def convert_timm_arguments(self, model_args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Drops the initial values, which the loaded tensors replace."""
        ignored_names = ("ls_init_value", "head_init_scale")
        return {name: x for name, x in model_args.items() if name not in ignored_names}

    def get_timm_arguments(self) -> TimmArguments:
        return _FIXED_TIMM_ARGUMENTS

    def get_torch_twin_arguments(self) -> dict[str, Any]:
        # `timm.create_model` ignores an argument that is None, so the name must imply that value.
        timm_name = "convnextv2_tiny" if self.ls_init_value is None else "convnext_tiny"
        return {"timm_name": timm_name, "timm_args": asdict(self)}

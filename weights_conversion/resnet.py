"""The key mapping of the ResNet, whose keys are the same in timm and torchvision."""

from dataclasses import dataclass
from typing import Any

from weights_conversion.key_mapping import (
    CONVOLUTION,
    IDENTITY,
    KeyMapping,
    Library,
    Match,
    Rule,
    StateDict,
    TimmArguments,
    find_tensors,
)

# fmt: off
_RULES = [  # Flax, PyTorch
    ("stem.",                     "conv1.",                 CONVOLUTION),
    ("stem.norm.",                "bn1.",                   IDENTITY),
    ("stages.#.#.layers.#.",      "layer+.#.conv+.",        CONVOLUTION),
    ("stages.#.#.layers.#.norm.", "layer+.#.bn+.",          IDENTITY),
    ("stages.#.#.shortcut.",      "layer+.#.downsample.0.", CONVOLUTION),
    ("stages.#.#.shortcut.norm.", "layer+.#.downsample.1.", IDENTITY),
]
# fmt: on

_FIXED_TIMM_ARGUMENTS: TimmArguments = {
    "in_chans": (3,),
    "global_pool": ("avg", "fast", "fastavg"),
    "output_stride": (32,),
    "channels": ([64, 128, 256, 512],),
    "stem_type": ("",),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    **dict.fromkeys(("cardinality", "block_reduce_first", "down_kernel_size"), (1,)),
    **dict.fromkeys(("base_width", "stem_width"), (64,)),
    **dict.fromkeys(("replace_stem_pool", "avg_down"), (False,)),
}


@dataclass(frozen=True)
class ResNetKeyMapping(KeyMapping):
    depths: tuple[int, ...]
    bottleneck: bool

    def get_rules(self, library: Library) -> list[Rule]:
        return _RULES

    def get_classifier_prefix(self, library: Library) -> str:
        return "fc."

    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        depths = tuple(
            len(find_tensors(state_dict, rf"^layer{stage}\.\d+\.conv1\.weight"))
            for stage in range(1, 5)
        )
        if not any(depths):
            return None
        bottleneck = bool(find_tensors(state_dict, r"\.conv3\.weight"))
        return Match({"depths": depths, "bottleneck": bottleneck}, "torchvision", image_size=None)

    def get_timm_arguments(self) -> TimmArguments:
        return {**_FIXED_TIMM_ARGUMENTS, "layers": (list(self.depths),)}

    def get_torch_twin_arguments(self) -> dict[str, Any]:
        return {"blocks": self.depths, "bottleneck": self.bottleneck}

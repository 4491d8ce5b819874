"""The key mapping of the DenseNet, whose keys are the same in timm and torchvision."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from weights_conversion.key_mapping import (
    CONVOLUTION,
    IDENTITY,
    KeyMapping,
    Library,
    Match,
    Rule,
    StateDict,
    TimmArguments,
    rename_keys,
)

# fmt: off
_RULES = [  # Flax, PyTorch
    ("stem.",                       "features.conv0.",                         CONVOLUTION),
    ("stem.norm.",                  "features.norm0.",                         IDENTITY),
    ("stages.#.#.bottleneck.norm.", "features.denseblock+.denselayer+.norm1.", IDENTITY),
    ("stages.#.#.bottleneck.",      "features.denseblock+.denselayer+.conv1.", CONVOLUTION),
    ("stages.#.#.spatial.norm.",    "features.denseblock+.denselayer+.norm2.", IDENTITY),
    ("stages.#.#.spatial.",         "features.denseblock+.denselayer+.conv2.", CONVOLUTION),
    ("transitions.#.norm.",         "features.transition+.norm.",              IDENTITY),
    ("transitions.#.",              "features.transition+.conv.",              CONVOLUTION),
    ("norm.",                       "features.norm5.",                         IDENTITY),
]
# fmt: on

_FIXED_TIMM_ARGUMENTS: TimmArguments = {
    "in_chans": (3,),
    "global_pool": ("avg", "fast", "fastavg"),
    "stem_type": ("",),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "aa_layer": (None,),
    **dict.fromkeys(("memory_efficient", "aa_stem_only"), (False, True)),
}


@dataclass(frozen=True)
class DenseNetKeyMapping(KeyMapping):
    growth_rate: int
    block_config: tuple[int, ...]
    bn_size: int

    def get_rules(self, library: Library) -> list[Rule]:
        return _RULES

    def get_classifier_prefix(self, library: Library) -> str:
        return "classifier."

    def normalize_state_dict(self, state_dict: StateDict) -> dict[str, np.ndarray]:
        # torchvision's published files have "norm.1" for "norm1", and likewise for the others.
        pattern = r"(\.denselayer\d+\.(?:norm|conv))\.([12]\.)"
        return rename_keys(state_dict, {pattern: r"\1\2"})

    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        pattern = r"features\.denseblock(\d+)\.denselayer\d+\.conv2\.weight"
        depths = Counter(int(x[1]) for key in state_dict if (x := re.fullmatch(pattern, key)))
        if not depths:
            return None
        shape = state_dict["features.denseblock1.denselayer1.conv2.weight"].shape
        arguments: dict[str, Any] = {"block_config": tuple(depths[x] for x in sorted(depths))}
        if len(shape) == 4 and all(shape):  # Otherwise, the validation of shapes reports it.
            arguments |= {"growth_rate": shape[0], "bn_size": shape[1] // shape[0]}
        return Match(arguments, "torchvision", image_size=None)

    def get_timm_arguments(self) -> TimmArguments:
        return _FIXED_TIMM_ARGUMENTS

    def get_torch_twin_arguments(self) -> dict[str, Any]:
        return {"timm_name": "densenet121", "timm_args": asdict(self)}

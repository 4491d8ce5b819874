"""Converts a whole model's weights to and from a PyTorch state dict, with one set of rules."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from weights_conversion.key_mapping import (
    CONVOLUTION,
    IDENTITY,
    LINEAR,
    POINTWISE,
    KeyMapping,
    Layout,
    Naming,
    Rule,
    StateDict,
)
from weights_conversion.shape_validation import Shapes, validate_shapes

# fmt: off
_STREAM_RULES = [  # Flax, the reference implementation
    ("global_stream.channel.hidden.", "bice.shared_bice.global_attn.channel.mlp.0.", LINEAR),
    ("global_stream.channel.output.", "bice.shared_bice.global_attn.channel.mlp.2.", LINEAR),
    ("global_stream.spatial.",        "bice.shared_bice.global_attn.spatial.conv.",  CONVOLUTION),
    ("local_stream.depthwise.",       "bice.shared_bice.local_attn.depthwise.",      CONVOLUTION),
    ("local_stream.pointwise.",       "bice.shared_bice.local_attn.pointwise.",      POINTWISE),
    ("communication.phi.hidden.",     "bice.shared_bice.shared_proj.project.0.",     POINTWISE),
    ("communication.phi.output.",     "bice.shared_bice.shared_proj.project.2.",     POINTWISE),
    ("communication.alpha",           "bice.shared_bice.alpha",                      IDENTITY),
    ("communication.beta",            "bice.shared_bice.beta",                       IDENTITY),
    ("fusion.gate.",                  "fusion.gate.0.",                              POINTWISE),
]
# fmt: on
_TORCH_SUFFIXES = {
    "": "",
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
    "num_batches_tracked": "num_batches_tracked",
}


def to_torch(
    weights: Mapping[str, np.ndarray], key_mapping: KeyMapping, naming: Naming
) -> dict[str, np.ndarray]:
    """Converts a model's weights to a PyTorch state dict.

    Args:
        weights: The arrays by their Flax names.
        key_mapping: The key mapping of the model's backbone.
        naming: Whose keys to use: "timm", "torchvision" or "reference".

    Returns:
        NumPy arrays with PyTorch's keys and layouts.
    """
    return {
        torch_name: layout.to_torch(
            np.asarray(weights[flax_name], np.int64 if _is_batch_count(flax_name) else None)
        )
        for flax_name, torch_name, layout in _map_names(weights, key_mapping, naming)
    }


def from_torch(
    state_dict: StateDict, shapes: Shapes, key_mapping: KeyMapping, naming: Naming
) -> dict[str, np.ndarray]:
    """Converts a PyTorch state dict to a model's weights.

    Args:
        state_dict: NumPy arrays with PyTorch's keys and layouts.
        shapes: The shape of each expected weight, by its Flax name.
        key_mapping: The key mapping of the model's backbone.
        naming: Whose keys `state_dict` has: "timm", "torchvision" or "reference".

    Returns:
        Arrays with exactly the names and shapes in `shapes`: float32, and int32 for batch counts.

    Raises:
        ConversionError: If a tensor is missing, unexpected or of the wrong shape.
    """
    rules = list(_map_names(shapes, key_mapping, naming))
    # torchvision's earliest ResNet files lack BatchNorm's batch count, which affects no output.
    tensors = {torch_name: np.zeros(()) for name, torch_name, _ in rules if _is_batch_count(name)}
    tensors |= state_dict
    placeholders = {name: np.broadcast_to(np.False_, shape) for name, shape in shapes.items()}
    expected = to_torch(placeholders, key_mapping, naming)
    validate_shapes(tensors, {name: tensor.shape for name, tensor in expected.items()})
    return {
        flax_name: layout.to_flax(
            np.asarray(tensors[torch_name], np.int32 if _is_batch_count(flax_name) else np.float32)
        )
        for flax_name, torch_name, layout in rules
    }


def get_classifier_prefix(key_mapping: KeyMapping, naming: Naming) -> str:
    """Returns the PyTorch prefix of the classifier that computes the model's logits."""
    return "classifier." if naming == "reference" else key_mapping.get_classifier_prefix(naming)


def get_unused_classifier_prefix(key_mapping: KeyMapping) -> str:
    """Returns the prefix of the ImageNet classifier that the reference model never uses."""
    return f"backbone.{key_mapping.get_classifier_prefix('torchvision')}"


def _collect_rules(key_mapping: KeyMapping, naming: Naming) -> dict[str, tuple[str, Layout]]:
    backbone_rules = key_mapping.get_rules("torchvision" if naming == "reference" else naming)
    torch_prefix = "backbone." if naming == "reference" else ""
    return {
        **{f"backbone.{flax}": (torch_prefix + torch, x) for flax, torch, x in backbone_rules},
        **{flax: (torch, layout) for flax, torch, layout in _STREAM_RULES},
        "classifier.": (get_classifier_prefix(key_mapping, naming), LINEAR),
    }


def _map_names(
    flax_names: Iterable[str], key_mapping: KeyMapping, naming: Naming
) -> Iterator[Rule]:
    """Yields each Flax name with its PyTorch name and its layout."""
    rules = _collect_rules(key_mapping, naming)
    index_pattern = r"(?<=\.)\d+(?=\.)"
    for flax_name in flax_names:
        is_literal = flax_name in rules or f"{flax_name.rpartition('.')[0]}." in rules
        template = flax_name if is_literal else re.sub(index_pattern, "#", flax_name)
        suffix = "" if template in rules else template.split(".")[-1]
        torch_name, layout = rules[template.removesuffix(suffix)]
        indices = [] if is_literal else re.findall(index_pattern, flax_name)
        markers = re.findall("[#+]", torch_name)
        for marker, index in zip(markers, indices, strict=True):
            torch_name = torch_name.replace(marker, str(int(index) + (marker == "+")), 1)
        torch_name += _TORCH_SUFFIXES[suffix]
        yield flax_name, torch_name, layout if suffix in ("", "kernel") else IDENTITY


def _is_batch_count(flax_name: str) -> bool:
    return flax_name.endswith(".num_batches_tracked")

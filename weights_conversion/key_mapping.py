"""The interface of a backbone family's key mapping, and the tensor layouts that its rules use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from einops import rearrange

from weights_conversion.shape_validation import ConversionError

Library = Literal["timm", "torchvision"]
Naming = Literal["timm", "torchvision", "reference"]
"""The origin of a state dict's keys: a library's ImageNet model, or the reference implementation of
BIAC-Net, which wraps a torchvision model."""

StateDict = Mapping[str, np.ndarray]
TimmArguments = Mapping[str, tuple[Any, ...]]
"""For arguments of timm's constructor, the values that give the implemented network."""


class Layout(NamedTuple):
    """The conversions of a kernel between PyTorch's axis order and Flax's."""

    to_flax: Callable[[np.ndarray], np.ndarray]
    to_torch: Callable[[np.ndarray], np.ndarray]


def _create_layout(torch_axes: str, flax_axes: str) -> Layout:
    return Layout(
        lambda tensor: rearrange(tensor, f"{torch_axes} -> {flax_axes}"),
        lambda tensor: rearrange(tensor, f"{flax_axes} -> {torch_axes}"),
    )


def create_patch_layout(patch_size: int) -> Layout:
    """Returns the layout of a convolution with stride `patch_size`, a linear layer in Flax."""
    sizes = {"h": patch_size, "w": patch_size}
    return Layout(
        lambda tensor: rearrange(tensor, "o i h w -> (h w i) o"),
        lambda tensor: rearrange(tensor, "(h w i) o -> o i h w", **sizes),
    )


IDENTITY = Layout(np.asarray, np.asarray)
LINEAR = _create_layout("o i", "i o")
POINTWISE = _create_layout("o i 1 1", "i o")
CONVOLUTION = _create_layout("o i h w", "h w i o")

Rule = tuple[str, str, Layout]
"""A Flax name, the PyTorch name, and the layout of that tensor or of that layer's kernel.

A name that ends in "." or "_" is a layer's, and the tensor's own name follows it. `#` stands for an
index, and `+` in the PyTorch name for that index counted from 1. A rule with literal indices takes
precedence.
"""


class Match(NamedTuple):
    """What a state dict shows of its architecture.

    Attributes:
        arguments: The value of each field of the family's config that the tensors determine.
        library: The library whose keys the state dict has.
        image_size: The input size, if the tensors fix it.
        default_image_size: The usual input size of such tensors, if it is not 224.
    """

    arguments: Mapping[str, Any]
    library: Library
    image_size: int | None
    default_image_size: int | None = None


class KeyMapping(ABC):
    """The PyTorch counterpart of one backbone architecture. Each family has a subclass."""

    @abstractmethod
    def get_rules(self, library: Library) -> Sequence[Rule]:
        """Lists the correspondences between the two sets of names.

        Args:
            library: The library whose keys to use.

        Returns:
            A rule for each layer or tensor, with names relative to the backbone.
        """

    @abstractmethod
    def get_classifier_prefix(self, library: Library) -> str:
        """Names the ImageNet classifier.

        Args:
            library: The library whose keys to use.

        Returns:
            The prefix of its weight and bias, such as "fc.".
        """

    @abstractmethod
    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        """Reads the architecture from a state dict. The result is the same for a whole family.

        Args:
            state_dict: PyTorch tensors, with keys relative to the backbone.

        Returns:
            The result, or None if the tensors belong to another family.
        """

    @abstractmethod
    def get_timm_arguments(self) -> TimmArguments:
        """Lists the `model_args` that timm's `config.json` may contain besides config fields.

        Returns:
            For each argument, the values that leave this architecture unchanged.
        """

    def normalize_state_dict(self, state_dict: StateDict) -> StateDict:
        """Renames the family's legacy keys, and drops buffers that the module computes itself.

        Args:
            state_dict: PyTorch tensors of any family, with keys relative to the backbone.

        Returns:
            The tensors under the keys of `get_rules`. By default, `state_dict` itself.
        """
        return state_dict

    def convert_timm_arguments(self, model_args: Mapping[str, Any]) -> Mapping[str, Any]:
        """Translates arguments of timm's constructor to the fields of the family's config.

        Args:
            model_args: The `model_args` of timm's `config.json`.

        Returns:
            The same arguments, renamed where the config has another name or value for them. By
            default, `model_args` itself.
        """
        return model_args

    def get_torch_twin_arguments(self) -> dict[str, Any] | None:
        """Describes the architecture to `torch_twin`. Exported `.pth` files store the result.

        Returns:
            The `backbone` argument of `TorchBIACNet`, or None if it lacks this family.
        """
        return None


def find_tensors(state_dict: StateDict, pattern: str) -> list[np.ndarray]:
    """Returns the tensors whose key contains a match of the regular expression `pattern`."""
    return [tensor for name, tensor in state_dict.items() if re.search(pattern, name)]


def rename_keys(state_dict: StateDict, replacements: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Applies `re.sub` with each pattern and its replacement to every key, in the given order."""
    keys = list(state_dict)
    for pattern, replacement in replacements.items():
        keys = [re.sub(pattern, replacement, key) for key in keys]
    if len(set(keys)) < len(keys):
        duplicate = next(key for key in keys if keys.count(key) > 1)
        raise ConversionError(f"It has {duplicate} twice, under different keys. Keep one.")
    return dict(zip(keys, state_dict.values(), strict=True))

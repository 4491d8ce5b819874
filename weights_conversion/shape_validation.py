"""Strict validation of a set of tensors: nothing may be missing, extra or misshapen."""

from collections.abc import Mapping
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]

_MAX_LISTED_TENSORS = 12


class ConversionError(Exception):
    """Weights are unavailable or do not match the model. The message names cause and remedy."""


def validate_shapes(tensors: Mapping[str, Any], shapes: Shapes) -> None:
    """Checks that `tensors` has exactly the expected names and shapes.

    Args:
        tensors: Arrays by name.
        shapes: The expected shape for each name.

    Raises:
        ConversionError: Lists the missing, unexpected and misshapen tensors.
    """
    problems = {
        "missing": [name for name in shapes if name not in tensors],
        "unexpected": [name for name in tensors if name not in shapes],
        "wrong shape": [
            f"{name} is {tuple(tensors[name].shape)}, not {shape}"
            for name, shape in shapes.items()
            if name in tensors and tuple(tensors[name].shape) != shape
        ],
    }
    lines = [f"\n  {kind}: {_format_names(names)}" for kind, names in problems.items() if names]
    if lines:
        raise ConversionError("The tensors do not match the architecture:" + "".join(lines))


def _format_names(names: list[str]) -> str:
    listed, omitted_count = ", ".join(names[:_MAX_LISTED_TENSORS]), len(names) - _MAX_LISTED_TENSORS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed

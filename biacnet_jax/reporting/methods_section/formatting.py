"""Formats lists and numbers for running text."""

from collections.abc import Iterable

import numpy as np

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def join_phrases(phrases: Iterable[str]) -> str:
    """Returns "a", "a and b", or "a, b, and c"."""
    items = list(phrases)
    if len(items) < 3:
        return " and ".join(items)
    return f"{', '.join(items[:-1])}, and {items[-1]}"


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def format_number(value: float) -> str:
    """Returns "0.05", or "5 × 10⁻⁴" for a positive value below 0.01."""
    if not 0 < value < 0.01:
        return f"{value:g}".replace("-", "−")
    mantissa, exponent = np.format_float_scientific(value, trim="-", exp_digits=1).split("e")
    return f"{mantissa} × 10{exponent.translate(_SUPERSCRIPTS)}"


def format_image_size(image_size: int) -> str:
    return f"{image_size} × {image_size} pixels"

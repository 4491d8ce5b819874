"""Converts between the attribute paths of a Flax module and the keys of stored weights."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Value = TypeVar("Value")

STORED_SEGMENTS: dict[str, str] = {"pos_embed": "positions", "num_batches_tracked": "batches"}
"""The stored key segment for each attribute name. A name without an entry is stored unchanged."""


def to_stored_key(key: str) -> str:
    """Returns the stored key for a dotted attribute path."""
    return ".".join(STORED_SEGMENTS.get(segment, segment) for segment in key.split("."))


def to_stored_keys(weights: Mapping[str, Value]) -> dict[str, Value]:
    """Returns `weights` under the keys of `weights.safetensors` and of checkpoints."""
    stored = {to_stored_key(key): value for key, value in weights.items()}
    if len(stored) < len(weights):
        raise ValueError(f"Two weights have the same stored key. Check {STORED_SEGMENTS}.")
    return stored


def from_stored_keys(stored: Mapping[str, Value], expected_keys: Iterable[str]) -> dict[str, Value]:
    """Returns `stored` under the model's attribute paths, which are `expected_keys`.

    `STORED_SEGMENTS` cannot be inverted without them: another backbone may have an attribute that
    is named like a stored segment. An unexpected key is returned unchanged.
    """
    attribute_paths = {to_stored_key(key): key for key in expected_keys}
    return {attribute_paths.get(key, key): value for key, value in stored.items()}

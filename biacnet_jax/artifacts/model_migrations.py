"""Migrates the content of `model.json` from every earlier model format to the current one."""

from collections.abc import Mapping
from typing import Any

MODEL_FORMAT_VERSION = 4


def migrate_metadata(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `stored` with the keys of the current format, and values that keep its outputs."""
    # Before format 3, the copies in config.json and in exports had no format_version.
    format_version = stored.get("format_version", 2)
    if format_version > MODEL_FORMAT_VERSION:
        raise ValueError(f"format_version {format_version} requires a newer biacnet-jax")
    if format_version >= 3:  # The keys of format 4 default to the earlier behavior.
        return stored
    temperature = stored.get("temperature", 1.0)  # Format 1 is uncalibrated.
    offsets = [0.0] * len(stored["classes"])
    return {
        **stored,
        "calibration": {"temperature": temperature, "offsets": offsets, "prevalence": None},
        "decision_rule": {"type": "argmax_logits"},
    }

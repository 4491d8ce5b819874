"""Compares the config of a command with that of the run that it resumes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from biacnet_jax.artifacts.run_migrations import (
    LAYOUT_KEYS,
    ConfigJson,
    is_before_format_5,
    list_default_changes,
    migrate_config_json,
)
from biacnet_jax.config import Config

# These keys do not affect the trained model. The data may move, since its checksums are compared.
_MUTABLE_KEYS = (
    "name",
    "out",
    "data.path",
    "data.labels",
    "train.device",
    "train.workers",
    "train.micro_batch_size",
    "train.rematerialise",
    "train.feature_cache",
    "train.checkpoint_minutes",
    "train.evaluate_test",
    "explain.layer",
    "explain.method",
)


class RetainedDefault(NamedTuple):
    """A run of an earlier release retains `value` where the command has the current `default`."""

    value: Any
    default: Any


RetainedDefaults = Mapping[str, RetainedDefault]


def find_retained_defaults(
    stored: ConfigJson, config: Config, explicit_keys: Collection[str]
) -> dict[str, RetainedDefault]:
    """Returns the differences between `stored` and `config` that a changed default explains."""
    content = migrate_config_json(stored)
    recorded, requested = Config.from_dict(content).to_flat_dict(), config.to_flat_dict()
    retained = {
        change.key: RetainedDefault(recorded[change.key], change.new_value)
        for change in list_default_changes(content)
        if (recorded[change.key], requested[change.key]) == (change.old_value, change.new_value)
        and change.key not in explicit_keys
    }
    # From format 5 on, `auto` also disables the flips for grayscale images that are not DICOM.
    is_auto = recorded["augment.preset"] == requested["augment.preset"] == "auto"
    preset = content.get("resolved", {}).get("augment_preset")
    if is_auto and preset and is_before_format_5(content):
        retained["augment.preset"] = RetainedDefault(preset, "auto")
    return retained


def apply_retained_defaults(config: Config, retained: RetainedDefaults) -> Config:
    """Returns `config` with each retained value, for the keys where it has the current default."""
    requested = config.to_flat_dict()
    return config.override(
        {key: x.value for key, x in retained.items() if requested[key] == x.default}
    )


def format_retained_defaults(retained: RetainedDefaults) -> str:
    """Returns a phrase that lists `retained`, for a log message."""
    # The earlier releases had no `LAYOUT_KEYS`, so their values would mean nothing to the user.
    values = ", ".join(f"{key}={x.value}" for key, x in retained.items() if key not in LAYOUT_KEYS)
    phrases = [values] if values else []
    if retained.keys() & LAYOUT_KEYS:
        phrases.append("that release's rules for class directories, masks and groups")
    return ", and ".join(phrases)


def list_config_conflicts(
    stored: ConfigJson, config: Config, explicit_keys: Collection[str]
) -> list[str]:
    """Returns a message for each value in `config` that prevents resuming the run."""
    recorded = Config.from_dict(migrate_config_json(stored)).to_flat_dict()
    allowed_keys = {*_MUTABLE_KEYS, *find_retained_defaults(stored, config, explicit_keys)}

    def format_conflict(key: str, value: Any) -> str:
        section, _, name = key.partition(".")
        if name in stored[section]:
            return f"{key} was {recorded[key]!r}, and is now {value!r}"
        return f"{key} is now {value!r}, but the run is older than this key: leave it unset"

    return [
        format_conflict(key, value)
        for key, value in config.to_flat_dict().items()
        if value != recorded[key] and key not in allowed_keys
    ]

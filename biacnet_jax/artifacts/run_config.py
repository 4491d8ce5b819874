"""The format of `config.json`: a run's config, its resolved defaults and its environment."""

import dataclasses
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from biacnet_jax import __version__
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_migrations import RUN_FORMAT_VERSION
from biacnet_jax.config import Config
from biacnet_jax.runtime import devices

_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain", "pillow")


@dataclass(frozen=True)
class StoredSettings:
    """The values that the config's defaults resolved to when the run started."""

    precision: str
    augment_preset: str
    balance_power: float
    drop_path_rate: float
    initial_image_size: int | None
    """The image size of the first steps, or None without progressive resizing."""
    neutral_layers: tuple[str, ...]
    """The layers that `train.new_layers=neutral` initialized."""
    group_pattern: str
    is_split_inherited: bool
    """Whether the run took its split from an earlier run of the same study."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "augment_preset": self.augment_preset,
            "balance": self.balance_power,
            "stochastic_depth": self.drop_path_rate,
            "small_side": self.initial_image_size,
            "neutral": self.neutral_layers,
            "group_pattern": self.group_pattern,
            "is_split_inherited": self.is_split_inherited,
        }

    @classmethod
    def from_dict(cls, resolved: Mapping[str, Any]) -> Self:
        """Parses the `resolved` entry of a migrated `config.json`."""
        return cls(
            precision=resolved["precision"],
            augment_preset=resolved.get("augment_preset", "paper"),
            balance_power=resolved["balance"],
            drop_path_rate=resolved["stochastic_depth"],
            initial_image_size=resolved["small_side"],
            neutral_layers=tuple(resolved["neutral"]),
            group_pattern=resolved["group_pattern"],
            is_split_inherited=resolved.get("is_split_inherited", False),
        )


def build_config_json(
    config: Config, metadata: ModelMetadata, settings: StoredSettings
) -> dict[str, Any]:
    """Returns the content of `config.json` for a new run."""
    return {
        "format_version": RUN_FORMAT_VERSION,
        **dataclasses.asdict(config),  # The public config keys.
        "resolved": settings.to_dict() | metadata.to_dict(),
        "device": devices.get_device_name(),
        "versions": {
            "python": platform.python_version(),
            "biacnet-jax": __version__,
            **{name: version(name) for name in _LIBRARIES},
        },
    }

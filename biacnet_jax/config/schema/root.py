"""The whole config, and its `explain` section."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from biacnet_jax.config.schema.augment import AugmentConfig
from biacnet_jax.config.schema.data import TFDS_PREFIX, DataConfig
from biacnet_jax.config.schema.model import ModelConfig
from biacnet_jax.config.schema.train import TrainConfig
from biacnet_jax.config.suggestions import format_unknown_key_message
from biacnet_jax.config.validation import (
    NonNegativeInt,
    PathString,
    config_section,
)
from biacnet_jax.errors import UserError


@config_section("explain.")
class ExplainConfig:
    """The heatmaps in the report.

    Raises:
        UserError: A key is unknown, or a value is invalid.
    """

    images: NonNegativeInt = 8
    """Number of test images in `gradcam.png`. With 0, no output contains an image of the
    dataset."""
    percentile: Annotated[float, Field(ge=0, le=100)] = 85.0
    """Threshold of the region of interest, as a percentile of the heatmap."""
    layer: Literal["auto", "attention", "fused", "global", "local", "backbone"] = "auto"
    """[Target layer](heat_maps.md#which-map) of the heatmaps: `auto`, `attention`, `fused`,
    `global`, `local` or `backbone`."""
    method: Literal["auto", "gradcam", "gradcam++"] = "auto"
    """Saliency method: `auto`, `gradcam` or `gradcam++`."""


@config_section("")
class Config:
    """All settings of a run. It is immutable: `override` returns a changed copy.

    Attributes:
        model: The architecture and its initial weights.
        data: The dataset, its labels, its splits and its normalization.
        augment: Data augmentation.
        train: The optimization, the sampling of examples, and the hardware.
        explain: The heatmaps in the report.

    Raises:
        UserError: A key is unknown, or a value is invalid.
    """

    name: Annotated[str, Field(pattern=r"^[^/.][^/]*$")] | None = None
    """Run name: the default run directory is `runs/NAME`. If unset, it is the name of the config
    file, or else of the dataset."""
    out: PathString | None = None
    """Run directory. `--out` takes precedence."""
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    augment: AugmentConfig = dataclasses.field(default_factory=AugmentConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    explain: ExplainConfig = dataclasses.field(default_factory=ExplainConfig)

    def __post_init__(self) -> None:
        if self.train.trainable_blocks is not None and not self.model.pretrained:
            raise UserError(
                "train.trainable_blocks would freeze random weights, since model.pretrained is "
                "false. Set train.trainable_blocks=none, or use pretrained weights."
            )
        if self.train.patch_dropout and not self.model.class_token:
            raise UserError(
                "train.patch_dropout leaves no complete feature map, so it needs "
                "model.class_token=true. Set train.patch_dropout=0 for any other model."
            )
        augment = self.augment
        if self.train.has_fixed_views and augment.enabled and (augment.mixup or augment.cutmix):
            raise UserError(
                "Mixup and CutMix cannot apply to the fixed views of train.trainable_blocks. Set "
                "augment.mixup=0 and augment.cutmix=0, or set train.views=none, with which every "
                "step runs the frozen layers."
            )

    @property
    def run_name(self) -> str:
        """The name in the default output directory: `name`, or else that of the dataset."""
        data_name = (self.data.path or self.data.dataset).removeprefix(TFDS_PREFIX)
        return self.name or Path(data_name).stem

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with some settings changed.

        Args:
            changes: The new values by dotted key, such as `{"train.epochs": 3}`. A string is
                converted to the type of its key.

        Returns:
            The new config.

        Raises:
            UserError: A key is unknown, a value is invalid, or two settings conflict.
        """
        known_keys, sections = self.to_flat_dict(), dataclasses.asdict(self)
        for key, value in changes.items():
            if key not in known_keys:
                raise UserError(format_unknown_key_message(key, known_keys))
            section, _, name = key.rpartition(".")
            (sections[section] if section else sections)[name] = value
        return self.from_dict(sections)

    def resolve_paths(self) -> Self:
        """Returns a copy in which the paths of the data and of a local backbone are absolute."""
        config = dataclasses.replace(self, data=self.data.resolve_paths())
        if (path := Path(self.model.backbone).expanduser()).exists():
            return config.override({"model.backbone": path.absolute()})
        return config

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns every setting under its dotted key."""
        sections = dataclasses.asdict(self)
        return {key: sections.pop(key) for key in ("name", "out")} | {
            f"{section}.{name}": value
            for section, settings in sections.items()
            for name, value in settings.items()
        }

    @classmethod
    def from_dict(cls, sections: Mapping[str, Any]) -> Self:
        """Creates a config from nested dictionaries, such as those of `dataclasses.asdict`.

        Args:
            sections: `name`, `out`, and one dictionary per section. Other entries are ignored.

        Returns:
            The config.

        Raises:
            UserError: A section has an unknown key or an invalid value.
        """
        return cls(
            name=sections["name"],
            out=sections["out"],
            model=ModelConfig(**sections["model"]),
            data=DataConfig(**sections["data"]),
            augment=AugmentConfig(**sections["augment"]),
            train=TrainConfig(**sections["train"]),
            explain=ExplainConfig(**sections["explain"]),
        )

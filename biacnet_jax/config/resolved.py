"""The values that the unset and `auto` settings take in one run.

`resolve_config` computes them once, when the run starts. `config.json` stores them, and a resumed
run restores them with `ResolvedConfig.from_values`, so no later release or device changes them.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

from biacnet_jax.config.schema import AugmentConfig, Config, TrainConfig

_DEFAULT_BALANCE_POWER = 0.5
_DEFAULT_FLIP_PROBABILITY = 0.5


@dataclass(frozen=True, kw_only=True)
class ResolvedAugmentConfig(AugmentConfig):
    """An `AugmentConfig` whose `preset` is not `auto`, and whose flip probabilities are set."""

    horizontal_flip: float
    vertical_flip: float

    @property
    def flip_probabilities(self) -> tuple[float, float]:
        return self.horizontal_flip, self.vertical_flip


@dataclass(frozen=True, kw_only=True)
class ResolvedTrainConfig(TrainConfig):
    """A `TrainConfig` whose `precision` is not `auto`, and whose run-dependent defaults are set.

    `micro_batch_size` stays unset: it does not change the result, so each start selects it anew.
    """

    balance: float
    stochastic_depth: float
    initial_image_size: int | None
    """The image size during the first `small_steps`, or None without progressive resizing."""


@dataclass(frozen=True)
class ResolvedConfig:
    """The training recipe, with no default left open. The architecture is in `ModelMetadata`."""

    train: ResolvedTrainConfig
    augment: ResolvedAugmentConfig

    @property
    def view_count(self) -> int | None:
        """The number of fixed views of each training image, or None if each step augments anew."""
        if not self.train.has_fixed_views:
            return None
        return self.train.views if self.augment.enabled else 1

    @classmethod
    def from_values(
        cls,
        config: Config,
        *,
        precision: str,
        augment_preset: str,
        balance_power: float,
        drop_path_rate: float,
        initial_image_size: int | None,
    ) -> Self:
        """Combines `config` with values that are already resolved."""
        settings: dict[str, Any] = asdict(config.train)
        settings.update(precision=precision, balance=balance_power, stochastic_depth=drop_path_rate)
        train = ResolvedTrainConfig(**settings, initial_image_size=initial_image_size)
        return cls(train, _apply_preset(config.augment, augment_preset))


def resolve_config(
    config: Config,
    *,
    precision: str = "float32",
    is_radiograph: bool = False,
    supports_drop_path: bool = True,
    default_drop_path_rate: float = 0.2,
    round_image_size: Callable[[float], int] = round,
) -> ResolvedConfig:
    """Resolves the defaults of `config` for a new run.

    Args:
        config: The config as the user gave it.
        precision: The value of `train.precision` on the run's devices: float32 or bfloat16.
        is_radiograph: Whether the images are DICOM or grayscale.
        supports_drop_path: Whether the backbone implements stochastic depth.
        default_drop_path_rate: The backbone's stochastic depth rate for a long run.
        round_image_size: Returns the nearest image size that suits the backbone.
    """
    return ResolvedConfig.from_values(
        config,
        precision=precision,
        augment_preset=_select_preset(config.augment, is_radiograph),
        balance_power=_get_balance_power(config.train),
        drop_path_rate=_get_drop_path_rate(
            config.train, default_drop_path_rate if supports_drop_path else 0
        ),
        initial_image_size=_get_initial_image_size(config, round_image_size),
    )


def resolve_augment_config(
    config: AugmentConfig, is_radiograph: bool = False
) -> ResolvedAugmentConfig:
    """Resolves the augmentation alone, as `resolve_config` does."""
    return _apply_preset(config, _select_preset(config, is_radiograph))


def _select_preset(config: AugmentConfig, is_radiograph: bool) -> str:
    if config.preset != "auto":
        return config.preset
    return "radiograph" if is_radiograph else "paper"


def _apply_preset(config: AugmentConfig, preset: str) -> ResolvedAugmentConfig:
    # Laterality and orientation are diagnostic in a radiograph.
    default = 0.0 if preset == "radiograph" else _DEFAULT_FLIP_PROBABILITY
    settings: dict[str, Any] = asdict(config) | {"preset": preset}
    settings |= {x: default for x in ("horizontal_flip", "vertical_flip") if settings[x] is None}
    return ResolvedAugmentConfig(**settings)


def _get_balance_power(config: TrainConfig) -> float:
    if config.balance is not None:
        return config.balance
    # Together with another correction, the default would favor the rare classes twice.
    is_corrected = config.class_weight_power or config.sampler_power is not None
    return 0.0 if is_corrected else _DEFAULT_BALANCE_POWER


def _get_drop_path_rate(config: TrainConfig, long_run_rate: float) -> float:
    if config.trainable_blocks == 0:  # Frozen blocks are never dropped.
        return 0
    if config.stochastic_depth is not None:
        return config.stochastic_depth
    # Stochastic depth slows the convergence of a short run, and regularizes a long one.
    return long_run_rate * min(max(config.epochs - 5, 0) / 15, 1)


def _get_initial_image_size(config: Config, round_image_size: Callable[[float], int]) -> int | None:
    train, final_size = config.train, config.model.image_size
    if not train.small_steps or train.small_size == 1 or train.has_fixed_views:
        return None
    initial_size = round_image_size(train.small_size * final_size)
    return initial_size if initial_size < final_size else None

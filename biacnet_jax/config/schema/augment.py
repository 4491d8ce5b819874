"""The `augment` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from biacnet_jax.config.validation import (
    Color,
    Fraction,
    FractionRange,
    NonNegativeFloat,
    OddPositiveInt,
    PositiveFloat,
    PositiveRange,
    config_section,
)
from biacnet_jax.errors import UserError


@config_section("augment.")
class AugmentConfig:
    """Data augmentation. The operations run in this order, with torchvision's semantics.

    Raises:
        UserError: A key is unknown, a value is invalid, or two settings conflict.
    """

    enabled: bool = True
    """Data augmentation. If false, every operation is disabled, including mixup and CutMix."""
    preset: Literal["auto", "paper", "radiograph"] = "auto"
    """Augmentation preset: `paper` has flips, and `radiograph` has none. `auto` selects
    `radiograph` for DICOM or grayscale images."""
    crop_area: FractionRange = (0.7, 1.0)
    """Random resized crop: the range of its area, as a fraction of the image."""
    crop_ratio: PositiveRange = (0.75, 1.33)
    """Random resized crop: the range of its aspect ratio, width over height."""
    horizontal_flip: Fraction | None = None
    """Horizontal flip probability. If unset, it is 0.5, or 0 for the `radiograph` preset."""
    vertical_flip: Fraction | None = None
    """Vertical flip probability. If unset, it is 0.5, or 0 for the `radiograph` preset."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Random rotation: the maximum angle in degrees, in either direction."""
    brightness: Fraction = 0.1
    """Color jitter: the maximum relative change in brightness."""
    contrast: Fraction = 0.1
    """Color jitter: the maximum relative change in contrast."""
    saturation: Fraction = 0.1
    """Color jitter: the maximum relative change in saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """Color jitter: the maximum hue shift, as a fraction of the color wheel, up to 0.5."""
    grey: Fraction = 0.0
    """Random grayscale probability."""
    blur: bool = False
    """Gaussian blur of every image."""
    blur_kernel: OddPositiveInt = 3
    """Gaussian blur: the kernel size in pixels, an odd number."""
    blur_sigma: PositiveRange = (0.1, 2.0)
    """Gaussian blur: the range of its standard deviation."""
    erase: Fraction = 0.0
    """Random erasing probability. Erasing follows normalization."""
    erase_area: FractionRange = (0.02, 0.2)
    """Random erasing: the range of the erased area, as a fraction of the image."""
    erase_ratio: PositiveRange = (0.3, 3.3)
    """Random erasing: the range of the aspect ratio, height over width."""
    erase_value: Color | None = None
    """Random erasing: the fill value, as three numbers. If unset, the fill is Gaussian noise."""
    mixup: Fraction = 0.0
    """Mixup probability per batch. Mixed batches use no class weights. With
    `train.trainable_blocks`, mixup and CutMix need `train.views=none`."""
    mixup_alpha: NonNegativeFloat = 0.4
    """Mixup α: the mixing weight is sampled from Beta(α, α)."""
    cutmix: Fraction = 0.0
    """CutMix probability per batch. The sum of `mixup` and `cutmix` is at most 1."""
    cutmix_alpha: PositiveFloat = 1.0
    """CutMix α: the mixing weight is sampled from Beta(α, α)."""

    def __post_init__(self) -> None:
        if round(self.mixup + self.cutmix, 9) > 1:
            raise UserError(
                f"The probabilities augment.mixup={self.mixup:g} and "
                f"augment.cutmix={self.cutmix:g} add up to more than 1. Lower one of them."
            )

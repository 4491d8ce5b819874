"""Resizes and normalizes an image to the model's input."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8
from PIL import Image

from biacnet_jax.config.reference import IMAGENET_MEAN, IMAGENET_STD
from biacnet_jax.data.decoding.scaling import IntensityRange, IntensityRanges, Scaling
from biacnet_jax.data.decoding.windowing import Window
from biacnet_jax.errors import UserError

Color = tuple[float, ...]
CropBox = tuple[float, float, float, float]
"""The left, top, right and bottom edges of a region, as fractions of the image's size."""
FULL_CROP_BOX: CropBox = (0, 0, 1, 1)


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of an image to a model's input. It is stored with the model.

    Attributes:
        image_size: The height and width of the input, in pixels.
        mean: The mean of each RGB channel, on a scale of 0 to 1.
        std: The standard deviation of each RGB channel, on the same scale.
        interpolation: The name of a Pillow resampling filter, such as `bilinear` or `bicubic`.
        center_crop: The fraction of the resized image that a center crop keeps (timm's
            `crop_pct`). If None, the whole image is resized to a square.
        window: The values that map to black and white in DICOM and high-bit-depth images. It
            overrides a file's own window and `intensity_ranges`.
        intensity_ranges: For such images without a window, the ranges fitted on the training
            split. None in a model that was stored without this field, which scales each image from
            its minimum to its maximum.
        crop_mode: As in timm, what is resized before the center crop: the short side (`center`),
            both sides (`squash`), or the long side, with padding in the mean color (`border`).
        crop_rounding: How a crop offset of half a pixel is rounded: to the even neighbor (`even`),
            as in timm and torchvision, or `down`, as in transformers.

    Raises:
        UserError: If an intensity range is empty or not finite.
    """

    image_size: int
    mean: Color = IMAGENET_MEAN
    std: Color = IMAGENET_STD
    interpolation: str = "bilinear"
    center_crop: float | None = None
    window: Window | None = None
    intensity_ranges: IntensityRanges | None = None
    crop_mode: str = "center"
    crop_rounding: str = "even"

    def __post_init__(self) -> None:
        if self.intensity_ranges is not None:  # JSON gives lists, which are not hashable.
            ranges = tuple(IntensityRange(*values) for values in self.intensity_ranges)
            if not all(0 < x.high - x.low < math.inf for x in ranges):
                raise UserError("each of its intensity_ranges must have low < high")
            object.__setattr__(self, "intensity_ranges", ranges)

    @property
    def scaling(self) -> Scaling:
        """The settings with which the image reader converts high-bit-depth values to 8 bits."""
        return Scaling(self.window, self.intensity_ranges)

    def resize_image(self, image: Image.Image) -> UInt8[np.ndarray, "S S 3"]:
        """Resizes an image, and applies the center crop if there is one.

        Args:
            image: An RGB image of any size.

        Returns:
            The pixels, of shape (`image_size`, `image_size`, 3).
        """
        size, resample = self.image_size, Image.Resampling[self.interpolation.upper()]
        if self.center_crop is None:
            return np.asarray(image.resize((size, size), resample))
        resized_size, (left, top, _, _) = self._compute_crop(image.size, self.center_crop)
        red, green, blue = (round(255 * x) for x in self.mean)
        canvas = Image.new("RGB", (size, size), (red, green, blue))
        canvas.paste(image.resize(resized_size, resample), (-left, -top))
        return np.asarray(canvas)

    def get_crop_box(self, original_size: tuple[int, int]) -> CropBox:
        """Returns the region of an image that `resize_image` keeps.

        Args:
            original_size: The width and height of the image.

        Returns:
            The left, top, right and bottom edges, as fractions of the width and height. They lie
            outside [0, 1] where the image is padded.
        """
        if self.center_crop is None:
            return FULL_CROP_BOX
        (width, height), box = self._compute_crop(original_size, self.center_crop)
        left, top, right, bottom = box
        return left / width, top / height, right / width, bottom / height

    def describe_resizing(self) -> str:
        """Describes the resizing and intensity scaling, for the users of an exported model.

        Returns:
            One line, such as `224 px, bicubic, center crop 0.9`.
        """
        crop = f", center crop {self.center_crop}" if self.center_crop else ""
        crop += f", crop_mode {self.crop_mode}" * (self.crop_mode != "center")
        crop += ", crop offset rounded down" * (self.crop_rounding == "down")
        window = f", window {list(self.window)}" if self.window else ""
        ranges = "".join(f", intensity range {x}" for x in self.intensity_ranges or ())
        return f"{self.image_size} px, {self.interpolation}{crop}{window or ranges}"

    def normalise(self, pixels: Shaped[Array, "... 3"]) -> Float[Array, "... 3"]:
        """Normalizes pixels with `mean` and `std` (Eq. 2). It can be traced by `jax.jit`.

        Args:
            pixels: RGB values from 0 to 255, channels last, as integers or floats.

        Returns:
            `(pixels / 255 - mean) / std`, of the same shape.
        """
        mean, std = np.array([self.mean, self.std], np.float32)
        return (pixels / np.float32(255) - mean) / std

    def _compute_crop(
        self, original_size: tuple[int, int], crop_fraction: float
    ) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """Returns the resized image's width and height, and the crop box in its pixels."""
        size, precrop_size = self.image_size, int(self.image_size / crop_fraction)
        if self.crop_mode == "squash":
            width = height = precrop_size
        elif self.crop_mode == "border":
            ratio = max(original_size) / precrop_size
            width, height = (max(round(length / ratio), 1) for length in original_size)
        else:
            min_length = min(original_size)
            width, height = (int(precrop_size * length / min_length) for length in original_size)
        round_offset = math.floor if self.crop_rounding == "down" else round
        left, top = (
            round_offset((length - size) / 2) if length >= size else -((size - length) // 2)
            for length in (width, height)
        )
        return (width, height), (left, top, left + size, top + size)

"""An image's stored values, before a window maps them to 8 bits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps

from biacnet_jax.data.decoding.scaling import IntensityStats
from biacnet_jax.data.decoding.windowing import Window, apply_window

_IDENTITY_WINDOW = (0, 255)


@dataclass(frozen=True)
class Raster:
    values: np.ndarray
    """(H, W, C). A second or fourth channel is alpha, which has a fixed range."""
    encoding: str
    """See `IntensityRange.encoding`."""
    window: Window | None = None
    """Set if `values` are already display values. It takes precedence over any other window."""
    is_inverted: bool = False
    orientation: int = 1
    """The value of the EXIF orientation tag."""
    padding: np.ndarray | None = None
    """(H, W), true for the pixels that are excluded from `intensity_stats`."""
    is_padding_black: bool = True

    @classmethod
    def from_array(cls, values: np.ndarray, bit_depth: int | None = None) -> Self:
        """Wraps an (H, W) or (H, W, C) array. Pass `bit_depth` if its dtype is wider than that."""
        values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
        window = _IDENTITY_WINDOW if values.dtype == np.uint8 else None
        return cls(values, get_encoding(values, bit_depth), window)

    @property
    def _channel_count(self) -> int:
        """The number of channels, without alpha."""
        return 1 if self.values.shape[2] < 3 else 3

    @cached_property
    def intensity_stats(self) -> IntensityStats:
        values = self.values[..., : self._channel_count]
        if self.padding is not None and not self.padding.all():
            values = values[~self.padding]
        return IntensityStats.from_values(values.reshape(-1, self._channel_count))

    def to_image(self, window: Window) -> Image.Image:
        """Applies `window`, the inversion and the orientation, and returns 8-bit RGB."""
        pixels, alpha = np.split(self.values, [self._channel_count], axis=2)
        if pixels.dtype != np.uint8 or window != _IDENTITY_WINDOW:
            pixels = apply_window(pixels, window)
        if self.is_inverted:
            pixels = 255 - pixels
        if self.padding is not None and self.is_padding_black:
            pixels = pixels * ~self.padding[..., None]
        if alpha.size:
            is_unsigned = alpha.dtype.kind == "u"
            max_alpha = np.iinfo(alpha.dtype).max if is_unsigned else max(alpha.max(), 1)
            pixels = np.dstack([pixels, apply_window(alpha, (0, max_alpha))])
        image = to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        if self.orientation != 1:
            image.getexif()[ExifTags.Base.Orientation] = self.orientation
            ImageOps.exif_transpose(image, in_place=True)
        return image


def get_encoding(values: np.ndarray, bit_depth: int | None) -> str:
    return "float" if values.dtype.kind == "f" else f"{bit_depth or 8 * values.itemsize}-bit"


def to_rgb(image: Image.Image) -> Image.Image:
    """Converts from any 8-bit mode, compositing transparent pixels over black."""
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

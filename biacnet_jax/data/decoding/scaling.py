"""Fits and selects the intensity range that maps a high-bit-depth image to 8 bits."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from biacnet_jax.data.decoding.windowing import Window

_PIXEL_TRIM_FRACTION = 0.001
_IMAGE_TRIM_FRACTION = 0.02
_MIN_TRIMMED_PIXEL_COUNT, _MAX_SAMPLE_COUNT = 64, 2**20
_MIN_TRIMMED_IMAGE_COUNT = 3


class IntensityRange(NamedTuple):
    encoding: str
    """Such as `12-bit`, `float` or `Hounsfield`. Values are comparable only within one encoding."""
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.10g} to {self.high:.10g} ({self.encoding})"


IntensityRanges = tuple[IntensityRange, ...]


class IntensityStats(NamedTuple):
    """The statistics of one image. `low` and `high` are its 0.1st and 99.9th percentiles."""

    minimum: float
    low: float
    high: float
    maximum: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Summarizes `values` of shape (pixel_count, channel_count), ignoring non-finite ones."""
        sample = values[:: len(values) // _MAX_SAMPLE_COUNT | 1].ravel()
        # Whole pixels are trimmed, since a hot pixel affects every channel.
        trim_count = math.ceil(sample.size / values.shape[1] * _PIXEL_TRIM_FRACTION)
        trim_count *= values.shape[1] * (len(values) >= _MIN_TRIMMED_PIXEL_COUNT)
        if values.dtype.kind == "f":
            values, sample = values[np.isfinite(values)], sample[np.isfinite(sample)]
        if not sample.size:
            return cls(0, 0, 0, 0)
        trim_count = min(trim_count, (sample.size - 1) // 2)
        indices = [trim_count, sample.size - 1 - trim_count]
        low, high = np.partition(sample, indices)[indices]
        return cls(*map(float, (values.min(), low, high, values.max())))

    @property
    def per_image_window(self) -> Window:
        """The minimum and maximum, or a percentile where outliers would take most gray levels."""
        span = self.high - self.low or math.inf
        return (
            self.minimum if self.low - self.minimum <= span else self.low,
            self.maximum if self.maximum - self.high <= span else self.high,
        )

    def is_incompatible_with(self, low: float, high: float) -> bool:
        """Returns whether a window clips most of the image's range, or leaves one gray level."""
        if self.low == self.high:
            return not low - (high - low) <= self.low <= high + (high - low)
        overlap = min(self.high, high) - max(self.low, low)
        return overlap < max((self.high - self.low) / 3, (high - low) / 255)


@dataclass(frozen=True)
class Scaling:
    """The settings that map high-bit-depth values to 8 bits."""

    window: Window | None = None
    """`data.window`, which overrides `ranges` and a DICOM file's own window."""
    ranges: IntensityRanges | None = ()
    """The ranges fitted on a training split. None for a model that was stored without them."""

    @property
    def is_legacy(self) -> bool:
        """Whether each image is min-max scaled, as in the training of a model without ranges."""
        return self.ranges is None

    def select_window(self, encoding: str, intensity_stats: IntensityStats) -> tuple[Window, str]:
        """Returns the window for an image that has none, and a warning or an empty string."""
        if self.ranges is None:
            return (intensity_stats.minimum, intensity_stats.maximum), ""
        if not self.ranges:
            return intensity_stats.per_image_window, ""
        image_range = IntensityRange(encoding, intensity_stats.low, intensity_stats.high)
        for fitted in self.ranges:
            if fitted.encoding == encoding:
                warning = f"its values, {image_range}, are clipped or flat in the range {fitted}"
                return fitted[1:], warning if intensity_stats.is_incompatible_with(
                    *fitted[1:]
                ) else ""
        for fitted in self.ranges:  # The same values, exported in another format or as an array.
            if _has_same_scale(image_range, fitted) and not intensity_stats.is_incompatible_with(
                *fitted[1:]
            ):
                return fitted[1:], ""
        warning = f"its values, {image_range}, match no training range, and are scaled per image"
        return intensity_stats.per_image_window, warning


def fit_intensity_ranges(
    encodings: np.ndarray,
    intensity_stats: np.ndarray,
    labels: np.ndarray,
    inherited: IntensityRanges,
) -> IntensityRanges:
    """Fits one range for each encoding, the most frequent first.

    Args:
        encodings: (N,) the encoding of each training image, empty if it needs no range.
        intensity_stats: (N, 4) the `IntensityStats` of each training image.
        labels: (N,) the class of each training image.
        inherited: The ranges of the pretrained weights. Each is kept if it fits the images.
    """
    previous, ranges = {x.encoding: x for x in inherited}, []
    names, counts = np.unique(encodings[encodings != ""], return_counts=True)
    for encoding in names[np.argsort(-counts, kind="stable")].tolist():
        rows = encodings == encoding
        low, high = _get_trimmed_bounds(intensity_stats[rows, 1:3], labels[rows])
        if low >= high:  # A constant background, with a signal in few pixels.
            low, high = _get_trimmed_bounds(intensity_stats[rows, ::3], labels[rows])
        fitted = IntensityRange(encoding, *_round_outward(low, high))
        candidate = previous.pop(encoding, fitted)
        ranges.append(candidate if _can_replace(candidate, fitted) else fitted)
    return (*ranges, *previous.values())


def _get_trimmed_bounds(bounds: np.ndarray, labels: np.ndarray) -> Window:
    """Returns the widest of the trimmed bounds of all images and of each class.

    Trimming per class keeps a rare class from being dropped as outliers.
    """
    subsets = [bounds[labels == label] for label in np.unique(labels)]
    lows, highs = [], []
    for subset in [bounds, *(x for x in subsets if len(x) >= _MIN_TRIMMED_IMAGE_COUNT)]:
        is_trimmed = len(subset) >= _MIN_TRIMMED_IMAGE_COUNT
        trim_count = math.ceil(len(subset) * _IMAGE_TRIM_FRACTION) * is_trimmed
        lows.append(np.sort(subset[:, 0])[trim_count])
        highs.append(np.sort(subset[:, 1])[-1 - trim_count])
    return float(min(lows)), float(max(highs))


def _round_outward(low: float, high: float) -> Window:
    """Rounds to 16 to 32 steps, so that most folds and seeds get the same range and cache entry."""
    step = 2.0 ** math.floor(math.log2((high - low or 1) / 16))
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return low, high if high > low else low + max(abs(low), 1)


def _can_replace(candidate: IntensityRange, fitted: IntensityRange) -> bool:
    span = candidate.high - candidate.low
    max_excess = max(candidate.low - fitted.low, fitted.high - candidate.high)
    return max_excess <= span / 16 and fitted.high - fitted.low >= span / 4


def _has_same_scale(image: IntensityRange, fitted: IntensityRange) -> bool:
    """Returns whether the image's magnitude is within two bits, a factor of 4, of the range's."""
    return 4 * max(-image.low, image.high) > max(-fitted.low, fitted.high)

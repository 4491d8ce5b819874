"""Normalizes and upsamples a raw map, and thresholds it to a region of interest (Section 3.5).

A `size` is (width, height), as in Pillow.
"""

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from biacnet_jax.data.preprocessing import FULL_CROP_BOX, CropBox

RawMap = Float[np.ndarray, "h w"]
Heatmap = Float[np.ndarray, "H W"]

# A range below this fraction of a map's maximum is rounding error.
_MIN_RELATIVE_RANGE = 1e-5


def is_empty(raw_map: RawMap) -> bool:
    """Returns whether `raw_map` is constant, up to rounding error."""
    return not np.ptp(raw_map) > _MIN_RELATIVE_RANGE * raw_map.max()


def compute_heatmap(
    raw_map: RawMap, size: tuple[int, int], crop_box: CropBox = FULL_CROP_BOX
) -> Heatmap:
    """Returns `raw_map`, min-max normalized and resized. An empty map gives zeros."""
    if is_empty(raw_map):
        return resize_heatmap(np.zeros_like(raw_map), size, crop_box)
    return resize_heatmap((raw_map - raw_map.min()) / np.ptp(raw_map), size, crop_box)


def resize_heatmap(values: RawMap, size: tuple[int, int], crop_box: CropBox) -> Heatmap:
    """Returns an array of `size` with `values` resized bilinearly to `crop_box`, and 0 outside."""
    left, top, right, bottom = _to_pixel_box(crop_box, size)
    source = Image.fromarray(values.astype(np.float32))
    resized = source.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    canvas = Image.new("F", size)
    canvas.paste(resized, (left, top))
    return np.asarray(canvas)


def threshold_heatmap(
    heatmap: Heatmap, percentile: float, crop_box: CropBox = FULL_CROP_BOX
) -> Bool[np.ndarray, "H W"]:
    """Returns the positive pixels at or above `percentile` of the pixels in `crop_box`."""
    left, top, right, bottom = _to_pixel_box(crop_box, heatmap.shape[::-1])
    cropped = heatmap[max(top, 0) : bottom, max(left, 0) : right]  # A padded box exceeds the image.
    return (heatmap >= np.percentile(cropped, percentile)) & (heatmap > 0)


def _to_pixel_box(crop_box: CropBox, size: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Returns (left, top, right, bottom), at least one pixel wide and high."""
    left, top, right, bottom = np.rint(np.multiply(crop_box, size * 2)).astype(int).tolist()
    return min(left, right - 1), min(top, bottom - 1), right, bottom

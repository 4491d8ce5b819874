"""Metrics of how well a heatmap localizes the lesion in a mask."""

import numpy as np

from biacnet_jax.data.preprocessing import FULL_CROP_BOX, CropBox
from biacnet_jax.explainability.masks import Mask
from biacnet_jax.explainability.postprocessing import Heatmap, threshold_heatmap

LOCALIZATION_METRICS = ("pointing", "iou", "heat_inside")
"""Columns of `explanations.csv`, and keys in `summary.json`."""

# Any heatmap scores well on a fuller mask, which usually is a photograph with a mask's name.
_MAX_MASK_FRACTION = 0.995


def is_blank_mask(mask: Mask) -> bool:
    """Returns whether `mask` marks nothing, or nearly everything."""
    return not 0 < mask.mean() < _MAX_MASK_FRACTION


def compute_localization_metrics(
    heatmap: Heatmap, mask: Mask, percentile: float, crop_box: CropBox = FULL_CROP_BOX
) -> dict[str, float]:
    """Returns the `LOCALIZATION_METRICS` of one image. An empty heatmap scores 0 on each."""
    if not heatmap.any():
        return dict.fromkeys(LOCALIZATION_METRICS, 0.0)
    region = threshold_heatmap(heatmap, percentile, crop_box)
    return {
        # If several pixels share the maximum, more than half of them must lie in the mask.
        "pointing": float(mask[heatmap == heatmap.max()].mean() > 0.5),
        "iou": float(np.count_nonzero(region & mask) / np.count_nonzero(region | mask)),
        "heat_inside": float(heatmap[mask].sum() / heatmap.sum()),
    }

"""Baseline maps that do not depend on the image.

Lesions tend to lie in the center, so a centered blob is a strong baseline.
"""

import numpy as np

from biacnet_jax.explainability.postprocessing import RawMap

MAP_TITLES = {"heat_map": "Heatmap", "centre": "Centered blob", "random": "Random map"}
"""The display title of each map, by its key in `summary.json`."""

_BLOB_GRID_SIZE = 65
_BLOB_SIGMA = 0.25  # As a fraction of the image size.


def add_baseline_maps(raw_map: RawMap, seed: int) -> dict[str, RawMap]:
    """Returns `raw_map`, a Gaussian blob, and uniform noise of `raw_map`'s shape."""
    gaussian = np.exp(-0.5 * (np.linspace(-0.5, 0.5, _BLOB_GRID_SIZE) / _BLOB_SIGMA) ** 2)
    noise = np.random.default_rng(seed).random(raw_map.shape)
    return dict(zip(MAP_TITLES, (raw_map, np.outer(gaussian, gaussian), noise), strict=True))

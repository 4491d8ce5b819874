"""Deletion curves: the class probability as the most salient pixels are removed.

The more faithful a heatmap is, the faster the probability falls.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from biacnet_jax.explainability.baselines import MAP_TITLES, add_baseline_maps
from biacnet_jax.explainability.postprocessing import RawMap, compute_heatmap
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.console import create_progress_bar

DELETION_FRACTIONS = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)


class DeletionSample(NamedTuple):
    """A preprocessed image, its raw map, and the class that the map explains."""

    pixels: UInt8[np.ndarray, "S S 3"]
    raw_map: RawMap
    target_index: int
    seed: int
    """Seeds the random baseline and the order of equally salient pixels."""


def compute_deletion_curves(
    predict_pixels: Callable[[Iterable[np.ndarray]], Predictions], samples: Sequence[DeletionSample]
) -> Float[np.ndarray, "N M F"]:
    """Returns the target's probability by sample, map in `MAP_TITLES`, and deleted fraction."""
    sample_count, map_count = len(samples), len(MAP_TITLES)
    images_per_sample = 2 + map_count * (len(DELETION_FRACTIONS) - 2)
    images = (
        image
        for sample in create_progress_bar("Deleting", iterable=samples)
        for image in _generate_perturbed_images(sample)
    )
    probabilities = predict_pixels(images).probabilities
    target_indices = np.repeat([sample.target_index for sample in samples], images_per_sample)
    probabilities = probabilities[np.arange(len(probabilities)), target_indices]
    probabilities = probabilities.reshape(sample_count, images_per_sample)
    intact, blank = (probabilities[:, None, [index]].repeat(map_count, 1) for index in (0, 1))
    intermediate = probabilities[:, 2:].reshape(sample_count, map_count, -1)
    return np.concatenate([intact, intermediate, blank], -1)


def _generate_perturbed_images(sample: DeletionSample) -> Iterator[np.ndarray]:
    """Yields the two endpoints, which all curves share, and then each map's intermediate images."""
    pixels, image_size = sample.pixels, len(sample.pixels)
    mean_color = pixels.mean((0, 1)).round().astype(np.uint8)
    yield pixels
    yield np.broadcast_to(mean_color, pixels.shape)
    tie_breaker = np.random.default_rng(sample.seed).permutation(image_size**2)
    for raw_map in add_baseline_maps(sample.raw_map, sample.seed).values():
        heatmap = compute_heatmap(raw_map, (image_size, image_size))
        deletion_order = np.lexsort((tie_breaker, -heatmap.ravel()))
        for fraction in DELETION_FRACTIONS[1:-1]:
            perturbed = pixels.reshape(-1, 3).copy()
            perturbed[deletion_order[: round(fraction * len(deletion_order))]] = mean_color
            yield perturbed.reshape(pixels.shape)

"""Heatmaps, together with the predictions that they explain."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, UInt8

from biacnet_jax.data.preprocessing import CropBox
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.explainability.postprocessing import (
    Heatmap,
    compute_heatmap,
    is_empty,
    threshold_heatmap,
)
from biacnet_jax.tasks.predictions import Predictions


@dataclass(frozen=True)
class Explanations(Predictions):
    """The result of `Classifier.explain`: `Predictions` with a heatmap for each of N images.

    S is the model's image size, and (h, w) is the resolution of its feature map.

    Attributes:
        saliency_method: The layer and the method that produced the maps.
        targets: The name of the class that each map explains.
        percentile: The percentile of a heatmap at which its region of interest starts.
        inputs: The preprocessed images, before normalization.
        original_sizes: The width and height of each image before preprocessing.
        crop_boxes: The part of each original image that its input covers, as fractions
            (left, top, right, bottom).
        raw_maps: The maps before normalization and upsampling.
        gates: The gate's mean over the channels, where 1 selects the global stream and 0 the local
            stream. None if the model has no gate.
    """

    saliency_method: SaliencyMethod
    targets: list[str]
    percentile: float
    inputs: UInt8[np.ndarray, "N S S 3"]
    original_sizes: list[tuple[int, int]]
    crop_boxes: list[CropBox]
    raw_maps: Float[np.ndarray, "N h w"]
    gates: Float[np.ndarray, "N h w"] | None

    @property
    def empty(self) -> Bool[np.ndarray, " N"]:
        """Whether each map is constant. Its heatmap is then zero, and it has no region."""
        return np.array([is_empty(raw_map) for raw_map in self.raw_maps])

    @cached_property
    def heat_maps(self) -> Float[np.ndarray, "N S S"]:
        """The heatmaps in [0, 1], aligned with `inputs`."""
        size = (self.inputs.shape[1],) * 2
        return np.stack([compute_heatmap(raw_map, size) for raw_map in self.raw_maps])

    @cached_property
    def regions(self) -> Bool[np.ndarray, "N S S"]:
        """The regions of interest, aligned with `inputs`."""
        return np.stack([threshold_heatmap(heatmap, self.percentile) for heatmap in self.heat_maps])

    def on_original(self, index: int, size: tuple[int, int] | None = None) -> Heatmap:
        """Returns one heatmap, aligned with its whole original image.

        Args:
            index: The index of the image.
            size: The width and height of the result. By default, those of the original image.

        Returns:
            An array of shape (height, width) in [0, 1], which is zero outside a center crop.
        """
        size = size or self.original_sizes[index]
        return compute_heatmap(self.raw_maps[index], size, self.crop_boxes[index])

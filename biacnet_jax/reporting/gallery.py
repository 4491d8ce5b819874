"""Selects the example images of a report, and renders them with their heatmaps."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from biacnet_jax.config import ExplainConfig
from biacnet_jax.data.examples import Example
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.explanations import Explanations
from biacnet_jax.reporting.panels import (
    ImagePreview,
    render_panel_row,
    render_panels,
    save_panel_rows,
)
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.utils.parallel import map_in_threads

ExplainPixels = Callable[
    [Sequence[np.ndarray], Sequence[tuple[int, int]], ExplainConfig], Explanations
]
"""Computes the heatmaps of preprocessed images, given their original (width, height)."""

_MAX_CARD_COUNT = 8
_ROWS_PER_FILE = 8


class Card(NamedTuple):
    """One example image in the HTML report."""

    path: str
    label: str
    prediction: str
    confidence: float
    is_heatmap_empty: bool
    image_url: str
    overlay_url: str


@dataclass(frozen=True)
class Gallery:
    """The example images of a report.

    `error_indices` and `sample_indices` index `labeled` and `examples`. `thumbnails` and
    `explanations` hold the errors first, then the samples.
    """

    labeled: LabeledPredictions
    examples: Sequence[Example]
    error_indices: list[int]
    sample_indices: list[int]
    thumbnails: Sequence[Image.Image]
    explanations: Explanations

    def build_cards(self) -> tuple[list[Card], list[Card]]:
        """Returns the cards of the errors, and those of the first samples."""
        example_indices = self.error_indices + self.sample_indices[:_MAX_CARD_COUNT]
        cards = [self._build_card(*indices) for indices in enumerate(example_indices)]
        return cards[: len(self.error_indices)], cards[len(self.error_indices) :]

    def save_samples(self, output_directory: Path) -> None:
        """Writes the samples' panels to `gradcam.png`, continued in `gradcam-2.png` and so on."""
        rows = []
        for gallery_index, example_index in enumerate(self.sample_indices, len(self.error_indices)):
            example, thumbnail = self.examples[example_index], self.thumbnails[gallery_index]
            caption = f"{example.path}, ground truth: {example.label}"
            rows.append(render_panel_row(self.explanations, gallery_index, thumbnail, caption))
        for file_number, start in enumerate(range(0, len(rows), _ROWS_PER_FILE), 1):
            file_name = f"gradcam-{file_number}.png" if file_number > 1 else "gradcam.png"
            save_panel_rows(output_directory / file_name, rows[start : start + _ROWS_PER_FILE])

    def _build_card(self, gallery_index: int, example_index: int) -> Card:
        panels = render_panels(self.explanations, gallery_index, self.thumbnails[gallery_index])
        return Card(
            path=self.examples[example_index].path,
            label=self.examples[example_index].label,
            prediction=self.labeled.classes[self.labeled.y_pred[example_index]],
            confidence=self.labeled.predictions.confidences[example_index],
            is_heatmap_empty=self.explanations.empty[gallery_index],
            image_url=_to_data_url(panels["Input"]),
            overlay_url=_to_data_url(panels["Overlay"]),
        )


def build_gallery(
    labeled: LabeledPredictions,
    examples: Sequence[Example],
    config: ExplainConfig,
    preprocessing: Preprocessing,
    explain_pixels: ExplainPixels,
) -> Gallery:
    """Selects and explains up to `config.images` errors and as many samples."""
    error_indices = _rank_errors(labeled)[: min(config.images, _MAX_CARD_COUNT)]
    sample_indices = _interleave_classes(labeled.y_true)[: config.images]
    read_preview = partial(ImagePreview.from_image, preprocessing=preprocessing)
    files = [examples[index].file for index in error_indices + sample_indices]
    pixels, original_sizes, thumbnails = zip(*map_in_threads(read_preview, files), strict=True)
    explanations = explain_pixels(pixels, original_sizes, config)
    return Gallery(labeled, examples, error_indices, sample_indices, thumbnails, explanations)


def _rank_errors(labeled: LabeledPredictions) -> list[int]:
    """Returns the misclassified images by descending confidence, at most one per group."""
    errors = np.flatnonzero(labeled.y_pred != labeled.y_true)
    errors = errors[np.argsort(-labeled.predictions.confidences[errors], kind="stable")]
    _, first_of_group = np.unique(labeled.group_indices[errors], return_index=True)
    return errors[np.sort(first_of_group)].tolist()


def _interleave_classes(y_true: np.ndarray) -> list[int]:
    """Returns all indices in round-robin order of their classes, regardless of the predictions."""
    by_class = [np.flatnonzero(y_true == label).tolist() for label in np.unique(y_true)]
    return [index for indices in zip_longest(*by_class) for index in indices if index is not None]


def _to_data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

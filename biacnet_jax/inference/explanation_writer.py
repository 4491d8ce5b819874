"""Writes the output directory of `explain`, one chunk of images at a time."""

import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from biacnet_jax.data.examples import Example
from biacnet_jax.data.listing import FileEntry, strip_image_suffix
from biacnet_jax.explainability.baselines import MAP_TITLES, add_baseline_maps
from biacnet_jax.explainability.deletion import (
    DELETION_FRACTIONS,
    DeletionSample,
    compute_deletion_curves,
)
from biacnet_jax.explainability.explanations import Explanations
from biacnet_jax.explainability.localization import (
    LOCALIZATION_METRICS,
    compute_localization_metrics,
    is_blank_mask,
)
from biacnet_jax.explainability.masks import Mask, read_masks
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.explainability.postprocessing import compute_heatmap
from biacnet_jax.explainability.summary import (
    ImageMetrics,
    aggregate_deletion_curves,
    aggregate_metrics,
)
from biacnet_jax.inference.predictor import Predictor
from biacnet_jax.output_directories import EXPLAIN, mark_directory
from biacnet_jax.reporting.charts import plot_deletion_curves
from biacnet_jax.reporting.panels import ImagePreview, render_panel_row, save_panel_rows
from biacnet_jax.utils.csv_files import Row, write_csv
from biacnet_jax.utils.files import write_atomically, write_json
from biacnet_jax.utils.parallel import map_in_threads
from biacnet_jax.utils.plotting import save_figure, use_plot_style

_COLUMNS = ("path", "figure", "prediction", "class", "probability", "empty")


class ExplanationInput(NamedTuple):
    """A decoded image, and the union of its masks if it has any."""

    path: str
    preview: ImagePreview
    mask: Mask | None


class ExplanationWriter:
    """Writes each image's figure and maps at once, and accumulates what the summary needs.

    Args:
        predictor: Provides the preprocessing, and the predictions of the deletion curves.
        output_directory: It is created with the first chunk.
        examples: All images, with the groups that the confidence intervals resample.
        mask_files: The masks of each image that has any, by the image's path.
        deletion_paths: The images for which deletion curves are computed.
    """

    def __init__(
        self,
        predictor: Predictor,
        output_directory: Path,
        examples: Sequence[Example],
        mask_files: Mapping[str, Sequence[FileEntry]],
        deletion_paths: Set[str],
    ) -> None:
        self._predictor = predictor
        self._directory = output_directory
        self._mask_files = mask_files
        self._deletion_paths = deletion_paths
        self._output_names = _get_output_names([example.path for example in examples])
        self._groups = {example.path: example.group for example in examples}
        self._metric_columns = LOCALIZATION_METRICS if mask_files else ()

        self._rows: list[Row] = []
        self._empty_map_count = 0
        self._blank_mask_count = 0
        self._localization: dict[str, ImageMetrics] = {}
        self._deletion_samples: dict[str, DeletionSample] = {}

    def read_input(self, file: FileEntry) -> ExplanationInput:
        preview = ImagePreview.from_image(file, self._predictor.preprocessing)
        mask_files = self._mask_files.get(file.path)
        mask = read_masks(mask_files, preview.original_size) if mask_files else None
        return ExplanationInput(file.path, preview, mask)

    def write_chunk(self, inputs: Sequence[ExplanationInput], explanations: Explanations) -> None:
        mark_directory(self._directory, EXPLAIN)
        process_image = partial(self._process_image, inputs, explanations)
        results = map_in_threads(process_image, range(len(inputs)))
        labels, probabilities = explanations.labels, explanations.probabilities
        is_empty = explanations.empty
        self._empty_map_count += int(is_empty.sum())
        for index, ((path, preview, mask), metrics) in enumerate(zip(inputs, results, strict=True)):
            name, target = self._output_names[path], explanations.targets[index]
            target_index = explanations.classes.index(target)
            heatmap_metrics = metrics["heat_map"] if metrics else {}
            self._rows.append(
                [
                    path,
                    f"{name}.png",
                    labels[index],
                    target,
                    f"{probabilities[index, target_index]:.8f}",
                    "true" if is_empty[index] else "false",
                    *(heatmap_metrics.get(column) for column in self._metric_columns),
                ]
            )
            if metrics:
                self._localization[path] = metrics
            elif mask is not None:
                self._blank_mask_count += 1
            if path in self._deletion_paths:
                self._deletion_samples[path] = DeletionSample(
                    preview.pixels, explanations.raw_maps[index], target_index, _get_seed(name)
                )

    def write_summary(self, method: SaliencyMethod, percentile: float) -> dict[str, Any]:
        """Writes `explanations.csv`, the deletion curves, and `summary.json`, which it returns."""
        write_csv(self._directory / "explanations.csv", _COLUMNS + self._metric_columns, self._rows)
        summary: dict[str, Any] = {
            "map": str(method),
            "layer": method.layer,
            "method": method.method,
            "percentile": percentile,
            "images": len(self._rows),
            "empty": self._empty_map_count,
        }
        if self._mask_files:
            summary["blank_masks"] = self._blank_mask_count
        if self._localization:
            groups = [self._groups[path] for path in self._localization]
            summary["localisation"] = aggregate_metrics(list(self._localization.values()), groups)
        if self._deletion_samples:
            samples = list(self._deletion_samples.values())
            curves = compute_deletion_curves(self._predictor.predict_pixels, samples)
            groups = [self._groups[path] for path in self._deletion_samples]
            summary["deletion"] = aggregate_deletion_curves(curves, groups)
            self._write_deletion_figure(summary["deletion"]["curves"])
        write_json(self._directory / "summary.json", summary)
        return summary

    def _process_image(
        self, inputs: Sequence[ExplanationInput], explanations: Explanations, index: int
    ) -> ImageMetrics | None:
        """Writes one image's files, and returns its localization metrics if its mask is usable."""
        path, preview, mask = inputs[index]
        name = self._output_names[path]
        panel_row = render_panel_row(explanations, index, preview.thumbnail, path)
        save_panel_rows(self._directory / f"{name}.png", [panel_row])
        for subdirectory, maps in (("maps", explanations.raw_maps), ("gates", explanations.gates)):
            if maps is not None:
                with write_atomically(self._directory / subdirectory / f"{name}.npy") as file:
                    np.save(file, maps[index])
        if mask is None or is_blank_mask(mask):
            return None
        mask_size, crop_box = (mask.shape[1], mask.shape[0]), explanations.crop_boxes[index]
        raw_maps = add_baseline_maps(explanations.raw_maps[index], _get_seed(name))
        metrics = {}
        for key, raw_map in raw_maps.items():
            heatmap = compute_heatmap(raw_map, mask_size, crop_box)
            percentile = explanations.percentile
            metrics[key] = compute_localization_metrics(heatmap, mask, percentile, crop_box)
        return metrics

    def _write_deletion_figure(self, curves: Mapping[str, list[float]]) -> None:
        titled_curves = {MAP_TITLES[key]: curve for key, curve in curves.items()}
        with use_plot_style():
            figure = plot_deletion_curves(DELETION_FRACTIONS, titled_curves)
            save_figure(self._directory / "deletion", figure, ("svg", "pdf"))


def _get_output_names(paths: Sequence[str]) -> dict[str, str]:
    """Returns each path relative to the common directory, without its suffix if that is unique."""
    absolute_paths = [os.path.abspath(path) for path in paths]  # noqa: PTH100
    root = os.path.commonpath([Path(path).parent for path in absolute_paths])
    names = [os.path.relpath(path, root) for path in absolute_paths]
    counts = Counter(x.casefold() for name in names for x in {name, strip_image_suffix(name)})
    stems = map(strip_image_suffix, names)
    return {
        path: stem if counts[stem.casefold()] == 1 else name
        for path, name, stem in zip(paths, names, stems, strict=True)
    }


def _get_seed(output_name: str) -> int:
    return zlib.crc32(os.fsencode(output_name))

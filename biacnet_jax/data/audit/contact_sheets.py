"""Contact sheets: sample images of each class, preprocessed and augmented."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from einops import rearrange
from matplotlib.figure import Figure

from biacnet_jax.config.resolved import ResolvedAugmentConfig
from biacnet_jax.data.augment.pipeline import augment_images
from biacnet_jax.data.cache import resize_for_cache
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.decoding.images import read_image
from biacnet_jax.utils.parallel import map_in_threads
from biacnet_jax.utils.plotting import save_figure, to_printable, use_plot_style

_COLUMN_COUNT, _COLUMN_WIDTH_INCHES = 8, 1.5


def save_contact_sheets(
    output_directory: Path, dataset: DatasetIndex, image_size: int, augment: ResolvedAugmentConfig
) -> None:
    """Saves one PNG file per class. It shows training images, so that it may guide tuning."""
    preprocessing = replace(dataset.preprocessing, image_size=image_size)
    rows_by_label = defaultdict(list)
    for row, example in enumerate(dataset.examples):
        if example.split in ("train", None):
            rows_by_label[example.label].append(row)

    def load_resized(row: int) -> tuple[np.ndarray, np.ndarray]:
        image = read_image(dataset.examples[row].file, preprocessing.scaling)
        return resize_for_cache(image, preprocessing)

    @jax.jit
    def augment_for_display(seed: int, pixels: jax.Array, shapes: jax.Array) -> jax.Array:
        images = augment_images(jax.random.key(seed), pixels, shapes, augment, preprocessing)
        return images * np.array(preprocessing.std) + np.array(preprocessing.mean)

    for class_number, (label, rows) in enumerate(sorted(rows_by_label.items()), 1):
        sample_rows = rows[:: max(len(rows) // _COLUMN_COUNT, 1)][:_COLUMN_COUNT]
        padded_rows = np.resize(sample_rows, _COLUMN_COUNT)  # A fixed shape compiles only once.
        resized = map_in_threads(load_resized, padded_rows)
        eval_images, train_images = map(np.stack, zip(*resized, strict=True))
        strips = {"preprocessed": eval_images / 255}
        if augment.enabled:
            shapes = dataset.cache.original_shapes[padded_rows]
            strips["augmented"] = augment_for_display(class_number, train_images, shapes)
        safe_label = re.sub(r"[^\w-]+", "_", label)[:40]
        path_stem = output_directory / f"{class_number:03}-{safe_label}"
        _save_contact_sheet(path_stem, label, strips, len(sample_rows))


@use_plot_style()
def _save_contact_sheet(
    path_stem: Path, label: str, strips: dict[str, np.ndarray], image_count: int
) -> None:
    """Draws the first `image_count` images of each strip in one row."""
    figure = Figure(
        figsize=(_COLUMN_COUNT * _COLUMN_WIDTH_INCHES, len(strips) * (_COLUMN_WIDTH_INCHES + 0.3))
    )
    for index, (title, images) in enumerate(strips.items()):
        height = 1 / len(strips)
        axis = figure.add_axes((0.005, 1 - (index + 1) * height + 0.01, 0.99, 0.82 * height))
        padded = np.pad(
            np.clip(images[:image_count], 0, 1), ((0,), (0,), (2,), (0,)), constant_values=1
        )
        axis.imshow(rearrange(padded, "N H W C -> H (N W) C"))
        axis.set_anchor("W")
        axis.set_axis_off()
        axis.text(0, 1.04, to_printable(f"{label}: {title}"), transform=axis.transAxes, size=10)
    save_figure(path_stem, figure, ["png"], dpi=120)

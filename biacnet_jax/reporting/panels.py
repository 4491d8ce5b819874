"""Renders the paper's four explanation panels and the fusion gate over the original image."""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import matplotlib
import numpy as np
from imagecodecs import PNG, png_encode
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from biacnet_jax.data.decoding.images import ImageLike, read_image
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.explanations import Explanations
from biacnet_jax.explainability.postprocessing import resize_heatmap, threshold_heatmap
from biacnet_jax.utils.files import write_atomically
from biacnet_jax.utils.plotting import to_printable

# The layout, in pixels.
_THUMBNAIL_SIZE, _MIN_COLUMN_WIDTH, _MARGIN = 320, 220, 8
_FONT_SIZE, _LINE_HEIGHT, _CHARACTER_WIDTH = 13, 24, 8
_HEATMAP_PALETTE, _GATE_PALETTE = (
    matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3] for name in ("inferno", "PuOr")
)
_OUTSIDE_CROP_GRAY = 128
_font_lock = threading.Lock()  # FreeType faces are not thread-safe.


class ImagePreview(NamedTuple):
    """What a figure needs of an image, which may be too large to keep in memory."""

    pixels: UInt8[np.ndarray, "S S 3"]
    """The network's input, before normalization."""
    original_size: tuple[int, int]
    thumbnail: Image.Image
    """The whole image, at the size of a panel."""

    @classmethod
    def from_image(cls, image: ImageLike, preprocessing: Preprocessing) -> Self:
        original = read_image(image, preprocessing.scaling)
        width, height = (
            max(round(length * _THUMBNAIL_SIZE / max(original.size)), 1) for length in original.size
        )
        thumbnail = original.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)
        return cls(preprocessing.resize_image(original), original.size, thumbnail)


def render_panels(
    explanations: Explanations, index: int, thumbnail: Image.Image
) -> dict[str, Image.Image]:
    """Returns the panels of image `index`, by title.

    The area outside a center crop is gray in the heatmap and the gate, and unchanged in the
    overlay.
    """
    pixels, crop_box = np.asarray(thumbnail), explanations.crop_boxes[index]
    heatmap = explanations.on_original(index, thumbnail.size)
    is_in_crop = np.dstack([resize_heatmap(np.ones((1, 1)), thumbnail.size, crop_box) > 0] * 3)
    region_mask = threshold_heatmap(heatmap, explanations.percentile, crop_box)
    colors = _apply_colormap(heatmap, _HEATMAP_PALETTE)
    panels = {
        "Input": pixels,
        explanations.saliency_method.title: np.where(is_in_crop, colors, _OUTSIDE_CROP_GRAY),
        "Region of interest": pixels * region_mask[..., None],
        "Overlay": np.where(is_in_crop & heatmap.any(), pixels // 2 + colors // 2, pixels),
    }
    if explanations.gates is not None:
        gate = explanations.gates[index]
        # Gate values stay close to 0.5, so the color scale is stretched to their range.
        stretched = 0.5 + (gate - 0.5) / (2 * max(abs(gate - 0.5).max(), 0.01))
        colors = _apply_colormap(resize_heatmap(stretched, thumbnail.size, crop_box), _GATE_PALETTE)
        title = f"Gate {gate.min():.2f}–{gate.max():.2f}, purple: global"
        panels[title] = np.where(is_in_crop, colors, _OUTSIDE_CROP_GRAY)
    return {title: Image.fromarray(panel.astype(np.uint8)) for title, panel in panels.items()}


def render_panel_row(
    explanations: Explanations, index: int, thumbnail: Image.Image, caption: str
) -> Image.Image:
    """Returns the titled panels of image `index` in a row, above `caption` and the prediction."""
    panels = render_panels(explanations, index, thumbnail)
    column_width = max(thumbnail.width, _MIN_COLUMN_WIDTH) + _MARGIN
    size = len(panels) * column_width + _MARGIN, thumbnail.height + 3 * _LINE_HEIGHT + 2 * _MARGIN
    canvas = Image.new("RGB", size, "white")
    texts = []
    for column, (title, panel) in enumerate(panels.items()):
        left = _MARGIN + column * column_width
        canvas.paste(panel, (left, _MARGIN + _LINE_HEIGHT))
        texts.append(((left, _MARGIN), title))
    for line_number, text in enumerate((caption, describe_prediction(explanations, index)), 1):
        top = 2 * _MARGIN + thumbnail.height + line_number * _LINE_HEIGHT
        texts.append(((_MARGIN, top), to_printable(text, canvas.width // _CHARACTER_WIDTH)))
    with _font_lock:
        for position, text in texts:
            ImageDraw.Draw(canvas).text(position, text, "black", _load_font())
    return canvas


def describe_prediction(explanations: Explanations, index: int) -> str:
    label, target = explanations.labels[index], explanations.targets[index]
    probabilities = dict(zip(explanations.classes, explanations.probabilities[index], strict=True))
    text = f"Predicted: {label} ({probabilities[label]:.2f})"
    if target != label:
        text += f"; the heatmap is for {target} ({probabilities[target]:.2f})"
    if explanations.empty[index]:
        text += "; the heatmap is empty"
    return text


def save_panel_rows(path: Path, rows: Sequence[Image.Image]) -> None:
    """Stacks `rows` vertically, and writes them as one PNG file."""
    *tops, height = np.cumsum([0, *(row.height for row in rows)]).tolist()
    canvas = Image.new("RGB", (max(row.width for row in rows), height), "white")
    for top, row in zip(tops, rows, strict=True):
        canvas.paste(row, (0, top))
    # Pillow's encoder tries every filter on every scanline, which takes four times as long.
    content = png_encode(np.asarray(canvas), 1, filter=PNG.FILTER.UP, strategy=PNG.STRATEGY.RLE)
    with write_atomically(path) as file:
        file.write(content)


def _apply_colormap(values: np.ndarray, palette: np.ndarray) -> np.ndarray:
    return palette.take(np.rint(255 * values).astype(np.uint8), axis=0)


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(path, _FONT_SIZE)

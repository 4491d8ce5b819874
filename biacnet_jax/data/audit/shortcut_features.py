"""Properties of an image file that come from its acquisition rather than from anatomy."""

import io
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped, UInt8
from PIL import Image

from biacnet_jax.data.decoding.decoder_settings import use_decoder_settings

_SEGMENT_NAMES = tuple(
    f"the {part} of the {edge} edge"
    for edges, parts in (
        (("top", "bottom"), ("left", "middle", "right")),
        (("left", "right"), ("top", "middle", "bottom")),
    )
    for edge in edges
    for part in parts
)
_BORDER_FRACTION = 1 / 16
ACQUISITION_DTYPE = np.dtype(
    [("border", np.uint8, (len(_SEGMENT_NAMES), 3)), ("jpeg_step", np.float32)]
)


class ShortcutFeatures(NamedTuple):
    numeric: Float[np.ndarray, "N D"]
    categorical: dict[str, Shaped[np.ndarray, " N"]]
    """Each column of strings, keyed by a format string that describes one of its values."""


def measure_acquisition(image: Image.Image, content: bytes) -> tuple[np.ndarray, float]:
    """Returns an `ACQUISITION_DTYPE` record: the border colors and the JPEG quantization step."""
    width, height = image.size
    x, y = width * _BORDER_FRACTION, height * _BORDER_FRACTION
    strips = [
        ((3, 1), (0, 0, width, y)),
        ((3, 1), (0, height - y, width, height)),
        ((1, 3), (0, 0, x, height)),
        ((1, 3), (width - x, 0, width, height)),
    ]
    pixels = b"".join(image.resize(n, Image.Resampling.BOX, box).tobytes() for n, box in strips)
    return np.frombuffer(pixels, np.uint8).reshape(-1, 3), _read_jpeg_step(content)


def _read_jpeg_step(content: bytes) -> float:
    """Returns the mean of the luminance quantization table, or 0 if there is none."""
    with use_decoder_settings(), suppress(OSError, ValueError):
        tables = getattr(Image.open(io.BytesIO(content), formats=["JPEG"]), "quantization", {})
        return sum(tables[min(tables)]) / 64
    return 0


def extract_features(image_metadata: np.ndarray) -> dict[str, ShortcutFeatures]:
    """Returns the features of each source, from `IMAGE_METADATA_DTYPE` records."""
    heights, widths = image_metadata["shape"].T
    sizes = np.array([f"{width}×{height}" for height, width in image_metadata["shape"].tolist()])
    steps, border = (
        image_metadata["acquisition"]["jpeg_step"],
        image_metadata["acquisition"]["border"],
    )
    formats = np.array(
        [
            format_name + f", quantization step {step:.1f}" * (step > 0)
            for format_name, step in zip(
                image_metadata["format"].astype(str).tolist(), steps.tolist(), strict=True
            )
        ]
    )
    red, green, blue = np.moveaxis(border.astype(np.float32), -1, 0)
    templates = (f"{{}} at {name}" for name in _SEGMENT_NAMES)
    return {
        "size": ShortcutFeatures(
            np.stack([heights, widths, widths / heights], axis=1), {"{} pixels": sizes}
        ),
        "format": ShortcutFeatures(steps[:, None], {"{}": formats}),
        "border": ShortcutFeatures(
            np.hstack([red + green + blue, red - green, blue - green]),
            dict(zip(templates, _get_color_names(border).T, strict=True)),
        ),
    }


def _get_color_names(colors: UInt8[np.ndarray, "N S 3"]) -> Shaped[np.ndarray, "N S"]:
    brightness, chroma = colors.max(-1), np.ptp(colors, axis=-1)
    hues = np.array(["red", "green", "blue"])[colors.argmax(-1)]
    return np.select(
        [brightness < 24, chroma >= 16, brightness > 230], ["black", hues, "white"], "gray"
    )

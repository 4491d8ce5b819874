"""The per-image metadata that is collected during decoding, and cached with the pixels."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from biacnet_jax.data.audit.shortcut_features import ACQUISITION_DTYPE, measure_acquisition
from biacnet_jax.data.decoding.images import (
    GRAYSCALE_SUFFIX,
    decode_image,
    log_range_warning,
    read_bytes,
)
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.duplicates import FINGERPRINT_DTYPE, compute_fingerprint
from biacnet_jax.data.listing import FileEntry

# No field depends on a fitted intensity range, so the records stay valid when it changes.
IMAGE_METADATA_DTYPE = np.dtype(
    [
        ("sha256", "S64"),
        ("shape", np.int32, 2),  # The height and width.
        ("format", "S32"),  # See `DecodeResult.format_name`.
        ("identifiers", "S16", 2),  # See `DicomImage.identifiers`.
        ("is_gray", bool),
        ("encoding", "S16"),  # Empty unless the image needs an intensity range.
        ("intensity_stats", np.float64, 4),
        ("fingerprint", FINGERPRINT_DTYPE),
        ("acquisition", ACQUISITION_DTYPE),
    ]
)
_MAX_GRAY_CHROMA, _MIN_GRAY_FRACTION = 8, 0.9


class DecodedImage(NamedTuple):
    image: Image.Image
    metadata: np.ndarray
    """A scalar of `IMAGE_METADATA_DTYPE`."""


def read_image_with_metadata(file: FileEntry, scaling: Scaling, warn: bool = True) -> DecodedImage:
    """Decodes `file`. If `warn`, logs a warning when its values do not fit `scaling.ranges`."""
    content = read_bytes(file)
    image, format_name, identifiers, raster, warning = decode_image(content, file.path, scaling)
    if warn:
        log_range_warning(file.path, warning)
    reference_image = image
    if raster and scaling.ranges:
        reference_image = raster.to_image(raster.intensity_stats.per_image_window)
    record = (
        hashlib.sha256(content).hexdigest(),
        image.size[::-1],
        format_name,
        identifiers,
        format_name.endswith(GRAYSCALE_SUFFIX) or _is_gray(reference_image),
        raster.encoding if raster else "",
        raster.intensity_stats if raster else 0,
        compute_fingerprint(reference_image),
        measure_acquisition(reference_image, content),
    )
    return DecodedImage(image, np.array(record, IMAGE_METADATA_DTYPE))


def is_radiograph_data(image_metadata: np.ndarray) -> bool:
    """Returns whether any image is DICOM, or at least half of the images are grayscale."""
    has_dicom = np.strings.startswith(image_metadata["format"], b"DICOM").any()
    return bool(has_dicom or 2 * image_metadata["is_gray"].sum() >= len(image_metadata))


def _is_gray(image: Image.Image) -> bool:
    """Returns whether an RGB image is gray, apart from JPEG chroma noise and annotations."""
    sample = image.resize((16, 16), Image.Resampling.NEAREST).tobytes()
    channels = np.frombuffer(sample, np.uint8).reshape(-1, 3).T.copy()
    gray_count = np.count_nonzero(channels.max(0) - channels.min(0) <= _MAX_GRAY_CHROMA)
    return bool(gray_count >= _MIN_GRAY_FRACTION * channels.shape[1])

"""Decodes DICOM images, with the grayscale transformations that a viewer applies."""

import hashlib
import io
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import pixels

from biacnet_jax.data.decoding.dicom_codecs import decode_pixel_data
from biacnet_jax.data.decoding.dicom_luts import apply_modality_lut, apply_palette, apply_voi_lut
from biacnet_jax.data.decoding.limits import check_image_limits
from biacnet_jax.data.decoding.raster import Raster, get_encoding
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.decoding.windowing import Window
from biacnet_jax.data.placeholders import is_dicom_placeholder

_EXTREME_VALUE = 1e30


class DicomImage(NamedTuple):
    raster: Raster
    bit_depth: int
    identifiers: tuple[str, str]
    """The `hash_identifier` digests of the patient and study identifiers."""


def read_dicom(content: bytes, scaling: Scaling) -> DicomImage:
    """Decodes a single-frame image. Call it within `use_decoder_settings`.

    Grayscale values are in rescaled units, such as Hounsfield units, unless the file's own window
    or VOI LUT is applied.
    """
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("it is not a DICOM file with pixel data")
    check_image_limits(dataset.Rows * dataset.Columns, int(dataset.get("NumberOfFrames") or 1))
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    try:
        values = decode_pixel_data(dataset)
    except RuntimeError as error:
        raise ValueError(
            f"its pixel data ({dataset.file_meta.TransferSyntaxUID.name}) is corrupt or has no "
            "decoder; export it again, uncompressed"
        ) from error
    check_image_limits(0, values.size // (dataset.Rows * dataset.Columns * dataset.SamplesPerPixel))
    bit_depth = int(dataset.get("BitsStored") or dataset.BitsAllocated)

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        raster = Raster.from_array(apply_palette(values, dataset))
    elif values.ndim == 3:
        raster = Raster.from_array(values, bit_depth)
    else:
        raster = _to_gray_raster(values, bit_depth, dataset, scaling)
    patient = _hash_first_identifier(dataset, "PatientID", "PatientName")
    study = _hash_first_identifier(dataset, "StudyInstanceUID", "SeriesInstanceUID")
    return DicomImage(raster, bit_depth, (patient, study))


def _hash_first_identifier(dataset: pydicom.Dataset, keyword: str, fallback_keyword: str) -> str:
    return hash_identifier(dataset.get(keyword)) or hash_identifier(dataset.get(fallback_keyword))


def _to_gray_raster(
    stored: np.ndarray, bit_depth: int, dataset: pydicom.Dataset, scaling: Scaling
) -> Raster:
    _flatten_functional_groups(dataset)
    _fill_empty_attributes(dataset)
    values, window = apply_modality_lut(stored, dataset), None
    if scaling.window is None and _has_window(dataset):
        values, window = _apply_dicom_window(values, dataset)
    elif scaling.window is None and dataset.get("VOILUTSequence"):
        values, window = apply_voi_lut(values, dataset)

    rescale = dataset.get("RescaleSlope", 1), dataset.get("RescaleIntercept", 0)
    encoding = get_encoding(stored, bit_depth) if rescale == (1, 0) else "rescaled"
    is_monochrome1 = dataset.PhotometricInterpretation == "MONOCHROME1"
    return Raster(
        values[..., None],
        "Hounsfield" if dataset.get("Modality") == "CT" else encoding,
        window,
        is_inverted=is_monochrome1 or dataset.get("PresentationLUTShape") == "INVERSE",
        padding=_find_padding(stored, dataset, scaling),
        is_padding_black=not scaling.is_legacy,
    )


def _flatten_functional_groups(dataset: pydicom.Dataset) -> None:
    """Copies an enhanced file's rescaling and window to the top level, where pydicom reads them."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups) or ():
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(name) or ():
                    dataset.update(item)


def _fill_empty_attributes(dataset: pydicom.Dataset) -> None:
    for name, default in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        if name in dataset and not dataset.get(name):
            setattr(dataset, name, default)
    dataset.VOILUTFunction = dataset.get("VOILUTFunction") or "LINEAR"
    if "PixelData" not in dataset:  # Float pixels lack these, which only scale pydicom's output.
        dataset.BitsStored, dataset.PixelRepresentation = 16, 1


def _get_first_number(dataset: pydicom.Dataset, name: str) -> float | None:
    value = dataset.get(name)
    value = value[0] if isinstance(value, pydicom.multival.MultiValue) and value else value
    return float(value) if isinstance(value, float) else None


def _has_window(dataset: pydicom.Dataset) -> bool:
    center, width = (_get_first_number(dataset, x) for x in ("WindowCenter", "WindowWidth"))
    return center is not None and width is not None and width > 0


def _apply_dicom_window(values: np.ndarray, dataset: pydicom.Dataset) -> tuple[np.ndarray, Window]:
    width = _get_first_number(dataset, "WindowWidth") or 0
    # LINEAR subtracts 1 from the width, which presumes integer values.
    is_too_narrow = width < 1 or (width == 1 and "PixelData" not in dataset)
    if is_too_narrow and dataset.VOILUTFunction.upper() == "LINEAR":
        dataset.VOILUTFunction = "LINEAR_EXACT"
    # pydicom's output range depends on the dataset. Two extreme inputs give its bounds.
    black, white = pixels.apply_windowing(np.array([-_EXTREME_VALUE, _EXTREME_VALUE]), dataset)
    return pixels.apply_windowing(values, dataset), (black, white)


def _find_padding(
    stored: np.ndarray, dataset: pydicom.Dataset, scaling: Scaling
) -> np.ndarray | None:
    """Returns the padding mask (PS3.3 C.7.5.1.1.2), from a stored value or an inclusive range."""
    if scaling.is_legacy:
        return stored == dataset.get("PixelPaddingValue")
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    value, limit = (dataset.get(f"{prefix}PixelPadding{x}") for x in ("Value", "RangeLimit"))
    if value is None:
        return None
    # The cast also corrects a negative value that was written as US.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    return (low <= stored) & (stored <= high)


def hash_identifier(identifier: object) -> str:
    """Returns a 16-character digest, or an empty string for a missing value or a placeholder."""
    text = str(identifier or "").strip()
    if is_dicom_placeholder(text):
        return ""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

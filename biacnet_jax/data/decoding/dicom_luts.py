"""DICOM's lookup tables: PS3.3 C.11.1 (modality), C.11.2 (VOI) and C.7.6.3.1.5 (palette).

pydicom's own functions compute indices in the dtype of the pixels or entries, where they overflow.
"""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset, pixels

from biacnet_jax.data.decoding.windowing import Window, apply_window


def apply_modality_lut(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    if not dataset.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(values, dataset)
    item = dataset.ModalityLUTSequence[0]
    table = _read_table(item.LUTDescriptor, item.LUTData, dataset)
    return _apply_lut(
        values, table, _get_first_mapped_value(item.LUTDescriptor, values.dtype.kind != "u")
    )


def apply_voi_lut(values: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, Window]:
    """Applies the VOI LUT to the output of the modality LUT. Returns the values and their range."""
    item = dataset.VOILUTSequence[0]
    descriptor = list(item.LUTDescriptor)
    if dataset.original_encoding[0]:
        descriptor[1] %= 2**16  # In implicit VR pydicom guesses the sign from the stored values.
    first_mapped_value = _get_first_mapped_value(descriptor, _is_modality_output_signed(dataset))
    table = _read_table(descriptor, item.LUTData, dataset)
    return _apply_lut(values, table, first_mapped_value), (0, 2 ** descriptor[2] - 1)


def apply_palette(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Returns 8-bit RGB or RGBA."""
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    first_mapped_value = _get_first_mapped_value(descriptor, values.dtype.kind != "u")
    if "RedPaletteColorLookupTableData" in dataset:
        names = (f"{x}PaletteColorLookupTableData" for x in ("Red", "Green", "Blue", "Alpha"))
        channels = filter(None, map(dataset.get, names))
        table = np.stack([_read_table(descriptor, data, dataset) for data in channels], -1)
    else:  # Segmented.
        inputs = np.arange(descriptor[0] or 2**16) + descriptor[1]
        table = pixels.apply_color_lut(inputs, dataset)
    # Writers put 8-bit colors into 16-bit entries, and the reverse, whatever the descriptor says.
    white = 2**16 - 1 if table.max() > 255 else 255
    return _apply_lut(values, apply_window(table, (0, white)), first_mapped_value)


def _read_table(descriptor: Sequence[int], data: object, dataset: Dataset) -> np.ndarray:
    entry_count = descriptor[0] % 2**16 or 2**16
    if isinstance(data, bytes):
        words = np.frombuffer(data, "<u2" if dataset.original_encoding[1] else ">u2")
    else:
        words = np.array(data, ndmin=1)
    table = words.astype("<u2")
    if len(table) == (entry_count + 1) // 2 < entry_count:  # Two 8-bit entries in each word.
        table = table.view(np.uint8)
    if len(table) < entry_count:
        raise ValueError(f"its lookup table has {len(table)} of {entry_count} entries")
    return table[:entry_count]


def _get_first_mapped_value(descriptor: Sequence[int], is_signed: bool) -> int:
    return descriptor[1] - 2**16 if is_signed and descriptor[1] >= 2**15 else descriptor[1]


def _is_modality_output_signed(dataset: Dataset) -> bool:
    if dataset.get("ModalityLUTSequence"):
        return False
    value_count = 2**dataset.BitsStored
    stored_range = np.array([0, value_count - 1]) - value_count // 2 * dataset.PixelRepresentation
    return bool(pixels.apply_modality_lut(stored_range, dataset).min() < 0)


def _apply_lut(values: np.ndarray, table: np.ndarray, first_mapped_value: int) -> np.ndarray:
    """Looks up `values`, clipping them to the first and last entry of `table`."""
    return table.take(values.round().astype(np.int64) - first_mapped_value, axis=0, mode="clip")

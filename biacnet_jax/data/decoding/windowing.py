"""Maps pixel values of any range linearly to 8 bits.

`dicom.py` reads a file's own window (WindowCenter, WindowWidth, VOI LUT), and `scaling.py` selects
one for other images. docs/images.md gives their precedence.
"""

import numpy as np

Window = tuple[float, float]
"""The values that map to black and white."""


def apply_window(values: np.ndarray, window: Window) -> np.ndarray:
    """Maps `window` to [0, 255] as uint8. Values outside it are clipped, and NaN becomes 0."""
    low, high = window
    scaled = values.astype(np.result_type(values.dtype.newbyteorder("="), np.float32))
    scaled -= low
    scaled *= 255 / (high - low or 1)
    return np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).round().astype(np.uint8)

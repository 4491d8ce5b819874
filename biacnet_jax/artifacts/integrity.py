"""Detects corrupt weights. All tensors are under their stored keys."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np


def compute_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    """Returns the CRC-32 of the C-contiguous `tensors`, in the order of their keys."""
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def find_corruption(tensors: Mapping[str, np.ndarray], checksum: str | None) -> Iterator[str]:
    """Yields a message per fault. Without `checksum`, only impossible values are detected."""
    if checksum is not None:
        if (actual := compute_checksum(tensors)) != checksum:
            yield f"Its tensors have CRC-32 {actual}, but were saved with {checksum}."
        return
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            yield f"{key} is not finite."
        elif _is_always_nonzero(key) and not tensor.any():
            yield f"{key} is all zeros."


def _is_always_nonzero(key: str) -> bool:
    # Biases, α, β, a ResNet block's last scale and the classifier may be initialized to zero.
    return key.endswith((".kernel", ".positions", ".var")) and key != "classifier.kernel"

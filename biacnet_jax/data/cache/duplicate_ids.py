"""Caches the result of duplicate detection, which would dominate a start from a warm cache."""

import hashlib

import numpy as np

from biacnet_jax.data.cache.entry import ImageCache
from biacnet_jax.data.cache.storage import load_arrays, save_arrays
from biacnet_jax.data.duplicates import DETECTOR_VERSION, compute_duplicate_ids
from biacnet_jax.utils.files import compute_cache_key, get_cache_directory
from biacnet_jax.utils.locking import hold_lock


def cache_duplicate_ids(cache: ImageCache) -> np.ndarray:
    """Returns `compute_duplicate_ids` of the images in `cache`, from disk if possible."""
    fingerprints, checksums = cache.metadata["fingerprint"], cache.metadata["sha256"]
    digest = hashlib.sha256(fingerprints.tobytes() + checksums.tobytes()).digest()
    path = get_cache_directory("duplicates") / f"{compute_cache_key(digest, DETECTOR_VERSION)}.npz"
    with hold_lock(f"{path}.lock"):
        if stored := load_arrays(path, ["ids"]):
            return stored[0]
        duplicate_ids = compute_duplicate_ids(fingerprints, checksums)
        save_arrays(path, {"ids": duplicate_ids})
        return duplicate_ids

"""A memory-mapped disk cache of decoded and resized images, which need not fit in memory.

An entry is identified by the content of its files, so it stays valid when they are moved.
"""

from biacnet_jax.data.cache.duplicate_ids import cache_duplicate_ids
from biacnet_jax.data.cache.entry import ImageCache, read_rows
from biacnet_jax.data.cache.lookup import cache_images, get_decoder_settings
from biacnet_jax.data.cache.resizing import get_precrop_size, resize_for_cache

__all__ = [
    "ImageCache",
    "cache_duplicate_ids",
    "cache_images",
    "get_decoder_settings",
    "get_precrop_size",
    "read_rows",
    "resize_for_cache",
]

"""The process-wide settings of Pillow, pydicom and tifffile that apply only during decoding."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from PIL import Image, PngImagePlugin

# Entries of `warnings.filters`: (action, message, category, module, line number).
_WARNING_FILTERS = [
    # pydicom's warnings quote the values of tags, which may identify a patient.
    ("ignore", None, Warning, re.compile("pydicom"), 0),
    # Pillow warns below `MAX_PIXEL_COUNT`, which is the limit that applies here.
    ("ignore", None, Image.DecompressionBombWarning, None, 0),
]
# pydicom logs each of its warnings, and tifffile logs the errors that it then raises.
_DISABLED_LOGGERS = ("pydicom", "tifffile")

_lock = threading.Lock()
_reference_count = 0
_restore_stack = ExitStack()


@contextmanager
def use_decoder_settings() -> Iterator[None]:
    """Silences the decoding libraries, and raises Pillow's limit on the size of PNG chunks.

    The context is thread-safe and reentrant: the first thread to enter applies the settings, and
    the last to exit restores the original ones.
    """
    global _reference_count
    with _lock:
        if not _reference_count:
            _apply_settings()
        _insert_warning_filters()
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _restore_stack.close()


def _apply_settings() -> None:
    for name in _DISABLED_LOGGERS:
        _override_attribute(logging.getLogger(name), "disabled", True)
    # Slide scanners embed color profiles of many megabytes, and Pillow's default limit is 1 MB.
    chunk_limit = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    _override_attribute(PngImagePlugin, "MAX_TEXT_CHUNK", chunk_limit)


def _override_attribute(target: object, name: str, value: object) -> None:
    _restore_stack.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def _insert_warning_filters() -> None:
    """Runs on every entry, since `warnings.catch_warnings` in another thread replaces the list.

    The list is edited in place. `catch_warnings` would discard the filters that another thread adds
    meanwhile, and make the host's once-only warnings appear again.
    """
    filters = cast(list[Any], warnings.filters)
    if filters[: len(_WARNING_FILTERS)] != _WARNING_FILTERS:
        filters[:0] = _WARNING_FILTERS
        _restore_stack.callback(_remove_warning_filters, filters)


def _remove_warning_filters(filters: list[Any]) -> None:
    for entry in _WARNING_FILTERS:
        with suppress(ValueError):  # Another thread may have called `warnings.resetwarnings`.
            filters.remove(entry)

import logging
import threading
import warnings
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from biacnet_jax.data.decoding.decoder_settings import use_decoder_settings
from biacnet_jax.data.decoding.images import UnreadableImageError, read_image
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.image_metadata import read_image_with_metadata
from biacnet_jax.data.listing import list_files
from tests.helpers import make_noise_image, write_dicom, write_images


def get_global_settings():
    disabled_flags = [logging.getLogger(name).disabled for name in ("pydicom", "tifffile")]
    return list(warnings.filters), disabled_flags, PngImagePlugin.MAX_TEXT_CHUNK


def test_settings_are_restored_when_the_last_thread_exits():
    original = get_global_settings()
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_settings():
        with use_decoder_settings():
            has_entered.set()
            may_exit.wait(10)

    thread = threading.Thread(target=hold_settings)
    with use_decoder_settings():
        applied = get_global_settings()
        thread.start()
        assert has_entered.wait(10)
    assert get_global_settings() == applied != original
    may_exit.set()
    thread.join()
    assert get_global_settings() == original


def test_warning_filter_added_during_decoding_is_kept():
    original_filters = list(warnings.filters)
    with use_decoder_settings():
        warnings.simplefilter("error", FutureWarning)
    assert warnings.filters == [("error", None, FutureWarning, None, 0), *original_filters]


def test_warning_filters_are_reapplied_after_catch_warnings_replaces_the_list():
    original = get_global_settings()
    with ExitStack() as other_reader:
        with warnings.catch_warnings():
            other_reader.enter_context(use_decoder_settings())
            applied = get_global_settings()
        with use_decoder_settings():
            assert get_global_settings() == applied
    assert get_global_settings() == original


def test_corrupt_tiff_logs_nothing_and_restores_settings(tmp_path, caplog):
    original = get_global_settings()
    (tmp_path / "x.tif").write_bytes(b"II*\0\xff\xff\0\0")
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_image(tmp_path / "x.tif")
    assert get_global_settings() == original and not caplog.records


def test_invalid_dicom_tag_is_neither_warned_about_nor_logged(tmp_path, caplog):
    path = write_dicom(tmp_path / "x.dcm", make_noise_image(0)[..., 0], StudyInstanceUID="1.2.3456")
    path.write_bytes(path.read_bytes().replace(b"1.2.3456", b"SECRET^A"))
    with warnings.catch_warnings(action="error"):
        read_image(path)
    assert not caplog.records


def test_image_above_pillows_warning_limit_is_read_without_warning(tmp_path, monkeypatch):
    [file] = list_files(write_images(tmp_path, ["x.jpg"]))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with warnings.catch_warnings(action="error"):
        assert np.prod(read_image_with_metadata(file, Scaling()).image.size) > 500

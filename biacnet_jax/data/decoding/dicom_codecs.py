"""Decompresses DICOM pixel data, with a fallback decoder for 12-bit JPEG and HTJ2K.

The pydicom plugins that are installed with this package support neither. This module implements
pydicom's plugin interface (`is_available` and `decode_frame`) with imagecodecs.
"""

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import as_pixel_options, pixel_array
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

_TRANSFER_SYNTAXES = (uid.JPEGExtended12Bit, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)


def decode_pixel_data(dataset: Dataset) -> np.ndarray:
    """Returns the stored values of `dataset`. Raises `RuntimeError` if no plugin decodes them."""
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return pixel_array(dataset)
    except RuntimeError:
        if not is_available(transfer_syntax):
            raise
    # A private decoder, because those of `pydicom.pixels.get_decoder` are shared with the host.
    decoder = Decoder(transfer_syntax)
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder.as_array(dataset, **as_pixel_options(dataset))[0]


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in _TRANSFER_SYNTAXES


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    photometric = runner.photometric_interpretation
    if runner.transfer_syntax != uid.JPEGExtended12Bit:
        values = imagecodecs.jpeg2k_decode(content)
        is_converted_to_rgb = photometric in ("YBR_ICT", "YBR_RCT")
    elif runner.bits_stored <= 8:
        raise NotImplementedError("8-bit JPEG is decoded by pydicom's own plugins")
    elif not content.rstrip(b"\0\xff").endswith(b"\xff\xd9"):
        raise ValueError("the JPEG stream is truncated")  # libjpeg would fill it with gray.
    elif is_converted_to_rgb := runner.samples_per_pixel == 3:
        colorspace = "RGB" if photometric == "RGB" else "YCbCr"
        values = imagecodecs.jpeg8_decode(content, colorspace=colorspace, outcolorspace="RGB")
    else:
        values = imagecodecs.jpeg8_decode(content)
    if is_converted_to_rgb:
        runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    return values.astype(runner.pixel_dtype).tobytes()

"""Decodes images of more than 8 bits, which Pillow truncates, rescales or cannot open."""

import io
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL.ImageFile import ImageFile

from biacnet_jax.data.decoding.limits import check_image_limits
from biacnet_jax.data.decoding.raster import Raster

_JPEG2000_CODESTREAM_START = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42  # Ssiz of the first component: a sign bit, and the bit depth minus 1.


def read_png(content: bytes, orientation: int) -> Raster:
    return replace(Raster.from_array(imagecodecs.png_decode(content)), orientation=orientation)


def read_jpeg2000(content: bytes) -> Raster | None:
    """Returns None if the bit depth is 8 or less."""
    start = content.index(_JPEG2000_CODESTREAM_START, max(content.find(b"jp2c"), 0))
    bit_depth = (content[start + _JPEG2000_DEPTH_OFFSET] & 0x7F) + 1
    if bit_depth <= 8:
        return None
    values = np.atleast_3d(imagecodecs.jpeg2k_decode(content))
    if values.shape[2] in (2, 4) and values.dtype.kind == "u":
        alpha = values[..., -1] / (2**bit_depth - 1)
        values[..., -1] = alpha.clip(0, 1) * np.iinfo(values.dtype).max
    return Raster.from_array(values, bit_depth)


def read_ppm(content: bytes, header: ImageFile) -> Raster | None:
    """Returns None if Pillow keeps the stored values: for 8 bits, and gray with maxval 65535."""
    decoder_name, _, offset, arguments = header.tile[0]
    if decoder_name == "raw" or not isinstance(arguments, tuple) or arguments[-1] <= 255:
        return None
    shape = header.height, header.width, len(header.getbands())
    value_count = int(np.prod(shape))
    if decoder_name == "ppm_plain":
        values = np.array(content[offset:].split()[:value_count], np.uint16)
    else:
        values = np.frombuffer(
            content, ">u2", min(value_count, (len(content) - offset) // 2), offset
        )
    if values.size < value_count:
        raise ValueError("the file is truncated")
    return Raster.from_array(values.reshape(shape), arguments[-1].bit_length())


def read_tiff(content: bytes) -> tuple[Raster, str] | int:
    """Returns the main image and its bit depth as text, or its page index if Pillow decodes it."""
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = _find_main_page(file)
        if page.bitspersample <= 8 and page.dtype != np.int8 and not page.is_subifd:
            return int(page.index)
        photometric = tifffile.PHOTOMETRIC
        is_gray = page.photometric in (photometric.MINISWHITE, photometric.MINISBLACK)
        if page.samplesperpixel > (
            2 if is_gray else 4 if page.photometric == photometric.RGB else 0
        ):
            raise ValueError("its channels are neither grayscale nor RGB; save it as one of these")
        values = page.asarray()
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        raster = replace(
            Raster.from_array(values, page.bitspersample),
            is_inverted=page.photometric == photometric.MINISWHITE,
            orientation=int(page.tags.valueof("Orientation", 1)),
        )
        return raster, f"{page.bitspersample}-bit{' float' * (values.dtype.kind == 'f')}"


def _find_main_page(file: tifffile.TiffFile) -> Any:
    """Returns the largest page. Thumbnails, overviews, masks and slide labels are not frames."""
    pages: list[Any] = [page.aspage() for page in file.pages]
    if not pages:
        raise ValueError("the file is truncated")
    if pages[0].is_reduced:  # TIFF/EP stores the full image below its thumbnail.
        pages += pages[0].pages or ()
    main = max(pages, key=lambda page: (_get_area(page), not page.is_mask))
    frame_count = sum(page is main or not _is_auxiliary(page, main) for page in pages)
    check_image_limits(_get_area(main), frame_count * main.imagedepth)
    return main


def _get_area(page: Any) -> int:
    return page.imagewidth * page.imagelength


def _is_auxiliary(page: Any, main: Any) -> bool:
    if page.is_mask or _get_area(page) == _get_area(main):
        return page.is_mask
    # Many writers omit the reduced flag. An overview's dimensions are rounded by up to a pixel.
    aspect_error = abs(page.imagewidth * main.imagelength - page.imagelength * main.imagewidth)
    is_overview = aspect_error <= main.imagewidth + main.imagelength
    return page.is_reduced or is_overview or 16 * _get_area(page) <= _get_area(main)

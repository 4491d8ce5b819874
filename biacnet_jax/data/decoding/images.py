"""The image reader. Training and inference both use it, so that they get the same pixels."""

import io
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from biacnet_jax.data.decoding.decoder_settings import use_decoder_settings
from biacnet_jax.data.decoding.limits import TOO_LARGE_MESSAGE, check_image_limits
from biacnet_jax.data.decoding.raster import Raster, to_rgb
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.listing import DICOM_SUFFIXES, FileEntry, create_file_entry, is_dicom
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.utils.console import create_progress_bar
from biacnet_jax.utils.files import PathLike
from biacnet_jax.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

ImageLike = PathLike | FileEntry | Image.Image | np.ndarray
Result = TypeVar("Result")

# Format names are keys in check.json, so their spelling is fixed.
GRAYSCALE_SUFFIX, _COLOR_SUFFIX = " grey", " colour"
_PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_DEFAULT_SCALING = Scaling()


class DecodeResult(NamedTuple):
    image: Image.Image
    format_name: str
    """The file format, bit depth and color mode, such as `PNG, 16-bit grey`."""
    identifiers: tuple[str, str]
    """See `DicomImage.identifiers`. Both are empty for other formats."""
    raster: Raster | None
    """The stored values, if `image` depends on an intensity range."""
    warning: str
    """Why the values do not fit the intensity ranges, or an empty string."""


class _ParsedImage(NamedTuple):
    pixels: Image.Image | Raster
    format_name: str
    identifiers: tuple[str, str] = ("", "")


class UnreadableImageError(UserError):
    """An image file cannot be read or decoded. The message is one line: `name: reason`."""

    def __init__(self, name: str, reason: object) -> None:
        super().__init__(f"{name}: {' '.join(str(reason).split())}")


def raise_if_unreadable(failures: Sequence[UnreadableImageError], extra_remedy: str = "") -> None:
    """Raises one `UserError` that lists all `failures`, if there are any."""
    if failures:
        errors = format_list(map(str, failures), max_items=None)
        raise UserError(f"These files cannot be read. Repair or remove them{extra_remedy}:{errors}")


def try_read_image(
    read: Callable[[FileEntry], Result], file: FileEntry
) -> Result | UnreadableImageError:
    """Returns `read(file)`, or the `UnreadableImageError` that it raises."""
    try:
        return read(file)
    except UnreadableImageError as error:
        # The traceback and the cause would keep the file's content in memory.
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)


def read_images_in_parallel(
    read: Callable[[FileEntry], Result],
    files: Sequence[FileEntry],
    failures: list[UnreadableImageError],
    progress_label: str,
) -> Iterator[tuple[FileEntry, Result]]:
    """Yields `(file, read(file))` in order, and appends the errors to `failures`."""
    results = map_in_threads(partial(try_read_image, read), files)
    progress_bar = create_progress_bar(progress_label, iterable=results, total=len(files))
    for result, file in zip(progress_bar, files, strict=True):
        if isinstance(result, UnreadableImageError):
            failures.append(result)
        else:
            yield file, result


def read_image(image: ImageLike, scaling: Scaling = _DEFAULT_SCALING) -> Image.Image:
    """Converts a file, a Pillow image, or an (H, W) or (H, W, C) array to upright 8-bit RGB."""
    if isinstance(image, str | os.PathLike):
        image = create_file_entry(image, os.fspath(image))
    if isinstance(image, FileEntry):
        name, decoded = image.path, decode_image(read_bytes(image), image.path, scaling)
    else:
        if isinstance(image, Image.Image):
            with use_decoder_settings():  # Pillow decodes lazily.
                pixels = _convert_pillow_image(ImageOps.exif_transpose(image))
        else:
            pixels = _convert_array(np.asarray(image))
        name, decoded = "An image in memory", _render_image(_ParsedImage(pixels, ""), scaling)
    log_range_warning(name, decoded.warning)
    return decoded.image


def log_range_warning(name: str, warning: str) -> None:
    if warning:
        logger.warning(f"{name}: {warning}. Store it in the units of the training images.")


def read_bytes(file: FileEntry) -> bytes:
    try:
        return file.read()
    except OSError as error:
        raise UnreadableImageError(file.path, error.strerror or error) from error


def decode_image(content: bytes, name: str, scaling: Scaling = _DEFAULT_SCALING) -> DecodeResult:
    """Decodes `content`, whose signature determines the format.

    The suffix of `name` matters only for a DICOM file without a preamble.
    """
    try:
        with use_decoder_settings():
            return _render_image(_parse_image(content, name, scaling), scaling)
    except Image.DecompressionBombError:
        raise UnreadableImageError(name, TOO_LARGE_MESSAGE) from None
    except Exception as error:  # Decoders raise many exception types for a corrupt file.
        raise UnreadableImageError(name, str(error) or type(error).__name__) from error


def _render_image(parsed: _ParsedImage, scaling: Scaling) -> DecodeResult:
    pixels, format_name, identifiers = parsed
    if isinstance(pixels, Image.Image):
        return DecodeResult(to_rgb(pixels), format_name, identifiers, None, "")
    format_name += GRAYSCALE_SUFFIX if pixels.values.shape[2] < 3 else _COLOR_SUFFIX
    if window := pixels.window or scaling.window:
        return DecodeResult(pixels.to_image(window), format_name, identifiers, None, "")
    window, warning = scaling.select_window(pixels.encoding, pixels.intensity_stats)
    return DecodeResult(pixels.to_image(window), format_name, identifiers, pixels, warning)


def _parse_image(content: bytes, name: str, scaling: Scaling) -> _ParsedImage:
    if not content:
        raise ValueError("the file is empty")
    if is_dicom(content):
        return _parse_dicom(content, scaling)
    try:
        return _parse_non_dicom(content, scaling)
    except UnidentifiedImageError:
        if name.lower().endswith(DICOM_SUFFIXES):
            return _parse_dicom(content, scaling)
        formats = ", ".join([*_PILLOW_FORMATS, "DICOM"])
        raise ValueError(f"it is not an image in a supported format ({formats})") from None


def _parse_dicom(content: bytes, scaling: Scaling) -> _ParsedImage:
    # This module and `high_bit_depth` are slow to import, and most datasets need neither.
    from biacnet_jax.data.decoding.dicom import read_dicom

    raster, bit_depth, identifiers = read_dicom(content, scaling)
    return _ParsedImage(raster, f"DICOM, {bit_depth}-bit", identifiers)


def _parse_non_dicom(content: bytes, scaling: Scaling) -> _ParsedImage:
    page_index = 0
    if content.startswith(_TIFF_SIGNATURES):
        from biacnet_jax.data.decoding.high_bit_depth import read_tiff

        page = read_tiff(content)
        if not isinstance(page, int):
            return _ParsedImage(page[0], f"TIFF, {page[1]}")
        page_index = page
    image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    if page_index:
        image.seek(page_index)
    # The additional frames of an MPO file (a phone's JPEG) are previews and depth maps.
    frame_count = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
    check_image_limits(image.width * image.height, frame_count)
    if raster := _read_high_bit_depth(content, image, scaling):
        return _ParsedImage(raster, f"{image.format}, {raster.encoding}")
    ImageOps.exif_transpose(image, in_place=True)
    image.info.pop("icc_profile", None)  # Saved previews would embed it.
    bit_depth = {"1": "1-bit", "I": "16-bit", "F": "32-bit float"}.get(image.mode[0], "8-bit")
    format_name, pixels = f"{image.format}, {bit_depth}", _convert_pillow_image(image)
    if isinstance(pixels, Image.Image):
        format_name += GRAYSCALE_SUFFIX if image.mode[0] in "1L" else _COLOR_SUFFIX
    return _ParsedImage(pixels, format_name)


def _read_high_bit_depth(
    content: bytes, image: ImageFile.ImageFile, scaling: Scaling
) -> Raster | None:
    """Returns the stored values if Pillow would truncate or rescale them, and otherwise None."""
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16 and image.mode != "I;16":
        from biacnet_jax.data.decoding.high_bit_depth import read_png

        return read_png(content, image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.format in ("JPEG2000", "PPM") and not scaling.is_legacy:
        from biacnet_jax.data.decoding.high_bit_depth import read_jpeg2000, read_ppm

        return read_ppm(content, image) if image.format == "PPM" else read_jpeg2000(content)
    return None


def _convert_pillow_image(image: Image.Image) -> Image.Image | Raster:
    """Converts an integer or float image to a raster, and returns an 8-bit image unchanged."""
    return _convert_array(np.asarray(image)) if image.mode.startswith(("I", "F")) else image


def _convert_array(pixels: np.ndarray) -> Raster:
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not has_image_shape or not pixels.size or pixels.dtype.kind not in "buif":
        raise UserError(
            f"An array of {pixels.dtype} with shape {pixels.shape} is not an image. Pass a numeric "
            "array of shape (height, width) or (height, width, channels), with 1 to 4 channels."
        )
    return Raster.from_array(pixels)

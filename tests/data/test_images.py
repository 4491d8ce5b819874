import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from biacnet_jax.data.decoding.images import UnreadableImageError, read_image
from biacnet_jax.data.decoding.scaling import Scaling
from tests.helpers import make_noise_image

RGB = make_noise_image(0)
RGB[0, 0], RGB[0, 1] = 0, 255  # The image then spans the full range.
GRAY = RGB[..., 0]


def read_pixels(path, window=None):
    return np.asarray(read_image(path, Scaling(window)))


def assert_decodes_to(path, expected, window=None):
    np.testing.assert_array_equal(
        read_pixels(path, window), np.atleast_3d(expected) * np.ones(3, int)
    )


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize(("factor", "offset"), [(257, 0), (16, 0), (3, 1000)])
def test_16_bit_image_is_scaled_from_its_own_range(tmp_path, pixels, factor, offset):
    values = pixels.astype(np.uint16) * factor + offset
    (tmp_path / "x.png").write_bytes(imagecodecs.png_encode(values))
    tifffile.imwrite(tmp_path / "x.tif", values, compression="lzw", byteorder=">")
    for source in (tmp_path / "x.png", tmp_path / "x.tif", values):
        assert_decodes_to(source, pixels)


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.int32])
def test_float_and_signed_tiffs_are_scaled_to_8_bits(tmp_path, pixels, dtype):
    scale = 0.001 if np.dtype(dtype).kind == "f" else 7
    values = ((pixels - 100.0) * scale).astype(dtype)
    tifffile.imwrite(tmp_path / "x.tif", values, photometric="rgb" if pixels is RGB else None)
    assert_decodes_to(tmp_path / "x.tif", pixels)


def test_16_bit_tiff_honors_planar_config_polarity_and_orientation(tmp_path):
    planes = RGB.transpose(2, 0, 1) * np.uint16(9)
    tifffile.imwrite(tmp_path / "x.tif", planes, photometric="rgb", planarconfig="separate")
    assert_decodes_to(tmp_path / "x.tif", RGB)
    tifffile.imwrite(tmp_path / "x.tif", planes[0], photometric="miniswhite")
    assert_decodes_to(tmp_path / "x.tif", 255 - GRAY)
    tifffile.imwrite(tmp_path / "x.tif", np.rot90(planes[0]), extratags=[(274, "H", 1, 6)])
    assert_decodes_to(tmp_path / "x.tif", GRAY)


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "rgb"])
def test_12_bit_jpeg2000_and_ppm_keep_their_values(tmp_path, pixels):
    values, is_color = pixels * np.uint16(4) + 1000, pixels is RGB
    (tmp_path / "x.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, bitspersample=12))
    header = b"P%d\n# A comment\n32 24\n4095\n"
    (tmp_path / "x.ppm").write_bytes(header % (5 + is_color) + values.astype(">u2").tobytes())
    text = " ".join(map(str, values.ravel())).encode()
    (tmp_path / "plain.ppm").write_bytes(header % (2 + is_color) + text)
    for path in tmp_path.iterdir():
        assert_decodes_to(path, pixels)
        assert_decodes_to(path, pixels, window=(1000, 2020))
    (tmp_path / "x.ppm").write_bytes((tmp_path / "x.ppm").read_bytes()[:-9])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_pixels(tmp_path / "x.ppm")


def test_png_with_a_large_color_profile_is_decoded(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "x.png", icc_profile=bytes(13 * 2**20))
    assert_decodes_to(tmp_path / "x.png", RGB)


@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize(
    "pages",
    [
        [(1, {}), (2, {"subfiletype": 1}), (4, {"subfiletype": 1})],
        [(1, {}), (3, {})],
        [(4, {"subfiletype": 1}), (1, {})],
        [(1, {"subifds": 1}), (2, {"subfiletype": 1})],
        [(4, {"subfiletype": 1, "subifds": 1}), (1, {})],
    ],
    ids=["overviews", "unflagged", "thumbnail_first", "sub_ifd_overview", "sub_ifd_image"],
)
def test_tiff_with_thumbnail_or_overviews_gives_its_main_image(tmp_path, factor, pages):
    with tifffile.TiffWriter(tmp_path / "x.tif") as writer:
        for step, options in pages:
            writer.write(RGB[::step, ::step] * factor, metadata=None, **options)
    assert_decodes_to(tmp_path / "x.tif", RGB)


def test_window_applies_only_to_high_bit_depth_images(tmp_path):
    Image.fromarray(np.array([[0, 1000, 1200, 2000, 4000]], np.uint16)).save(tmp_path / "x.png")
    assert_decodes_to(tmp_path / "x.png", [[0, 0, 51, 255, 255]], window=(1000, 2000))
    assert_decodes_to(RGB, RGB, window=(1000, 2000))


def test_constant_and_non_finite_values_are_decoded():
    assert_decodes_to(np.array([[np.nan, 1, 2, 6, np.inf]]), [[0, 0, 51, 255, 255]])
    assert_decodes_to(np.full((2, 2), 700, np.uint16), np.zeros((2, 2)))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, 1), (3, 2), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, quarter_turns):
    upright = np.kron(make_noise_image(1, 2, 3), np.ones((16, 16, 1), np.uint8))
    exif = Image.Exif()
    exif[274] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(
        suffix, {}
    )
    Image.fromarray(np.rot90(upright, quarter_turns)).save(
        tmp_path / f"x.{suffix}", exif=exif, **options
    )
    np.testing.assert_allclose(read_pixels(tmp_path / f"x.{suffix}"), upright, atol=3)


@pytest.mark.parametrize(
    ("mode", "name", "format_name"),
    [
        ("L", "x.png", "PNG"),
        ("P", "x.png", "PNG"),
        ("1", "x.tif", "TIFF"),
        ("CMYK", "x.tif", "TIFF"),
        ("RGBA", "x.png", "PNG"),
        ("RGB", "x.bmp", "BMP"),
        ("RGB", "x.webp", "WEBP"),
        ("RGB", "x.jpg", "PNG"),
        ("RGB", "x.dcm", "PNG"),
    ],
)
def test_every_mode_is_converted_to_rgb(tmp_path, mode, name, format_name):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name, format_name, lossless=True)
    assert_decodes_to(tmp_path / name, np.asarray(image.convert("RGB")))


def test_transparency_is_composited_over_black(tmp_path):
    pixels = np.array([[[255, 0, 100, 255], [255, 0, 100, 0], [255, 0, 100, 51]]], np.uint8)
    expected = [[[255, 0, 100], [0, 0, 0], [51, 0, 20]]]
    Image.fromarray(pixels).save(tmp_path / "8.png")
    (tmp_path / "16.png").write_bytes(imagecodecs.png_encode(pixels * np.uint16(257)))
    assert_decodes_to(tmp_path / "8.png", expected)
    assert_decodes_to(tmp_path / "16.png", expected)
    Image.new("RGB", (2, 2), "red").convert("P").save(tmp_path / "p.png", transparency=15)
    assert_decodes_to(tmp_path / "p.png", np.zeros((2, 2)))


def test_mpo_jpeg_gives_its_first_frame(tmp_path):
    first, second = Image.new("RGB", (16, 16), "white"), Image.new("RGB", (16, 16), "black")
    first.save(tmp_path / "x.jpg", "MPO", save_all=True, append_images=[second])
    assert_decodes_to(tmp_path / "x.jpg", np.full((16, 16), 255))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_multi_page_tiff_raises_with_its_frame_count(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((5, 8, 8), dtype))
    with pytest.raises(UnreadableImageError, match=r"stack\.tif: it has 5 frames"):
        read_pixels(tmp_path / "stack.tif")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_file_raises(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"truncated.{suffix}"
    Image.fromarray(make_noise_image(0, 64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=rf"truncated\.{suffix}: \w"):
        read_pixels(path)


@pytest.mark.parametrize("image_size", [12_500, 60_000])
def test_oversized_image_raises_before_decoding(tmp_path, image_size):
    Image.new("L", (1, 1)).save(tmp_path / "x.png")
    content = bytearray((tmp_path / "x.png").read_bytes())
    content[16:24] = struct.pack(">II", image_size, image_size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "x.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match="more than 150 megapixels"):
        read_pixels(tmp_path / "x.png")


def test_oversized_file_raises_before_reading(tmp_path):
    with (tmp_path / "slide.tif").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(UnreadableImageError, match=r"3\.0 GB"):
        read_pixels(tmp_path / "slide.tif")

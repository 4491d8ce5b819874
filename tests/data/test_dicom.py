import json
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

import biacnet_jax as biacnet
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.decoding.images import UnreadableImageError, read_image
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.listing import find_images
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import make_noise_image, make_test_options, read_probabilities, write_dicom

STORED = np.array([[0, 400, 450], [500, 600, 1000]], np.uint16)
HOUNSFIELD = {"RescaleSlope": 2, "RescaleIntercept": -1000}  # -1000, -200, -100, 0, 200, 1000
MIN_MAX_SCALED = [[0, 102, 115], [128, 153, 255]]
WINDOWED = [[0, 0, 64], [128, 255, 255]]


def read_gray_pixels(path, window=None):
    pixels = np.asarray(read_image(path, Scaling(window)))
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0]


def make_sequence(**tags):
    dataset = pydicom.Dataset()
    for name, value in tags.items():
        setattr(dataset, name, value)
    return [dataset]


def get_pydicom_sample(name):
    return get_testdata_file(name, download=False)


@pytest.mark.parametrize("name", ["x.dcm", "IM0001", "1.2.840.10008"])
def test_image_without_window_is_scaled_from_its_own_range(tmp_path, name):
    np.testing.assert_array_equal(
        read_gray_pixels(write_dicom(tmp_path / name, STORED)), MIN_MAX_SCALED
    )


def test_rescaling_is_applied_before_the_window(tmp_path):
    tags = HOUNSFIELD | {"WindowCenter": [0.5, 500], "WindowWidth": [401, 9]}
    path = write_dicom(tmp_path / "x.dcm", STORED, **tags)
    np.testing.assert_allclose(read_gray_pixels(path), WINDOWED, atol=1)
    np.testing.assert_array_equal(
        read_gray_pixels(path, window=(-1000, 0)), [[0, 204, 230], [255, 255, 255]]
    )


def test_window_wider_than_the_values_is_applied_unchanged(tmp_path):
    path = write_dicom(tmp_path / "x.dcm", STORED, WindowCenter=0.5, WindowWidth=4001)
    np.testing.assert_allclose(read_gray_pixels(path), (STORED + 2000) / 4000 * 255, atol=0.51)


def test_enhanced_file_uses_the_window_of_its_functional_groups(tmp_path):
    groups = make_sequence(
        PixelValueTransformationSequence=make_sequence(**HOUNSFIELD),
        FrameVOILUTSequence=make_sequence(WindowCenter=0.5, WindowWidth=401),
    )
    path = write_dicom(tmp_path / "x.dcm", STORED, SharedFunctionalGroupsSequence=groups)
    np.testing.assert_allclose(read_gray_pixels(path), WINDOWED, atol=1)


def test_voi_lut_is_applied_without_a_window(tmp_path):
    table = make_sequence()
    table[0].add_new("LUTDescriptor", "US", [511, 400, 8])
    table[0].add_new("LUTData", "US", [index // 2 for index in range(511)])
    path = write_dicom(tmp_path / "x.dcm", STORED, VOILUTSequence=table)
    np.testing.assert_array_equal(read_gray_pixels(path), [[0, 0, 25], [50, 100, 255]])


def test_monochrome1_is_inverted(tmp_path):
    path = write_dicom(tmp_path / "x.dcm", STORED, "MONOCHROME1")
    np.testing.assert_array_equal(255 - read_gray_pixels(path), MIN_MAX_SCALED)


def test_padding_value_is_excluded_from_the_range(tmp_path):
    padded = np.vstack([STORED.astype(np.int16), np.full((1, 3), -30_000, np.int16)])
    dataset = pydicom.dcmread(write_dicom(tmp_path / "x.dcm", padded))
    dataset.add_new("PixelPaddingValue", "SS", -30_000)
    dataset.save_as(tmp_path / "x.dcm")
    np.testing.assert_array_equal(
        read_gray_pixels(tmp_path / "x.dcm"), [*MIN_MAX_SCALED, [0, 0, 0]]
    )


def test_image_saturated_by_its_window_is_reported_as_blank(tmp_path):
    write_dicom(tmp_path / "a/good.dcm", STORED)
    write_dicom(tmp_path / "a/white.dcm", STORED + 300, WindowCenter=128, WindowWidth=256)
    assert DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0).find_blank_paths() == [
        "a/white.dcm"
    ]


def test_color_images_are_decoded_as_rgb(tmp_path):
    rgb = make_noise_image(0) // 2 + 64
    np.testing.assert_array_equal(read_image(write_dicom(tmp_path / "x.dcm", rgb, "RGB")), rgb)
    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    decoded = read_image(write_dicom(tmp_path / "y.dcm", ybr, "YBR_FULL"))
    np.testing.assert_allclose(decoded, rgb, atol=2)
    palette = np.asarray(read_image(get_pydicom_sample("examples_palette.dcm")))
    assert palette.shape == (350, 800, 3) and np.ptp(palette, axis=2).max() > 100


@pytest.mark.parametrize(
    "encoding", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"]
)
def test_lossless_transfer_syntaxes_give_equal_pixels(encoding):
    np.testing.assert_array_equal(
        read_gray_pixels(get_pydicom_sample(f"MR_small_{encoding}.dcm")),
        read_gray_pixels(get_pydicom_sample("MR_small.dcm")),
    )


@pytest.mark.parametrize(("encoding", "max_error"), [("jpeg_gdcm", 0), ("jpeg_dcmtk", 3)])
def test_jpeg_transfer_syntaxes_match_rle(encoding, max_error):
    actual, expected = (
        np.asarray(read_image(get_pydicom_sample(f"SC_rgb_{x}.dcm")), int)
        for x in (encoding, "rle")
    )
    assert np.abs(actual - expected).mean() <= max_error


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("SC_rgb_rle_2frame", "has 2 frames"),
        ("rtplan", "with pixel data"),
        ("MR_truncated", "bytes"),
    ],
)
def test_multi_frame_non_image_and_truncated_files_raise(name, expected_message):
    with pytest.raises(UnreadableImageError, match=f"{name}.*{expected_message}"):
        read_image(get_pydicom_sample(f"{name}.dcm"))


def update_dicom(path, *elements, is_implicit=False, **tags):
    """Sets attributes. `elements` are (keyword, VR, value), where the VR is ambiguous."""
    dataset = pydicom.dcmread(path)
    for name, value in tags.items():
        setattr(dataset, name, value)
    for element in elements:
        dataset.add_new(*element)
    if is_implicit:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    dataset.save_as(path)
    return path


def create_lut(descriptor, data, descriptor_vr="US"):
    [lut] = make_sequence()
    lut.add_new("LUTDescriptor", descriptor_vr, descriptor)
    lut.add_new("LUTData", "OW", data.tobytes())
    return [lut]


@pytest.mark.parametrize(("center", "width"), [(0.5, 1), (0.25, 0.5), (50.5, 101)])
def test_window_is_applied_to_float_pixels(tmp_path, center, width):
    white = width - (width > 1)
    dataset = pydicom.dcmread(write_dicom(tmp_path / "x.dcm", STORED))
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.BitsAllocated, dataset.WindowCenter, dataset.WindowWidth = 32, center, width
    dataset.FloatPixelData = (np.array([-1, 0, 0.2, 0.8, 1, 2], "<f4") * white).tobytes()
    dataset.save_as(tmp_path / "x.dcm")
    np.testing.assert_array_equal(
        read_gray_pixels(tmp_path / "x.dcm"), [[0, 0, 51], [204, 255, 255]]
    )


@pytest.mark.parametrize(
    "tags",
    [
        {"VOILUTFunction": ""},
        {"RescaleSlope": None, "RescaleIntercept": None},
        {"RescaleSlope": 2, "RescaleIntercept": "", "WindowCenter": 1000.5, "WindowWidth": 2001},
        {"RescaleSlope": 0.0005, "RescaleIntercept": 0, "WindowCenter": 0.25, "WindowWidth": 0.5},
        {"WindowWidth": 0},
        {"WindowCenter": None},
    ],
)
def test_empty_attributes_and_narrow_windows_are_decoded(tmp_path, tags):
    tags = {"WindowCenter": 500.5, "WindowWidth": 1001} | tags
    path = write_dicom(tmp_path / "x.dcm", STORED, **tags)
    np.testing.assert_allclose(read_gray_pixels(path), STORED * 0.255, atol=0.501)


@pytest.mark.parametrize("is_implicit", [False, True])
def test_packed_8_bit_voi_lut_is_unpacked(tmp_path, is_implicit):
    lut = create_lut([256, 400, 8], np.arange(256, dtype=np.uint8))
    path = write_dicom(tmp_path / "x.dcm", STORED)
    update_dicom(path, is_implicit=is_implicit, VOILUTSequence=lut)
    np.testing.assert_array_equal(read_gray_pixels(path), [[0, 0, 50], [100, 200, 255]])


@pytest.mark.parametrize("is_implicit", [False, True])
def test_voi_lut_with_negative_first_value_is_applied(tmp_path, is_implicit):
    lut = create_lut([256, -150, 16], np.arange(256, dtype="<u2") * 257, "SS")
    path = write_dicom(tmp_path / "x.dcm", STORED, **HOUNSFIELD)
    update_dicom(path, is_implicit=is_implicit, VOILUTSequence=lut)
    np.testing.assert_array_equal(read_gray_pixels(path), [[0, 0, 50], [150, 255, 255]])


@pytest.mark.parametrize("is_implicit", [False, True])
def test_signed_full_range_modality_lut_does_not_overflow(tmp_path, is_implicit):
    lut = create_lut([0, -32768, 16], np.arange(2**16, dtype="<u2"), "SS")
    path = write_dicom(tmp_path / "x.dcm", np.array([[-32768, -19661, 19660, 32767]], np.int16))
    update_dicom(path, is_implicit=is_implicit, ModalityLUTSequence=lut)
    np.testing.assert_array_equal(read_gray_pixels(path), [[0, 51, 204, 255]])


@pytest.mark.parametrize(("dtype", "factor"), [("u1", 1), ("<u2", 1), ("<u2", 257)])
def test_palette_with_1024_entries_is_applied(tmp_path, dtype, factor):
    ramp, elements = np.arange(1024) // 4, []
    for name, table in {"Red": ramp, "Green": 255 - ramp, "Blue": 0 * ramp}.items():
        prefix, data = f"{name}PaletteColorLookupTable", (table * factor).astype(dtype).tobytes()
        elements += [(f"{prefix}Descriptor", "US", [1024, 0, 8 if factor == 1 else 16])]
        elements += [(f"{prefix}Data", "OW", data)]
    path = write_dicom(tmp_path / "x.dcm", np.array([[0, 400, 1023, 5000]], np.uint16))
    update_dicom(path, *elements, PhotometricInterpretation="PALETTE COLOR")
    expected = [[[0, 255, 0], [100, 155, 0], [255, 0, 0], [255, 0, 0]]]
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize(
    ("photometric", "value", "limit"),
    [("MONOCHROME2", -3000, -2000), ("MONOCHROME2", 2000, 3000), ("MONOCHROME1", 3000, 2000)],
)
def test_padding_range_is_black_and_outside_the_range(tmp_path, photometric, value, limit):
    padded = np.vstack([STORED, [value, (value + limit) // 2, limit]]).astype(np.int16)
    path = write_dicom(tmp_path / "x.dcm", padded, photometric)
    update_dicom(path, ("PixelPaddingValue", "SS", value), ("PixelPaddingRangeLimit", "SS", limit))
    expected = np.abs(np.array(MIN_MAX_SCALED) - 255 * (photometric == "MONOCHROME1"))
    np.testing.assert_array_equal(read_gray_pixels(path), [*expected, [0, 0, 0]])


def write_encapsulated(path, values, photometric, frame, transfer_syntax):
    dataset = pydicom.dcmread(write_dicom(path, values, photometric, BitsStored=12, HighBit=11))
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.add_new("PixelData", "OB", pydicom.encaps.encapsulate([bytes(frame)]))
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "YBR_FULL"])
def test_12_bit_jpeg_is_decoded_and_truncation_raises(tmp_path, photometric):
    expected = make_noise_image(0) if photometric == "YBR_FULL" else make_noise_image(0)[..., 0]
    values, path = expected * np.uint16(16), tmp_path / "x.dcm"
    frame = imagecodecs.jpeg8_encode(values, level=100, bitspersample=12, subsampling="444")
    write_encapsulated(path, values, photometric, frame, pydicom.uid.JPEGExtended12Bit)
    actual = np.asarray(read_image(path, Scaling((0, 4080))), int)
    assert np.abs(actual - np.atleast_3d(expected)).max() <= 1
    write_encapsulated(path, values, photometric, frame[:-200], pydicom.uid.JPEGExtended12Bit)
    with pytest.raises(UnreadableImageError, match="corrupt"):
        read_image(path)


@pytest.mark.parametrize(
    ("photometric", "offset"), [("MONOCHROME2", 0), ("MONOCHROME2", -2048), ("RGB", 0)]
)
def test_htj2k_is_decoded_losslessly(tmp_path, photometric, offset):
    expected = make_noise_image(0) if photometric == "RGB" else make_noise_image(0)[..., 0]
    values = (expected.astype(int) * 16 + offset).astype(np.int16 if offset else np.uint16)
    frame = imagecodecs.htj2k_encode(values, reversible=True)
    path = tmp_path / "x.dcm"
    write_encapsulated(path, values, photometric, frame, pydicom.uid.HTJ2KLossless)
    actual = np.asarray(read_image(path, Scaling((offset, offset + 4080))))
    assert (actual == np.atleast_3d(expected)).all()


def test_fallback_codec_is_not_registered_with_pydicom(tmp_path):
    syntax, values = pydicom.uid.HTJ2KLossless, make_noise_image(0)[..., 0].astype(np.uint16)
    original_plugins = pydicom.pixels.get_decoder(syntax).available_plugins
    frame = imagecodecs.htj2k_encode(values, reversible=True)
    read_image(write_encapsulated(tmp_path / "x.dcm", values, "MONOCHROME2", frame, syntax))
    assert pydicom.pixels.get_decoder(syntax).available_plugins == original_plugins


def test_non_image_objects_are_skipped_and_counted(tmp_path, capfd):
    write_dicom(tmp_path / "a/image.dcm", STORED)
    write_dicom(tmp_path / "a/private.dcm", STORED[::-1], SOPClassUID="1.2.3.4")
    write_dicom(tmp_path / "a/seg.dcm", STORED, SOPClassUID=pydicom.uid.SegmentationStorage)
    shutil.copy(get_pydicom_sample("test-SR.dcm"), tmp_path / "a/SR0001")
    shutil.copy(get_pydicom_sample("rtstruct.dcm"), tmp_path / "a/no_preamble.dcm")
    dataset = DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0)
    assert [x.path for x in dataset.examples] == ["a/image.dcm", "a/private.dcm"]
    assert not dataset.unreadable
    for paths in (tmp_path, sorted(tmp_path.glob("a/*"))):
        assert [file.name for file in find_images(paths)] == ["image.dcm", "private.dcm"]
    message = capfd.readouterr().err
    assert message.count("Skipped 3 non-image DICOM files") == message.count("1 Segmentation") == 3
    with pytest.raises(biacnet.UserError, match=r"seg\.dcm.*not an image"):
        find_images(tmp_path / "a/seg.dcm")


def write_scans(directory, get_patient_id):
    for index in range(24):
        pixels = make_noise_image(index, 40, 32)[..., 0] * np.uint16(16)
        tags = {"PatientID": get_patient_id(index), "PatientName": "SECRET^NAME"}
        write_dicom(directory / ("healthy", "ill")[index // 12] / f"IM{index:02}", pixels, **tags)
    return directory


@pytest.mark.parametrize("identifier", ["", "Anonymous", "SAME"])
def test_placeholder_patient_id_creates_no_groups(tmp_path, identifier):
    dataset = DatasetIndex.from_config(
        biacnet.DataConfig(path=write_scans(tmp_path, lambda _: identifier)), 0
    )
    assert len({example.group for example in dataset.examples}) == 24


@pytest.mark.parametrize(
    ("identifier", "is_placeholder"),
    [
        *((x, True) for x in ("0", "000000", "N/A", "REMOVED", "Anon_Patient", "XXXX", "-")),
        *((x, False) for x in ("10", "001", "ANON7", "patient 3", "患者")),
    ],
)
def test_placeholder_is_ignored_among_real_patient_ids(tmp_path, identifier, is_placeholder):
    for index, patient in enumerate([identifier, identifier, "P1", "P1", "P2"]):
        tags = {"SpecificCharacterSet": "ISO_IR 192", "PatientID": patient}
        write_dicom(tmp_path / f"a/{index}.dcm", make_noise_image(index)[..., 0], **tags)
    examples = DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0).examples
    assert len({example.group for example in examples}) == 3 + is_placeholder


def test_class_wide_patient_id_is_a_placeholder_unless_it_has_few_studies(tmp_path):
    for index in range(18):
        label = "abc"[index // 6]
        tags = {
            "PatientID": {"a": "SITE_A", "b": "P1", "c": f"Q{index // 3}"}[label],
            "StudyInstanceUID": f"1.2.{index // 3 if label == 'b' else 100 + index}",
        }
        write_dicom(tmp_path / f"{label}/{index}.dcm", make_noise_image(index)[..., 0], **tags)
    examples = DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0).examples
    assert [len({x.group for x in examples if x.label == label}) for label in "abc"] == [6, 1, 2]


def test_dicom_training_groups_by_patient_disables_flips_and_writes_no_tags(tmp_path, cli):
    data, run = write_scans(tmp_path / "data", lambda n: f"SECRET{n // 2}"), tmp_path / "run"
    options = make_test_options(
        {"train.epochs": 1, "data.window": "500,3000", "augment.enabled": False}
    )
    result = cli("train", "--data", data, "--out", run, *options)
    assert result.status == 0 and "in 12 groups" in result.err
    splits = [row["split"] for row in read_csv(run / "splits.csv")]
    assert splits[::2] == splits[1::2]
    assert (
        json.loads((run / "config.json").read_text())["resolved"]["augment_preset"] == "radiograph"
    )
    outputs = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert not any(b"SECRET" in x for x in [*outputs, result.err.encode(), result.out.encode()])

    classifier, expected = biacnet.load(run), read_probabilities(run / "predictions.csv")
    assert classifier.description.preprocessing.window == (500, 3000)
    predicted = classifier.predict([data / path for path in expected]).probabilities
    np.testing.assert_allclose(predicted, list(expected.values()), atol=1e-6)

    train_index = int(
        next(x["path"] for x in read_csv(run / "splits.csv") if x["split"] == "train")[-2:]
    )
    for index, patient in enumerate([f"SECRET{train_index // 2}", "NEW1", "NEW2"]):
        pixels = make_noise_image(100 + index)[..., 0] * np.uint16(16)
        write_dicom(tmp_path / "external/ill" / f"{index}.dcm", pixels, PatientID=patient)
    assert biacnet.evaluate(run, tmp_path / "external")["test_unseen"]["n"] == 2

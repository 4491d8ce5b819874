"""Intensity ranges that are fitted on the training split, and the preset for grayscale data."""

import json
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import AugmentConfig
from biacnet_jax.config.resolved import resolve_augment_config
from biacnet_jax.data import image_metadata
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.decoding.images import read_image
from biacnet_jax.data.decoding.scaling import IntensityRange, Scaling, fit_intensity_ranges
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.data.summary import format_dataset_summary
from biacnet_jax.interop.pretrained import load_pretrained_weights
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.training.setup import resume_run
from biacnet_jax.training.trainer import Trainer
from tests.helpers import (
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_test_config,
    read_probabilities,
    write_dicom,
)

BOUNDS = {"dark": (900, 960), "bright": (1700, 2900)}
RANGE = IntensityRange("16-bit", 896, 2944)


def create_values(seed, low, high, dtype=np.uint16):
    return np.random.default_rng(seed).uniform(low, high, (32, 32)).astype(dtype)


def write_tiff(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values)


@pytest.fixture
def data_directory(tmp_path):
    for index in range(24):
        split, label = ("train", "train", "val", "test")[index // 6], list(BOUNDS)[index % 2]
        path = tmp_path / "data" / split / label / f"{index}.tif"
        write_tiff(path, create_values(index, *BOUNDS[label]))
    return tmp_path / "data"


def load_dataset(data_directory, **settings):
    config = biacnet.DataConfig(path=data_directory, **settings)
    return DatasetIndex.from_config(config, 32).split_and_scale()


def get_pixels(dataset):
    return dict(zip((x.path for x in dataset.examples), dataset.cache.eval_images, strict=True))


def test_cache_and_reader_preserve_intensity_differences(data_directory):
    dataset = load_dataset(data_directory)
    assert dataset.preprocessing.intensity_ranges == (RANGE,)
    assert "896 to 2944" in "".join(format_dataset_summary(dataset))
    assert "896 to 2944" in dataset.preprocessing.describe_resizing()
    for path, pixels in get_pixels(dataset).items():
        expected = (tifffile.imread(data_directory / path) - 896) * (255 / 2048)
        np.testing.assert_allclose(pixels[..., 0], expected, atol=0.501)
        np.testing.assert_array_equal(
            pixels, read_image(data_directory / path, dataset.preprocessing.scaling)
        )


def test_outliers_and_test_images_do_not_affect_the_range(data_directory):
    before = get_pixels(load_dataset(data_directory))
    for path in data_directory.glob("train/*/*.tif"):
        values = tifffile.imread(path)
        values[0, :2] = 65535, 0
        write_tiff(path, values)
    write_tiff(data_directory / "train/dark/outlier.tif", create_values(50, 0, 65535))
    for index in range(5):
        write_tiff(
            data_directory / f"test/bright/x{index}.tif", create_values(60 + index, 5000, 9000)
        )
    dataset = load_dataset(data_directory)
    after = get_pixels(dataset)
    for path, pixels in before.items():
        np.testing.assert_array_equal(after[path][1:], pixels[1:])
    assert len(dataset.find_out_of_range_paths()) == 6 and not dataset.find_blank_paths()


def test_window_overrides_the_fit(data_directory):
    dataset = load_dataset(data_directory, window=(0, 5100))
    assert dataset.preprocessing.intensity_ranges == ()
    expected = tifffile.imread(data_directory / "test/dark/18.tif") / 20
    np.testing.assert_allclose(
        get_pixels(dataset)["test/dark/18.tif"][..., 0], expected, atol=0.501
    )


def test_each_encoding_has_a_range_and_8_bit_images_are_decoded_once(
    data_directory, cache_directory
):
    for index in range(3):
        write_tiff(
            data_directory / f"train/dark/f{index}.tif", create_values(30 + index, 0, 1, np.float32)
        )
        values = create_values(40 + index, 0, 1024)
        write_dicom(data_directory / f"train/dark/d{index}.dcm", values, BitsStored=10, HighBit=9)
    Image.fromarray(make_noise_image(0, 32, 32) // 2).save(data_directory / "train/dark/rgb.png")
    with mock.patch.object(
        image_metadata, "decode_image", wraps=image_metadata.decode_image
    ) as decode:
        dataset = load_dataset(data_directory)
        assert [call.args[1] for call in decode.call_args_list].count("train/dark/rgb.png") == 1
        decode.reset_mock()
        load_dataset(data_directory, split_seed=1)
        decode.assert_not_called()
    assert dataset.preprocessing.intensity_ranges == (RANGE, ("10-bit", 0, 1024), ("float", 0, 1))
    np.testing.assert_array_equal(
        get_pixels(dataset)["train/dark/rgb.png"], make_noise_image(0, 32, 32) // 2
    )
    row_count = sum(np.load(x).shape[0] for x in cache_directory.glob("images/*/eval_images.npy"))
    assert row_count == 31 + 1


def test_image_metadata_does_not_depend_on_the_range(data_directory):
    dataset = load_dataset(data_directory)
    for ranges in ((IntensityRange("16-bit", 0, 9),), None):
        file, scaling = dataset.examples[0].file, Scaling(ranges=ranges)
        decoded = image_metadata.read_image_with_metadata(file, scaling)
        assert decoded.metadata == dataset.cache.metadata[0]


def fit_from_bounds(bounds, labels, inherited=()):
    intensity_stats = np.repeat(np.array(bounds, float), 2, axis=1)
    return fit_intensity_ranges(
        np.full(len(labels), "16-bit"), intensity_stats, np.array(labels), inherited
    )


def test_rare_class_is_not_trimmed_as_outliers():
    ranges = fit_from_bounds([(0, 100)] * 997 + [(0, 4096)] * 3, [0] * 997 + [1] * 3)
    assert ranges == (("16-bit", 0, 4096),)


def test_sparse_signal_is_fitted_from_minimum_and_maximum():
    intensity_stats = np.array([[0, 0, 0, 512]] * 3, float)
    ranges = fit_intensity_ranges(np.full(3, "float"), intensity_stats, np.zeros(3), ())
    assert ranges == (("float", 0, 512),)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((1024, 2048), RANGE[1:]), ((1024, 4096), (1024, 4096)), ((1024, 1056), (1024, 1056))],
)
def test_fine_tuning_keeps_a_compatible_range(bounds, expected):
    assert fit_from_bounds([bounds] * 3, [0] * 3, (RANGE,)) == (("16-bit", *expected),)


@pytest.mark.parametrize(
    ("values", "mean", "warning"),
    [
        (create_values(0, 900, 960), 4.2, ""),
        (create_values(0, 900, 960, np.float32), 4.2, ""),
        (create_values(0, 0, 1, np.float32), 131.3, "match no training range"),
        (create_values(0, 20000, 60000), 255, "clipped or flat in the range 896 to 2944"),
        (create_values(0, 0, 255), 0, "clipped or flat"),
    ],
)
def test_new_data_outside_the_range_is_reported(capfd, values, mean, warning):
    assert np.mean(read_image(values, Scaling(ranges=(RANGE,)))) == pytest.approx(mean, abs=0.3)
    message = capfd.readouterr().err
    assert warning in message and bool(message) == bool(warning)


def test_stored_model_without_ranges_keeps_its_scaling():
    content = json.loads(json.dumps(make_model_metadata(make_model_config()).to_dict()))
    content["preprocessing"]["intensity_ranges"] = [list(RANGE)]
    preprocessing = ModelMetadata.from_dict(content).preprocessing
    assert {preprocessing} == {Preprocessing(64, intensity_ranges=(RANGE,))}
    del content["preprocessing"]["intensity_ranges"]
    values = create_values(0, 0, 2550)
    values[0, :2] = 0, 25500
    legacy = read_image(values, ModelMetadata.from_dict(content).preprocessing.scaling)
    np.testing.assert_allclose(np.asarray(legacy)[..., 0], values / 100, atol=0.501)
    assert np.mean(read_image(values)) == pytest.approx(128, abs=4)


@pytest.mark.parametrize(
    ("mode", "expected"), [("L", "radiograph"), ("annotated", "radiograph"), ("RGB", "paper")]
)
def test_grayscale_dataset_selects_the_radiograph_preset(tmp_path, mode, expected):
    (tmp_path / "a").mkdir()
    for seed in range(3):
        image = Image.fromarray(make_noise_image(seed, 64, 64)).convert(
            "RGB" if mode == "RGB" else "L"
        )
        if mode == "annotated":
            image = image.convert("RGB")
            image.paste("yellow", (0, 0, 12, 12))
        image.save(tmp_path / f"a/{seed}.jpg")
    metadata = DatasetIndex.from_config(biacnet.DataConfig(path=tmp_path), 0).cache.metadata
    is_radiograph = image_metadata.is_radiograph_data(metadata)
    assert resolve_augment_config(AugmentConfig(), is_radiograph).preset == expected


@pytest.mark.slow
def test_every_command_uses_the_stored_range(data_directory, tmp_path, capfd):
    config = make_test_config(data_directory, {"train.epochs": 1, "explain.images": 1})
    run = biacnet.train(config, tmp_path / "run").folder
    assert "Intensity range, black to white: 896 to 2944" in capfd.readouterr().err
    classifier, expected = biacnet.load(run), read_probabilities(run / "predictions.csv")
    assert classifier.description.preprocessing.intensity_ranges == (RANGE,)
    paths = [data_directory / path for path in expected]
    for result in (classifier.predict(paths), classifier.explain(paths)):
        np.testing.assert_allclose(result.probabilities, list(expected.values()), atol=1e-5)
    biacnet.evaluate(run, out=tmp_path / "results")
    evaluated = read_probabilities(tmp_path / "results/predictions.csv")
    np.testing.assert_allclose(list(evaluated.values()), list(expected.values()), atol=1e-5)
    assert "896 to 2944" in biacnet.check(config, tmp_path / "check").text
    fine_tuning = config.override({"model.backbone": str(run), "model.pretrained": True})
    metadata, _ = load_pretrained_weights(fine_tuning, classifier.classes)
    assert metadata.preprocessing.scaling.ranges == (RANGE,)


@pytest.mark.slow
def test_run_of_an_earlier_release_resumes_with_its_preset_and_scaling(data_directory, tmp_path):
    config, run = make_test_config(data_directory), tmp_path / "run"
    with (
        mock.patch.object(Trainer, "run_training", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        biacnet.train(config, run)
    content = json.loads((run / "config.json").read_text())
    assert content["resolved"]["augment_preset"] == "radiograph"
    content["resolved"]["augment_preset"] = "paper"
    del content["resolved"]["preprocessing"]["intensity_ranges"]
    (run / "config.json").write_text(json.dumps(content))
    with BackgroundCompiler() as compiler, mock.patch.object(compiler, "compile"):
        setup = resume_run(RunDirectory(run), config.resolve_paths(), compiler)
    assert setup.step_builder.config.augment.preset == "paper"
    assert (np.ptp(setup.dataset.cache.eval_images, axis=(1, 2, 3)) == 255).all()

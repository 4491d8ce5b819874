import sys
import zipfile
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

from biacnet_jax import Config, ModelConfig
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import STREAM_SWITCHES
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.models.weights import get_abstract_state
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.csv_files import read_csv

ROOT = Path(__file__).parents[1]
BIACNET = [sys.executable, "-m", "biacnet_jax"]
TEST_SETTINGS = {
    "model.backbone": "vit_debug",
    "model.pretrained": False,
    "model.image_size": 32,
    "train.epochs": 3,
    "train.batch_size": 8,
    "train.learning_rate": 3e-3,
    "train.precision": "float32",
    "explain.images": 2,
}
NO_STREAMS = dict.fromkeys(STREAM_SWITCHES, False)


def make_test_config(data, changes=None):
    return Config().override(TEST_SETTINGS | {"data.path": data} | (changes or {}))


def make_test_options(changes=None):
    settings = TEST_SETTINGS | (changes or {})
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def make_model_config(**changes):
    settings = {"backbone": "vit_debug", "image_size": 64, "num_classes": 3} | changes
    return ModelConfig(**settings).resolve_defaults()


def make_model_metadata(config, classes=None):
    classes = classes or tuple(f"class {index}" for index in range(config.num_classes))
    return ModelMetadata(classes, config, Preprocessing(config.image_size), "a test")


def make_random_weights(config, seed=0):
    """No weight has its initial value, so every layer affects the output."""
    rng = np.random.default_rng(seed)

    def sample_weight(name, abstract):
        if name.endswith(".num_batches_tracked"):
            return np.array(7, np.int32)
        noise = rng.standard_normal(abstract.shape, np.float32)
        if name.endswith("kernel"):
            return noise / np.float32(np.sqrt(np.prod(abstract.shape[:-1])))
        base = 1 if name.endswith((".scale", ".var")) else 0.5 if not abstract.shape else 0
        return np.asarray(base + 0.1 * noise, np.float32)

    return {name: sample_weight(name, x) for name, x in get_abstract_state(config).items()}


def make_labeled_predictions(labels, logits, classes, groups=None):
    groups = groups or [f"image {row}" for row in range(len(labels))]
    return LabeledPredictions(
        Predictions(MulticlassTask(tuple(classes)), np.asarray(logits)), list(labels), list(groups)
    )


def make_noise_image(seed, height=24, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def write_images(directory, names):
    """Writes a different image under each name."""
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_noise_image(seed)).save(directory / name)
    return directory


def zip_directory(directory, archive, prefix=""):
    with zipfile.ZipFile(archive, "w") as file:
        for path in sorted(directory.rglob("*")):
            file.write(path, prefix + path.relative_to(directory).as_posix())
    return archive


def read_probabilities(table):
    """Returns each path's probabilities in a predictions file."""
    return {
        row["path"]: [float(cell) for column, cell in row.items() if column.startswith("p_")]
        for row in read_csv(table)
    }


def assert_user_error(result, *words):
    assert result.status == 1, result.err
    message = result.err[result.err.index("Error: ") :]
    assert all(str(word) in message for word in words), message


def assert_same_result(run, expected_run):
    """Compares bit for bit, apart from the timings."""
    for name in ("predictions.csv", "metrics.json", "model/weights.safetensors"):
        assert (run / name).read_bytes() == (expected_run / name).read_bytes(), name
    first, second = (
        [row | {"images_per_second": None} for row in read_csv(x / "history.csv")]
        for x in (run, expected_run)
    )
    assert first == second


def write_dicom(path, pixels, kind="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, kind, bits_stored=8 * pixels.itemsize)
    for name, value in tags.items():
        setattr(dataset, name, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path

import errno
import os
import struct
from pathlib import Path
from unittest import mock

import imagecodecs
import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.decoding.images import read_image
from biacnet_jax.data.decoding.scaling import Scaling
from biacnet_jax.data.sources import load_examples
from tests.helpers import make_noise_image

IMAGES = np.stack([make_noise_image(seed) for seed in range(4)])


@pytest.fixture
def prepared_directory(tmp_path, monkeypatch):
    """A dataset that is prepared on disk, but is not in TFDS's registry."""
    with tfds.core.registered.skip_registration():

        class Scans(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "scan": tfds.features.Image(),
                    "finding": tfds.features.ClassLabel(names=["healthy", "diseased"]),
                    "patient_id": tfds.features.Text(),
                }
                features = tfds.features.FeaturesDict(features)
                return tfds.core.DatasetInfo(
                    builder=self, features=features, disable_shuffling=True
                )

            def _split_generators(self, _):
                labels = {"train": [0, 1, 1], "validation": [0], "test": [-1]}
                return {name: self._generate_examples(x) for name, x in labels.items()}

            def _generate_examples(self, labels):
                for index, label in enumerate(labels):
                    png = imagecodecs.png_encode(IMAGES[index])
                    yield index, {"scan": png, "finding": label, "patient_id": f"p{index // 2}"}

    builder = Scans(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return Path(builder.data_dir)


def convert_to_tfrecord(directory):
    for shard in directory.glob("*.array_record-*"):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = (struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        Path(str(shard).replace(".array_record", ".tfrecord")).write_bytes(b"".join(framed))
        shard.unlink()
    info = directory / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


@pytest.mark.parametrize(
    "convert_format", [Path, convert_to_tfrecord], ids=["array_record", "tfrecord"]
)
def test_tfds_dataset_loads_by_name_and_by_directory(prepared_directory, convert_format, capfd):
    convert_format(prepared_directory)
    for name in ("scans", prepared_directory):
        examples = load_examples(DataConfig(path=f"tfds:{name}"))
        assert [(x.split, x.label, x.group) for x in examples] == [
            ("train", "healthy", "p0"),
            ("train", "diseased", "p0"),
            ("train", "diseased", "p1"),
            ("val", "healthy", "p0"),
        ]
        np.testing.assert_array_equal(read_image(examples[2].file), IMAGES[2])
    assert "skipped 1 unlabeled image in the split test" in capfd.readouterr().err


def test_float32_images_preserve_values(tmp_path):
    class FloatScans(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(24, 32, 1), dtype=np.float32),
                "label": tfds.features.ClassLabel(names=["a", "b"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            # TFDS needs TensorFlow to encode an array, so this is the PNG that it would store.
            values = IMAGES[0, ..., :1] / np.float32(255) - 3
            yield 0, {"image": imagecodecs.png_encode(values.view(np.uint8)), "label": 0}

    builder = FloatScans(data_dir=tmp_path, file_format="array_record")
    with mock.patch.object(tfds.features.Image, "encode_example", lambda _, content: content):
        builder.download_and_prepare()
    [example] = load_examples(DataConfig(path=f"tfds:{builder.data_dir}"))
    assert (np.asarray(read_image(example.file, Scaling((-3, -2)))) == IMAGES[0, ..., :1]).all()


def test_unknown_tfds_name_raises_user_error(prepared_directory):
    with pytest.raises(UserError, match=r"tfds:scanz.*TFDS_DATA_DIR"):
        load_examples(DataConfig(path="tfds:scanz"))


def test_full_disk_error_names_tfds_data_directory(tmp_path, monkeypatch):
    class FullDiskScans(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"image": tfds.features.Image()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(UserError, match=f"{tmp_path} is full.*TFDS_DATA_DIR"):
        load_examples(DataConfig(path="tfds:full_disk_scans"))

"""TFDS builders for Kvasir and ISIC 2018. They use ArrayRecord, and need no TensorFlow."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core.utils import tqdm_utils
from tqdm import tqdm

from biacnet_jax.config import DataConfig
from biacnet_jax.data.decoding.images import read_bytes
from biacnet_jax.data.examples import Example, get_class_names
from biacnet_jax.data.sources import prepared
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASETS
from biacnet_jax.utils.console import create_progress_bar, suppress_logger
from biacnet_jax.utils.files import fsync_file, get_cache_directory
from biacnet_jax.utils.parallel import map_in_threads

# TFDS holds the examples of one shard in memory until it has counted them.
_EXAMPLES_PER_SHARD = 256
_KeyedExamples = Iterator[tuple[int, dict[str, Any]]]


def prepare_builder(builder: tfds.core.DatasetBuilder, **options: Any) -> None:
    """Calls `download_and_prepare` without TFDS's logs and progress bars."""
    had_progress_bar = tqdm_utils._active  # TFDS has no public getter for this global.
    tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(io.StringIO()), suppress_logger("absl"):
            download_config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=download_config, **options)
    finally:
        tfds.display_progress_bar(had_progress_bar)


class _UncompressedWriter(tfds.core.ExampleWriter):
    """Writes records without compression, which would not shrink JPEG data."""

    def write(self, path: os.PathLike[str], examples: Iterable[tuple[int, bytes]]) -> None:
        writer = ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")
        try:
            for _, record in examples:
                writer.write(record)
            writer.close()
        except RuntimeError as error:  # ArrayRecord's type for I/O errors.
            raise OSError(str(error)) from error
        fsync_file(Path(path))  # The archive is deleted once the records exist.


class PublicDatasetBuilder(tfds.core.ShardBasedBuilder):
    """Stores all images in one split, `train`, with their original bytes.

    A `GeneratorBasedBuilder` would pass them through TFDS's shuffler, even with shuffling disabled.
    That buffers 1 GB in memory, and needs TensorFlow to spill the rest to disk.
    """

    VERSION = tfds.core.Version(prepared.RECORDS_VERSION)

    def __init__(self, source: DataConfig | None = None) -> None:
        """`source.url` and `source.sha256` select the download."""
        self._dataset, self._source = PUBLIC_DATASETS[self.name], source or DataConfig()
        config_name = prepared.get_config_name(self.name, self._source)
        with suppress_logger("absl"):
            super().__init__(
                config=tfds.core.BuilderConfig(name=config_name, version=self.VERSION),
                data_dir=get_cache_directory("tfds"),
                file_format="array_record",
            )

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(),
            "path": tfds.features.Text(),
            "group": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self._dataset.title,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage=self._dataset.homepage,
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _example_writer(self) -> tfds.core.ExampleWriter:
        return _UncompressedWriter(self.info.file_format)

    def _shard_iterators_per_split(
        self, dl_manager: object
    ) -> dict[str, list[Callable[[], _KeyedExamples]]]:
        examples = self._dataset.download_examples(self._source)
        self.info.features["label"].names = get_class_names(examples)
        self.info.metadata.update(prepared.build_metadata(examples))
        bar = create_progress_bar(f"Preparing {self._dataset.title}", total=len(examples))
        starts = range(0, len(examples), _EXAMPLES_PER_SHARD)
        return {"train": [partial(_generate_shard, examples, start, bar) for start in starts]}


def _generate_shard(examples: Sequence[Example], start: int, bar: tqdm) -> _KeyedExamples:
    shard = examples[start : start + _EXAMPLES_PER_SHARD]
    images = map_in_threads(read_bytes, (example.file for example in shard))
    for index, (x, image) in enumerate(zip(shard, images, strict=True), start):
        yield index, {"image": image, "label": x.label, "path": x.path, "group": x.group}
        bar.update()
    if start + len(shard) == len(examples):
        bar.close()


# TFDS derives `name` from the class name. It is the key in `PUBLIC_DATASETS`, the `tfds:` source
# and the directory in the cache, so these class names must not change.
class Kvasir(PublicDatasetBuilder):
    pass


class KvasirV2(PublicDatasetBuilder):
    pass


class Isic2018(PublicDatasetBuilder):
    pass


class Isic2018Test(PublicDatasetBuilder):
    pass


BUILDERS = {builder.name: builder for builder in (Kvasir, KvasirV2, Isic2018, Isic2018Test)}

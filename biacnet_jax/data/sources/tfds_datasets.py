"""Image classification datasets of TensorFlow Datasets (TFDS), read without TensorFlow."""

import hashlib
import io
import logging
import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tensorflow_datasets as tfds
import tifffile

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Example, parse_split_name
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.builders import prepare_builder
from biacnet_jax.data.sources.tables.group_columns import rank_group_columns
from biacnet_jax.errors import UserError, format_count, suggest_name
from biacnet_jax.utils.console import create_progress_bar, suppress_logger
from biacnet_jax.utils.files import get_cache_directory
from biacnet_jax.utils.locking import hold_lock
from biacnet_jax.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

RecordReader = Callable[[], dict[str, Any]]


def load_tfds_examples(name: str, config: DataConfig) -> list[Example]:
    """Returns the labeled examples of the train, validation and test splits.

    Args:
        name: A registered dataset, a dataset prepared in TFDS_DATA_DIR, or a prepared directory.
        config: Selects the image, label and group features.
    """
    builder = _load_prepared_builder(name)
    features = builder.info.features
    # With a label table, the column keys refer to that table and not to the features.
    keys = DataConfig() if config.labels else config
    image = _select_feature(builder, tfds.features.Image, keys.file_column, "data.file_column")
    label = _select_feature(
        builder, tfds.features.ClassLabel, keys.label_column, "data.label_column"
    )
    group = _select_group_feature(builder, keys.group_column)
    classes, decoders = features[label].names, {image: tfds.decode.SkipDecoding()}
    read_content = _read_float_image if features[image].np_dtype == np.float32 else _read_feature

    examples: list[Example] = []
    for split_name in builder.info.splits:
        if (split := parse_split_name(split_name)) is None:
            logger.warning(
                f"tfds:{name}: skipped the split {split_name}, "
                "which is not train, validation or test"
            )
            continue
        with suppress_logger("absl"):
            readers = list(_iterate_records(builder, split_name, decoders))
        results = map_in_threads(partial(_read_with_checksum, image), readers)
        bar = create_progress_bar(f"Reading {split_name}", iterable=results, total=len(readers))
        unlabeled_count = 0
        for index, ((record, checksum), read) in enumerate(zip(bar, readers, strict=True)):
            if record[label] < 0:
                unlabeled_count += 1
                continue
            path = f"{split_name}/{index:06}"
            file = FileEntry(path, checksum, partial(read_content, read, image))
            group_name = _to_text(record[group]) if group else ""
            examples.append(Example(file, classes[record[label]], group_name or path, split))
        if unlabeled_count:
            logger.warning(
                f"tfds:{name}: skipped {format_count(unlabeled_count, 'unlabeled image')} "
                f"in the split {split_name}"
            )
    if not examples:
        raise UserError(
            f"tfds:{name} has no labeled train, validation or test split. "
            "Pass another dataset as --data."
        )
    return examples


def _load_prepared_builder(name: str) -> tfds.core.DatasetBuilder:
    data_directory = os.environ.get("TFDS_DATA_DIR")
    try:
        with suppress_logger("absl"):
            if (Path(name).expanduser() / "dataset_info.json").is_file():
                builder = tfds.builder_from_directory(Path(name).expanduser())
            else:
                builder = tfds.builder(name, data_dir=data_directory)
        if not builder.is_prepared():
            logger.info(f"Preparing tfds:{name} in {builder.data_dir}")
            with hold_lock(get_cache_directory("tfds") / f"{builder.name}.lock"):
                prepare_builder(builder, file_format="array_record")
    except UserError:
        raise
    except Exception as error:  # A dataset's builder may raise any exception type.
        if re.search("No space left|Not enough disk space|quota exceeded", str(error)):
            raise UserError(
                f"Could not prepare tfds:{name}: the disk of "
                f"{data_directory or '~/tensorflow_datasets'} is full. "
                "Free some space, or set TFDS_DATA_DIR to a directory on another disk."
            ) from error
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"tfds:{name} could not be loaded ({reason}). Check the name and TFDS_DATA_DIR. Many "
            "datasets, including those with a split above 1 GB, need TensorFlow to be prepared: "
            "run `tfds build NAME` once where it is installed."
        ) from error
    return builder


def _select_feature(
    builder: tfds.core.DatasetBuilder, feature_type: type, requested_name: str | None, key: str
) -> str:
    """Returns the name of a feature of `feature_type`. `key` is the config key that requests it."""
    names = [
        name for name, feature in builder.info.features.items() if isinstance(feature, feature_type)
    ]
    if not names:
        raise UserError(
            f"tfds:{builder.name} has no {feature_type.__name__}. Pass an image classification "
            "dataset."
        )
    supervised_keys = builder.info.supervised_keys or ()
    default_names = [name for name in names if name in supervised_keys] or names
    if requested_name in names or (requested_name is None and len(default_names) == 1):
        return requested_name or default_names[0]
    raise UserError(f"Set {key} to one of tfds:{builder.name}'s features: {', '.join(names)}.")


def _select_group_feature(builder: tfds.core.DatasetBuilder, requested_name: str | None) -> str:
    names = list(builder.info.features.keys())
    if requested_name is None:
        return next((names[index] for index in rank_group_columns(names)), "")
    if requested_name and requested_name not in names:
        raise UserError(
            f"data.group_column: there is no feature {requested_name}. "
            f"{suggest_name(requested_name, names)}"
        )
    return requested_name


def _iterate_records(
    builder: tfds.core.DatasetBuilder, split: str, decoders: dict
) -> Iterator[RecordReader]:
    """Yields one function per record, which reads that record."""
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        source = builder.as_data_source(split, decoders=decoders)
        yield from (partial(source.__getitem__, index) for index in range(len(source)))
        return

    def read_record(shard: Path, start: int, length: int) -> dict[str, Any]:
        with shard.open("rb") as file:
            content = os.pread(file.fileno(), length, start)
        return builder.info.features.deserialize_example_np(content, decoders=decoders)

    # TFDS needs TensorFlow to read TFRecord files. Each record consists of an 8-byte length, a
    # 4-byte checksum, the content and another 4-byte checksum.
    for shard in map(Path, builder.info.splits[split].filepaths):
        with shard.open("rb") as file:
            while header := file.read(12):
                [length] = struct.unpack_from("<Q", header.ljust(8))
                yield partial(read_record, shard, file.tell(), length)
                if file.seek(min(length, 2**40) + 4, os.SEEK_CUR) > shard.stat().st_size:
                    raise UserError(f"{shard} is truncated. Prepare the dataset again.")


def _read_with_checksum(image_feature: str, read: RecordReader) -> tuple[dict[str, Any], str]:
    record = read()
    return record, hashlib.sha256(record[image_feature]).hexdigest()


def _read_feature(read: RecordReader, name: str) -> bytes:
    return read()[name]


def _read_float_image(read: RecordReader, name: str) -> bytes:
    """Returns a TIFF file. TFDS stores the four bytes of each float32 as the channels of a PNG."""
    content = io.BytesIO()
    tifffile.imwrite(content, imagecodecs.png_decode(read()[name]).view("<f4")[..., 0])
    return content.getvalue()


def _to_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

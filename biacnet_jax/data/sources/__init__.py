"""Data sources. Each one returns the same table of examples."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from biacnet_jax.config import DataConfig
from biacnet_jax.config.schema import TFDS_PREFIX
from biacnet_jax.data.examples import Example, get_class_names, normalize_name, to_nfc
from biacnet_jax.data.listing import DataListing, FileEntry
from biacnet_jax.data.sources.class_directories import list_images, load_directory_examples
from biacnet_jax.data.sources.masks import remove_masks
from biacnet_jax.data.sources.medmnist import load_medmnist_examples
from biacnet_jax.data.sources.prepared import load_prepared_examples
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASETS
from biacnet_jax.data.sources.split_directories import assign_splits_by_file_name
from biacnet_jax.data.sources.synthetic import IMAGE_SUBDIRECTORY, prepare_synthetic_dataset
from biacnet_jax.data.sources.tables.image_tables import create_listing, load_raw_tables
from biacnet_jax.data.sources.tables.label_tables import load_table_examples
from biacnet_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)


def load_examples(config: DataConfig) -> list[Example]:
    """Returns the examples of the source that `config` selects, sorted by path."""
    listing = create_listing(config)
    is_tfds = str(config.path).startswith(TFDS_PREFIX)
    if tables := load_raw_tables(config, listing):
        images = remove_masks(list_source_images(config, listing), config.mask_directories)
        examples = load_table_examples(images, tables, config)
    elif config.default_label:
        raise UserError("data.default_label needs a table of 0/1 columns. Pass --labels CSV.")
    elif (config.label_column or config.group_column) and not is_tfds:
        raise UserError("data.label_column and data.group_column need a table. Pass --labels CSV.")
    else:
        examples = _load_source_examples(config, listing)
    examples = _normalize_labels(examples)
    if config.split_column is None:
        examples = assign_splits_by_file_name(examples)
    _check_label_spelling(examples)
    logger.debug(f"Loaded {len(examples):,} examples from {config.path or config.dataset}")
    return sorted(examples, key=lambda example: example.path)


def list_source_images(config: DataConfig, listing: DataListing | None = None) -> list[FileEntry]:
    """Returns every image of the source, labeled or not. `listing` is that of `data.path`."""
    listing = listing or create_listing(config)
    path, is_public = config.path, config.dataset in PUBLIC_DATASETS and not config.labels
    if path and not (is_public or path.startswith(TFDS_PREFIX) or _is_medmnist(path)):
        return list_images(listing, inside_archives=True)
    return [example.file for example in _load_source_examples(config, listing)]


def _is_medmnist(path: str) -> bool:
    return path.lower().endswith(".npz")


def _load_source_examples(config: DataConfig, listing: DataListing) -> list[Example]:
    """Returns the examples of a source that has its own labels, without a label table."""
    if config.path and config.path.startswith(TFDS_PREFIX):
        if (name := config.path.removeprefix(TFDS_PREFIX)) in PUBLIC_DATASETS:
            return _load_public_examples(name, replace(config, path=None))
        # TFDS is slow to import.
        from biacnet_jax.data.sources.tfds_datasets import load_tfds_examples

        return load_tfds_examples(name, config)
    if config.dataset in PUBLIC_DATASETS:
        return _load_public_examples(config.dataset, config)
    if config.url or config.sha256:
        raise UserError(
            "data.url and data.sha256 apply to Kvasir and ISIC 2018 only. "
            "Download your own images, and pass them as --data."
        )
    if config.path and _is_medmnist(config.path):
        return load_medmnist_examples(Path(config.path))
    if config.path and Path(config.path, "features.json").is_file():
        raise UserError(f"{config.path} is a TFDS dataset. Pass --data {TFDS_PREFIX}{config.path}")
    if config.path:
        return load_directory_examples(listing, config)
    if config.dataset == "synthetic":
        directory = prepare_synthetic_dataset()
        logger.warning(f"The images are synthetic, and do not represent real lesions: {directory}")
        return load_directory_examples(DataListing(directory / IMAGE_SUBDIRECTORY))
    raise UserError("data.path is not set. Pass --data with the images.")


def _load_public_examples(name: str, config: DataConfig) -> list[Example]:
    """Reads a local copy in place, and otherwise the downloaded dataset's prepared records."""
    dataset = PUBLIC_DATASETS[name]
    if config.path:
        examples = dataset.list_local_examples(Path(config.path), config.sha256)
    else:
        examples = load_prepared_examples(name, config)
    if len(examples) != dataset.image_count:
        logger.warning(
            f"This copy has {len(examples):,} images. "
            f"The published {dataset.title} has {dataset.image_count:,}."
        )
    return examples


def _normalize_labels(examples: list[Example]) -> list[Example]:
    """Converts the labels to NFC, because macOS writes directory names in NFD."""
    labels = {name: to_nfc(name) for name in get_class_names(examples)}
    return [
        x if labels[x.label] == x.label else replace(x, label=labels[x.label]) for x in examples
    ]


def _check_label_spelling(examples: list[Example]) -> None:
    names_by_key = defaultdict(list)
    for name in get_class_names(examples):
        names_by_key[normalize_name(name)].append(repr(name))
    if conflicts := [" and ".join(names) for names in names_by_key.values() if len(names) > 1]:
        raise UserError(
            "These class names differ only in letter case, spaces or a trailing .0. Use one "
            f"spelling or, if they are different classes, rename one:{format_list(conflicts)}"
        )

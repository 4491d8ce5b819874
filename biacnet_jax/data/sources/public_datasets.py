"""Kvasir and ISIC 2018 in their official layouts, downloaded or read from a local copy."""

import abc
import csv
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Example
from biacnet_jax.data.listing import (
    DataListing,
    FileEntry,
    create_file_entry,
    filter_images,
    list_files,
)
from biacnet_jax.data.sources.class_directories import load_directory_examples
from biacnet_jax.data.sources.download import download_file
from biacnet_jax.data.sources.tables.one_hot import decode_one_hot
from biacnet_jax.errors import UserError, format_list

KVASIR_URL = "https://datasets.simula.no/downloads/kvasir/"
ISIC_URL = "https://isic-archive.s3.amazonaws.com/challenges/2018/"
PUBLIC_DATASET_CLASSES = {
    "kvasir": (
        "dyed-lifted-polyps",
        "dyed-resection-margins",
        "esophagitis",
        "normal-cecum",
        "normal-pylorus",
        "normal-z-line",
        "polyps",
        "ulcerative-colitis",
    ),
    "isic2018": ("AKIEC", "BCC", "BKL", "DF", "MEL", "NV", "VASC"),
}


class Download(NamedTuple):
    url: str
    checksum: str | None


@dataclass(frozen=True)
class PublicDataset(abc.ABC):
    """A dataset that `data.dataset` or `tfds:NAME` selects by name."""

    title: str
    homepage: str
    image_count: int

    @abc.abstractmethod
    def list_downloads(self, config: DataConfig) -> list[Download]:
        """Returns the URL and checksum of each file, from the mirror in `data.url` if set."""

    @abc.abstractmethod
    def download_examples(self, config: DataConfig) -> list[Example]:
        """Downloads the files into the cache, and returns their examples."""

    @abc.abstractmethod
    def list_local_examples(self, source: Path, sha256: str | None) -> list[Example]:
        """Returns the examples of a local copy, whose archive must match `sha256` if set."""


@dataclass(frozen=True)
class KvasirRelease(PublicDataset):
    archive_name: str

    def list_downloads(self, config: DataConfig) -> list[Download]:
        checksum = config.sha256 and f"sha256:{config.sha256}"
        return [Download(config.url or KVASIR_URL + self.archive_name, checksum)]

    def download_examples(self, config: DataConfig) -> list[Example]:
        [archive] = self.list_downloads(config)
        return load_directory_examples(DataListing(download_file(*archive)))

    def list_local_examples(self, source: Path, sha256: str | None) -> list[Example]:
        archive = source / self.archive_name
        source = next(filter(Path.exists, (archive, archive.with_suffix(""))), source)
        _verify_archive(source, sha256)
        return load_directory_examples(DataListing(source))


@dataclass(frozen=True)
class IsicSubset(PublicDataset):
    """The training set or the test set of ISIC 2018, task 3."""

    file_prefix: str
    images_sha256: str
    table_checksums: dict[str, str]
    """The checksum of each table, by the part of its file name after `file_prefix`."""

    def list_downloads(self, config: DataConfig) -> list[Download]:
        url = config.url or ISIC_URL
        sha256 = (config.sha256 or self.images_sha256).lower()
        # Another release of the images may have different tables.
        is_official = sha256 == self.images_sha256
        tables = [
            Download(urljoin(url, self.file_prefix + name), checksum if is_official else None)
            for name, checksum in self.table_checksums.items()
        ]
        images_url = f"{url}{self.file_prefix}Input.zip" if url.endswith("/") else url
        return [*tables, Download(images_url, f"sha256:{sha256}")]

    def download_examples(self, config: DataConfig) -> list[Example]:
        files = []
        for download in self.list_downloads(config):
            path, name = download_file(*download), Path(download.url).name
            files += [create_file_entry(path, name)] if path.suffix == ".csv" else list_files(path)
        return _label_isic_images(files, self, config.url or ISIC_URL)

    def list_local_examples(self, source: Path, sha256: str | None) -> list[Example]:
        files = list_files(source)
        _verify_archive(source / f"{self.file_prefix}Input.zip", sha256)
        for archive in (
            source / f"{self.file_prefix}{name}.zip" for name in ("Input", "GroundTruth")
        ):
            if archive.is_file():
                files += list_files(archive)
        # The directories of other ISIC tasks have different images with the same names.
        official = [file for file in files if f"{self.file_prefix}Input/" in file.path]
        return _label_isic_images(files + official, self, str(source))


_KVASIR_HOMEPAGE = "https://datasets.simula.no/kvasir/"
_ISIC_HOMEPAGE = "https://challenge.isic-archive.com/data/"
PUBLIC_DATASETS: dict[str, PublicDataset] = {
    "kvasir": KvasirRelease("Kvasir", _KVASIR_HOMEPAGE, 4000, "kvasir-dataset.zip"),
    "kvasir_v2": KvasirRelease("Kvasir v2", _KVASIR_HOMEPAGE, 8000, "kvasir-dataset-v2.zip"),
    "isic2018": IsicSubset(
        "ISIC 2018",
        _ISIC_HOMEPAGE,
        10_015,
        "ISIC2018_Task3_Training_",
        "4151b6de5e31eb21586732d2dc0df047737501d5f5333cb52b071ad704364cc0",
        {
            "GroundTruth.zip": "md5:8302427e4ce0c107559531b9f444abe9",
            "LesionGroupings.csv": (
                "sha256:b0352393dc54843e39a7c108781c54cc8a0ef282240330ac239a88c46ea0cc0f"
            ),
        },
    ),
    "isic2018_test": IsicSubset(
        "ISIC 2018 test set",
        _ISIC_HOMEPAGE,
        1512,
        "ISIC2018_Task3_Test_",
        "aa90bd5308259bf5fdcc6048b09dd70416d527d1200e5148aef8ae94f8678b60",
        {
            "GroundTruth.zip": (
                "sha256:461561de4d490b9f44bd6f2efd87046cd91ac7ee430ef8e97443c7c33b2912ce"
            )
        },
    ),
}


def _verify_archive(archive: Path, sha256: str | None) -> None:
    if sha256 is None:
        return
    if archive.is_file():
        with archive.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == sha256.lower():
                return
    raise UserError(
        f"{archive} is not an archive with the checksum in data.sha256. "
        "Download it again, or change data.sha256."
    )


def _label_isic_images(files: list[FileEntry], subset: IsicSubset, source: str) -> list[Example]:
    is_test = subset is PUBLIC_DATASETS["isic2018_test"]
    rows = _read_rows_by_image(
        files, subset, "GroundTruth", PUBLIC_DATASET_CLASSES["isic2018"], source
    )
    if is_test:  # Its lesion identifiers are not published.
        lesions = {name: {"lesion_id": ""} for name in rows}
    else:
        lesions = _read_rows_by_image(files, subset, "LesionGroupings", ("lesion_id",), source)
    images = {Path(image.name).stem: image for image in filter_images(files)}
    for requirement, present in (
        (f"an image ({subset.file_prefix}Input)", images),
        ("a lesion", lesions),
    ):
        if missing := [name for name in rows if name not in present]:
            raise UserError(
                f"{len(missing)} rows of {subset.file_prefix}GroundTruth.csv lack {requirement} in "
                f"{source}. Complete the copy from {ISIC_URL}:{format_list(missing, 5)}"
            )
    labels = _decode_isic_labels(rows, subset)
    return [
        Example(
            replace(images[name], path=images[name].name),
            label=labels[name],
            group=lesions[name]["lesion_id"] or images[name].name,
            split="test" if is_test else None,
        )
        for name in sorted(labels)
    ]


def _read_rows_by_image(
    files: list[FileEntry], subset: IsicSubset, name: str, columns: tuple[str, ...], source: str
) -> dict[str, dict[str, str]]:
    table = {file.name: file for file in files}.get(f"{subset.file_prefix}{name}.csv")
    if table is None:
        raise UserError(
            f"{source} lacks {subset.file_prefix}{name}. --data must be a directory with these "
            f"files from {ISIC_URL}, packed or unpacked:"
            + format_list(
                subset.file_prefix + suffix for suffix in ("Input.zip", *subset.table_checksums)
            )
        )
    lines = table.read().decode("utf-8-sig", errors="replace").splitlines()
    reader = csv.DictReader(lines, restval="")
    if missing := [name for name in ("image", *columns) if name not in (reader.fieldnames or ())]:
        raise UserError(
            f"{table.name} in {source} lacks the columns {', '.join(missing)}. "
            f"Use the official file, from {ISIC_URL}."
        )
    return {row["image"]: row for row in reader if row["image"]}


def _decode_isic_labels(rows: dict[str, dict[str, str]], subset: IsicSubset) -> dict[str, str]:
    classes, names = PUBLIC_DATASET_CLASSES["isic2018"], list(rows)
    cells = [[row[column].strip() for column in classes] for row in rows.values()]
    labels, row_errors = decode_one_hot(cells, classes)
    if row_errors:
        raise UserError(
            f"Each row of {subset.file_prefix}GroundTruth.csv needs a 1 for exactly one class, "
            "and 0 for the others. Correct these rows:"
            + format_list(f"{names[index]}: {error}" for index, error in row_errors.items())
        )
    return dict(zip(names, labels, strict=True))

"""Locates the tables of a dataset, and matches their rows to its images."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import Split
from biacnet_jax.data.keywords import split_column_words
from biacnet_jax.data.listing import DataListing, FileEntry
from biacnet_jax.data.sources.split_directories import (
    infer_directory_splits,
    parse_compound_split_name,
)
from biacnet_jax.data.sources.tables.csv_reader import CsvTable, parse_csv_table
from biacnet_jax.data.sources.tables.directory_labels import has_class_directories
from biacnet_jax.data.sources.tables.group_columns import rank_group_columns
from biacnet_jax.data.sources.tables.label_columns import LABEL_COLUMN_NAMES, get_column_index
from biacnet_jax.data.sources.tables.matching import MAX_CANDIDATES, FileMatcher
from biacnet_jax.data.sources.tables.split_columns import (
    find_split_columns,
    get_table_splits,
    read_splits,
)
from biacnet_jax.data.sources.tables.table_formats import (
    TABLE_SUFFIXES,
    RawTable,
    parse_tables,
    read_raw_tables,
)
from biacnet_jax.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)

FILE_COLUMN_NAMES = (
    *("path", "filepath", "imagepath", "file", "filename"),
    *("image", "imageid", "imagename", "imageindex", "img"),
)
_LABEL_TABLE_NAME = re.compile(r"\b(classes|metadata|labels?|annotations?|ground ?truth)\b")
# Such tables have the form of a label table, but their labels are not ground truth.
_OUTPUT_TABLE_NAME = re.compile(r"\b(sample|submission|pred\w*|pseudo|results?)\b")
_SAMPLED_ROWS = 200


@dataclass(frozen=True)
class MatchedTable:
    """A table whose rows have been matched to the images."""

    table: CsvTable
    file_column: int
    matches: list[list[FileEntry]]
    """For each row, the files that its cell matches."""
    split: Split | None
    """The split in the table's name or directory, if any."""


def create_listing(config: DataConfig) -> DataListing:
    """Returns the lazy listing of `data.path`, which table discovery and the sources share."""
    return DataListing(Path(config.path or "").expanduser())


def load_raw_tables(config: DataConfig, listing: DataListing) -> list[RawTable]:
    """Reads `data.labels` or, if that is unset, the label tables in `listing`, if any."""
    if config.label_paths:
        paths = dict.fromkeys(Path(path).expanduser() for path in config.label_paths)
        return [table for path in paths for table in read_raw_tables(path)]
    if config.dataset != "folder" or not config.path:
        return []
    is_listable = listing.path.is_dir() or listing.path.suffix.lower() == ".zip"
    return _discover_tables(listing, config) if is_listable else []


def _discover_tables(listing: DataListing, config: DataConfig) -> list[RawTable]:
    candidates = [file for file in listing.files if _is_label_table(file.path)]
    if not candidates:
        return []
    source, images = listing.path, listing.images
    matcher = FileMatcher(images)
    if not (config.class_level or has_class_directories(image.path for image in images)):
        tables = [x for file in candidates for x in parse_tables(source / file.path, file.read())]
        return [table for table in tables if _has_image_reference(table, matcher)]
    # The directories give the labels, so only a table of patients is needed.
    tables = []
    for file in candidates if config.group_column != "" else ():
        with suppress(UserError):  # The file may not be a table.
            tables += filter(_has_group_column, parse_tables(source / file.path, file.read()))
    if not (tables := [table for table in tables if _has_image_reference(table, matcher)]):
        names = format_truncated_list([file.path for file in candidates], 3)
        logger.warning(
            "Skipped these tables, because the images are in class directories. "
            f"To use one, pass it as --labels: {names}"
        )
    return tables


def _has_group_column(table: RawTable) -> bool:
    return any(rank_group_columns(record) for record in table.records[:1])


def _is_label_table(path: str) -> bool:
    if not path.lower().endswith(TABLE_SUFFIXES):
        return False
    name = " ".join(split_column_words(PurePosixPath(path).stem))
    is_named = _LABEL_TABLE_NAME.search(name) or parse_compound_split_name(name)
    return bool(is_named) and not _OUTPUT_TABLE_NAME.search(name)


def _has_image_reference(table: RawTable, matcher: FileMatcher) -> bool:
    return any(matcher.find_files(cell.strip()) for record in table.records for cell in record)


def match_tables(
    raw_tables: Sequence[RawTable], files: Sequence[FileEntry], config: DataConfig
) -> list[MatchedTable]:
    """Locates each table's header and file column. Worksheets without an image are skipped."""
    matcher = FileMatcher(files)
    usable_tables = [x for x in raw_tables if not x.worksheet or _has_image_reference(x, matcher)]
    for raw_table in raw_tables:
        if all(x.path != raw_table.path for x in usable_tables):
            raise UserError(
                f"No worksheet of {raw_table.path} refers to an image in the data. "
                "Check --data and --labels."
            )
        if all(x is not raw_table for x in usable_tables):
            logger.warning(f"Skipped {raw_table.name}, which refers to no image")
    matched_tables = []
    for raw_table, split in zip(usable_tables, get_table_splits(usable_tables), strict=True):
        table = parse_csv_table(
            raw_table, matcher.find_files, FILE_COLUMN_NAMES + LABEL_COLUMN_NAMES
        )
        file_column = _select_file_column(table, matcher, config.file_column)
        directory = _get_relative_directory(raw_table.path, config.path)
        directory = directory and matcher.find_directory(directory)
        matches = [
            matcher.find_relative_files(cell, directory) for cell in table.get_column(file_column)
        ]
        if any(1 < len(row_matches) < MAX_CANDIDATES for row_matches in matches):
            splits = [split] * len(matches)
            if columns := find_split_columns(table, config.split_column, file_column):
                splits = read_splits(table, columns, splits)
            matches = _filter_by_split(matches, splits)
        matched_tables.append(MatchedTable(table, file_column, matches, split))
    return matched_tables


def _get_relative_directory(table_path: Path, data_path: str | None) -> str:
    """Returns the table's directory within the data, or an empty string."""
    directory, source = table_path.parent.resolve(), Path(data_path or "").expanduser().resolve()
    is_inside = data_path and directory.is_relative_to(source)
    return "/".join(directory.relative_to(source).parts) if is_inside else ""


def _filter_by_split(
    matches: list[list[FileEntry]], splits: Sequence[Split | None]
) -> list[list[FileEntry]]:
    """Resolves `1.jpg` to `train/1.jpg` in a training row, although `test/1.jpg` exists too."""
    candidates = [
        row_matches if len(row_matches) < MAX_CANDIDATES else [] for row_matches in matches
    ]
    paths = list({file.path for row_matches in candidates for file in row_matches})
    split_by_path = dict(zip(paths, infer_directory_splits(paths), strict=True))
    filtered = [
        [file for file in row_matches if split and split_by_path[file.path] == split]
        for row_matches, split in zip(candidates, splits, strict=True)
    ]
    # A split that also has images elsewhere does not follow the directories.
    unreliable = {
        split for split, x, y in zip(splits, candidates, filtered, strict=True) if x and not y
    }
    return [
        row_matches if split in unreliable else narrowed or row_matches
        for row_matches, narrowed, split in zip(matches, filtered, splits, strict=True)
    ]


def _select_file_column(table: CsvTable, matcher: FileMatcher, requested_column: str | None) -> int:
    if requested_column:
        return get_column_index(table, requested_column, "data.file_column")
    sample = table.rows[:: len(table.rows) // _SAMPLED_ROWS + 1]
    matches = [
        [matcher.find_files(row[index]) for row in sample] for index in range(len(table.header))
    ]
    named_columns = table.find_columns(FILE_COLUMN_NAMES)

    def score_column(index: int) -> tuple[bool, int]:
        unique_paths = {files[0].path for files in matches[index] if files}
        return index in named_columns and bool(unique_paths), len(unique_paths)

    best_column = max(range(len(matches)), key=score_column)
    tied_columns = [
        x
        for x in range(len(matches))
        if score_column(x) == score_column(best_column) and matches[x] != matches[best_column]
    ]
    if tied_columns:
        raise UserError(
            f"Several columns of {table.name} contain image names: "
            f"{table.format_column_names([best_column, *tied_columns])}. Select one with --set "
            "data.file_column=NAME."
        )
    return best_column

"""Builds examples from images and the tables of their labels, groups and splits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from biacnet_jax.config import DataConfig
from biacnet_jax.data import keywords
from biacnet_jax.data.examples import Example, Split
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.split_directories import infer_directory_splits
from biacnet_jax.data.sources.tables.csv_reader import CsvTable, concatenate_tables
from biacnet_jax.data.sources.tables.directory_labels import find_directory_labels
from biacnet_jax.data.sources.tables.group_columns import (
    assign_groups,
    drop_uninformative_columns,
    find_group_columns,
    infer_group_column,
)
from biacnet_jax.data.sources.tables.image_tables import MatchedTable, match_tables
from biacnet_jax.data.sources.tables.label_columns import (
    find_label_columns,
    parse_label_columns,
    read_labels,
)
from biacnet_jax.data.sources.tables.split_columns import (
    check_splits_complete,
    find_split_columns,
    read_splits,
)
from biacnet_jax.data.sources.tables.table_formats import RawTable
from biacnet_jax.data.splits import group_duplicate_indices
from biacnet_jax.errors import UserError, format_count, format_list
from biacnet_jax.utils.csv_files import SPLITS_HEADER

logger = logging.getLogger(__name__)


def load_table_examples(
    files: Sequence[FileEntry], raw_tables: Sequence[RawTable], config: DataConfig
) -> list[Example]:
    """Returns the examples that `raw_tables`, from `load_raw_tables`, define for `files`."""
    matched_tables = match_tables(raw_tables, files, config)
    row_files = [file for matched in matched_tables for file in _get_row_files(matched)]
    paths = [file.path for file in row_files]
    table, column_maps = concatenate_tables([matched.table for matched in matched_tables])
    split_columns_by_table = [
        find_split_columns(x.table, config.split_column, x.file_column) for x in matched_tables
    ]
    file_columns = _remap_columns([[x.file_column] for x in matched_tables], column_maps)
    split_columns = _remap_columns(split_columns_by_table, column_maps)
    group_columns = find_group_columns(table, config.group_column)
    used_columns = {*file_columns, *group_columns, *split_columns}
    # A column without a name is the index that pandas writes.
    free_columns = [x for x, name in enumerate(table.header) if name and x not in used_columns]

    directory_examples = find_directory_labels(
        files, config, table, paths, free_columns, group_columns
    )
    if directory_examples is None:
        if config.label_column:
            label_columns = parse_label_columns(table, config.label_column)
        else:
            label_columns = find_label_columns(table, free_columns)
        _check_label_columns(table, label_columns, matched_tables, column_maps)
        labels = read_labels(table, label_columns, config.default_label)
    else:
        label_columns = []
        labels = [directory_examples[path].label for path in paths]

    inferred_columns: list[int] = []
    if config.group_column is None:
        group_columns = drop_uninformative_columns(table, group_columns)
        inferred_columns = infer_group_column(
            table, group_columns, {*used_columns, *label_columns}, labels
        )
    splits = _read_all_splits(matched_tables, split_columns_by_table, paths)
    if config.split_column == "" and not all(splits):
        splits = [None] * len(splits)
    check_splits_complete(table, paths, splits)

    if directory_examples is None:
        _warn_about_unlisted_files(files, set(paths))
    group_column_names = table.format_column_names(group_columns + inferred_columns)
    logger.info(
        f"{table.name}: files from {table.format_column_names(file_columns)}; "
        f"labels from {table.format_column_names(label_columns) or 'the class directories'}; "
        + (f"groups from {group_column_names}" if group_column_names else "no group column")
        + _format_split_source(table, split_columns, splits)
    )
    if len(matched_tables) == 1 and table.header == SPLITS_HEADER and directory_examples is None:
        # Keep the recorded paths, so that the split is reproduced exactly.
        row_files = [replace(x, path=row[0]) for x, row in zip(row_files, table.rows, strict=True)]
    examples = [
        Example(file, label, file.path, split)
        for file, label, split in zip(row_files, labels, splits, strict=True)
    ]
    examples = _remove_duplicate_rows(
        table, assign_groups(examples, table, group_columns, inferred_columns)
    )
    if directory_examples is None:
        return examples
    return _merge_directory_examples(table, examples, directory_examples, bool(group_column_names))


def _remap_columns(columns_by_table: list[list[int]], column_maps: list[list[int]]) -> list[int]:
    """Converts the column indices of each table to sorted indices of the concatenated table."""
    pairs = zip(columns_by_table, column_maps, strict=True)
    return sorted({column_map[column] for columns, column_map in pairs for column in columns})


def _warn_about_unlisted_files(files: Sequence[FileEntry], listed_paths: set[str]) -> None:
    if unlisted := [file.path for file in files if file.path not in listed_paths]:
        file_count = format_count(len(unlisted), "file")
        logger.warning(f"Skipped {file_count} without a table row:{format_list(unlisted, 3)}")


def _get_row_files(matched: MatchedTable) -> list[FileEntry]:
    table, matches = matched.table, matched.matches
    cells = table.get_column(matched.file_column)
    missing = {index: cells[index] or "(empty)" for index, files in enumerate(matches) if not files}
    has_masks = any(keywords.has_keyword(cell, keywords.MASK) for cell in missing.values())
    table.raise_row_errors(
        f"the data has no file for {len(missing):,} of the rows. Add the files, or remove the rows"
        + " (masks are included only with data.mask_directories=)" * has_masks,
        missing,
    )
    table.raise_row_errors(
        "these rows match several files. Add the directory and the extension",
        {
            index: f"{cells[index]} is {files[0].path} or {files[1].path}"
            for index, files in enumerate(matches)
            if len(files) > 1
        },
    )
    return [files[0] for files in matches]


def _check_label_columns(
    table: CsvTable,
    label_columns: list[int],
    matched_tables: list[MatchedTable],
    column_maps: list[list[int]],
) -> None:
    for matched, column_map in zip(matched_tables, column_maps, strict=True):
        if set(label_columns).isdisjoint(column_map):
            raise UserError(
                f"{matched.table.name} has no column {table.format_column_names(label_columns)}. "
                "Several tables are concatenated, not joined, so each needs the labels. Add the "
                "column, or pass only the other tables as --labels."
            )


def _read_all_splits(
    matched_tables: list[MatchedTable], split_columns: list[list[int]], paths: list[str]
) -> list[Split | None]:
    """Returns each row's split: from a column, else the table's name, else the directories."""
    directory_splits = infer_directory_splits(paths)
    has_table_splits = len({matched.split for matched in matched_tables}) > 1
    splits: list[Split | None] = []
    for matched, columns in zip(matched_tables, split_columns, strict=True):
        start = len(splits)
        defaults = directory_splits[start : start + len(matched.matches)]
        held_out = {}
        if has_table_splits and matched.split:
            held_out = {x: paths[start + x] for x, y in enumerate(defaults) if y in ("val", "test")}
            defaults = [matched.split] * len(defaults)
        if matched.split == "train" and not columns:
            matched.table.raise_row_errors(
                "it is named as the training table, but these images are in a val or test "
                "directory. Remove the rows, or add a column named split",
                held_out,
            )
        splits += read_splits(matched.table, columns, defaults) if columns else defaults
    return splits


def _format_split_source(
    table: CsvTable, columns: list[int], splits: Sequence[Split | None]
) -> str:
    if columns:
        return f"; splits from {table.format_column_names(columns)}"
    if any(splits):
        return (
            "; splits from the "
            + "names of the tables or " * bool(table.row_table_names)
            + "directories"
        )
    return "; no splits"


def _merge_directory_examples(
    table: CsvTable,
    examples: list[Example],
    directory_examples: Mapping[str, Example],
    has_groups: bool,
) -> list[Example]:
    """Adds the images that have a class directory but no row, where that cannot cause a leak."""
    listed = [replace(x, split=x.split or directory_examples[x.path].split) for x in examples]
    paths = {example.path for example in listed}
    unlisted = [example for path, example in directory_examples.items() if path not in paths]
    has_splits = any(example.split != directory_examples[example.path].split for example in listed)
    if unlisted and (has_groups or has_splits):
        raise UserError(
            f"{table.name} has no row for {len(unlisted):,} of the images in class directories, "
            f"so their {'group' if has_groups else 'split'} is unknown. Add the rows, or remove "
            f"the images:{format_list(example.path for example in unlisted)}"
        )
    return listed + unlisted


def _remove_duplicate_rows(table: CsvTable, examples: list[Example]) -> list[Example]:
    duplicate_indices = group_duplicate_indices(example.path for example in examples)
    table.raise_row_errors(
        "a file needs one label, group and split, but these rows give it several. Keep one",
        {
            row: f"{examples[row].path} is also in {table.format_row_location(first)}"
            for first, *rest in duplicate_indices
            for row in rest
            if examples[row] != examples[first]
        },
    )
    return list({example.path: example for example in examples}.values())

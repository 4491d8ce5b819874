"""Reads the user's split from a table's columns or from its name."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from biacnet_jax.data.examples import SPLITS, Split, parse_split_name, remove_split_word
from biacnet_jax.data.keywords import split_column_words
from biacnet_jax.data.sources.split_directories import parse_compound_split_name
from biacnet_jax.data.sources.tables.column_names import has_label_word
from biacnet_jax.data.sources.tables.csv_reader import (
    BOOLEAN_VALUES,
    CsvTable,
    normalize_column_name,
)
from biacnet_jax.data.sources.tables.label_columns import get_column_index
from biacnet_jax.data.sources.tables.table_formats import RawTable
from biacnet_jax.errors import UserError, format_list

logger = logging.getLogger(__name__)

_SPLIT_COLUMN_NAMES = ("split", "set", "subset", "partition", "phase", "usage")
_FLAG_COLUMN_NAME = re.compile(
    r"((is|in|for|use|used) )*(\w+|(hold|held) out)( (set|split|data|flag|image|patient))?"
)
_CODED_COLUMN_NAME = re.compile(r"^(sub)?set$|\b(split|partition)\b|\btrain.*(test|val)")
_FLAG_VALUES = BOOLEAN_VALUES | {"y": True, "t": True, "x": True, "n": False, "f": False}
_REMEDY = "set data.split_column to another column or to an empty value"


def get_table_splits(raw_tables: Sequence[RawTable]) -> list[Split | None]:
    """Returns the split in each table's worksheet name, file name or directory."""
    paths = [raw_table.path.absolute() for raw_table in raw_tables]
    common = Path(os.path.commonpath([path.parent for path in paths]))
    names = [
        (raw_table.worksheet, path.stem, *reversed(path.parent.relative_to(common).parts))
        for raw_table, path in zip(raw_tables, paths, strict=True)
    ]
    # A name that all the tables share does not distinguish them.
    shared = set.intersection(*map(set, names)) if len(raw_tables) > 1 else set()
    return [
        next(filter(None, (parse_compound_split_name(x) for x in row if x not in shared)), None)
        for row in names
    ]


def find_split_columns(
    table: CsvTable, requested_column: str | None, file_column: int
) -> list[int]:
    """Returns one column of split names, or boolean columns such as `is_test`, or none."""
    if requested_column is not None:
        key = "data.split_column"
        return [get_column_index(table, requested_column, key)] if requested_column else []
    columns = [x for x in range(len(table.header)) if x != file_column and any(table.get_column(x))]
    if exact := [x for x in table.find_columns(["split"]) if x in columns]:
        return exact[:1]
    flags = [column for column in columns if _get_flagged_split(table, column)]
    if flags == table.find_columns(["valid"]):  # Alone, it is a class or a quality check.
        flags = []
    named = [x for x in columns if x not in flags and _has_split_names(table, x)]
    if len({tuple(_parse_column(table, column)) for column in named}) > 1:
        raise UserError(
            f"Several columns of {table.name} contain different splits: "
            f"{table.format_column_names(named)}. Select one with --set data.split_column=NAME."
        )
    if named or flags:
        return named[:1] or flags
    # These may encode the split as numbers or letters. `read_splits` then raises an error.
    column_names = {
        column: " ".join(split_column_words(table.header[column])) for column in columns
    }
    coded = [column for column, name in column_names.items() if _CODED_COLUMN_NAME.search(name)]
    selected = [column for column in coded if len(set(table.get_column(column))) in (2, 3)][:1]
    if coded and not selected:
        logger.warning(
            f"{table.format_column_names(coded)} does not contain train, val and test, "
            "so it is not used as the split"
        )
    return selected


def _parse_column(table: CsvTable, column: int) -> list[Split | None]:
    cells = table.get_column(column)
    splits = {cell: parse_compound_split_name(cell) for cell in set(cells)}
    return [splits[cell] for cell in cells]


def _has_split_names(table: CsvTable, column: int) -> bool:
    counts = Counter(filter(None, table.get_column(column)))
    splits = {
        cell: split
        for cell, _ in counts.most_common(10)
        if (split := parse_compound_split_name(cell))
    }
    if normalize_column_name(table.header[column]) in _SPLIT_COLUMN_NAMES:
        return bool(splits)
    if len(counts) == len(table.rows):  # File names may contain such words too.
        return False
    # Neither `blood test` nor `train_0042` is evidence on its own.
    plain_splits = {split for cell, split in splits.items() if not remove_split_word(cell)}
    fraction = sum(counts[cell] for cell in splits) / counts.total()
    if len(counts) >= 10:
        return bool(plain_splits) and fraction > 0.5 and not any(map(str.isdigit, "".join(splits)))
    if len(plain_splits) > 1 or (fraction > 0.5 and "train" in splits.values()):
        return True
    # One split name beside unknown values counts, except as a class, a trial arm or a status.
    has_other_meaning = not {"control", "invalid"}.isdisjoint(map(str.casefold, counts))
    return bool(plain_splits) and not has_other_meaning and not has_label_word(table.header[column])


def _get_flagged_split(table: CsvTable, column: int) -> Split | None:
    """Returns `test` for a boolean column `is_test`, and None for any other kind of column."""
    column_name = re.sub(r"^is(?=\w)", "is ", " ".join(split_column_words(table.header[column])))
    match = _FLAG_COLUMN_NAME.fullmatch(column_name)
    if not match or not (split := parse_split_name(match[3].replace(" ", ""))):
        return None
    boolean_count = sum(cell.lower() in _FLAG_VALUES for cell in table.get_column(column))
    return split if 2 * boolean_count > len(table.rows) else None


def read_splits(
    table: CsvTable, columns: list[int], defaults: Sequence[Split | None]
) -> list[Split | None]:
    """Returns each row's split. Rows that no boolean column flags keep their `defaults`."""
    flags = {x: split for x in columns if (split := _get_flagged_split(table, x))}
    if flags:
        return _read_flags(table, flags, defaults)
    cells, splits = table.get_column(columns[0]), _parse_column(table, columns[0])
    table.raise_row_errors(
        f"{table.format_column_names(columns)} must be train, val or test. "
        f"Correct these, or {_REMEDY}",
        {index: cells[index] or "(empty)" for index, split in enumerate(splits) if not split},
    )
    for split in SPLITS[1:]:
        names = {x.casefold(): x for x, y in zip(cells, splits, strict=True) if y == split}
        if len(names) > 1:
            logger.warning(f"These values form one {split} split: {', '.join(names.values())}")
    return splits


def _read_flags(
    table: CsvTable, flags: dict[int, Split], defaults: Sequence[Split | None]
) -> list[Split | None]:
    # A row without a flag is train or, if the table has `is_train`, test.
    unflagged: list[Split] = [x for x in ("train", "test") if x not in flags.values()]
    has_false = {
        x: any(y and not _FLAG_VALUES.get(y.lower(), 1) for y in table.get_column(x)) for x in flags
    }
    splits: list[Split | None] = []
    row_errors = {}
    for index, (row, default) in enumerate(zip(table.rows, defaults, strict=True)):
        row_splits = [split for x, split in flags.items() if _FLAG_VALUES.get(row[x].lower())]
        row_splits = row_splits or (
            [default] if default and default not in flags.values() else unflagged[:1]
        )
        is_valid = all(
            row[x].lower() in _FLAG_VALUES and (row[x] or not has_false[x]) for x in flags
        )
        if len(set(row_splits)) != 1 or not is_valid:
            row_errors[index] = ", ".join(row[column] or "(empty)" for column in flags)
        splits += row_splits[:1]
    table.raise_row_errors(
        f"{table.format_column_names(flags)} must be 0 or 1, and give each row one split. Correct "
        f"these, or {_REMEDY}",
        row_errors,
    )
    if (
        set(flags.values()) == {"val"}
        and 2 * splits.count("val") > len(splits)
        and "val" not in defaults
    ):
        raise UserError(
            f"{table.name}: {table.format_column_names(flags)} is true in most rows, so it may "
            "mark usable images, not the validation split. If so, set data.split_column to an "
            "empty value. Otherwise add a column named split."
        )
    return splits


def check_splits_complete(
    table: CsvTable, paths: Sequence[str], splits: Sequence[Split | None]
) -> None:
    """Raises `UserError` if some rows have a split and others do not."""
    if any(splits) and not all(splits):
        unassigned = (
            f"{table.format_row_location(x)}: {paths[x]}" for x, y in enumerate(splits) if not y
        )
        raise UserError(
            f"{table.name}: the data has its own split, but these images are not assigned to one. "
            "Move them into a train, val or test directory, name their table after its split, or "
            "add a column named split. To discard the split, set data.split_column to an empty "
            "value:" + format_list(unassigned)
        )

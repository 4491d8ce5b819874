"""Selects the label columns of a table, and reads each row's label."""

import re

from biacnet_jax.data.examples import to_nfc
from biacnet_jax.data.sources.tables.column_names import has_label_word, is_attribute
from biacnet_jax.data.sources.tables.csv_reader import CsvTable, normalize_column_name
from biacnet_jax.data.sources.tables.identifiers import is_identifier, normalize_identifiers
from biacnet_jax.data.sources.tables.one_hot import (
    NO_CLASS_ERROR,
    decode_one_hot,
    get_active_indices,
)
from biacnet_jax.errors import UserError, suggest_name

LABEL_COLUMN_NAMES = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("dx", "diagnosis", "finding", "findinglabels"),
)
_AMBIGUOUS_COLUMN_NAMES = ("category", "finding")
_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")
_MAX_NUMERIC_CLASSES = 20


def get_column_index(table: CsvTable, column_name: str, key: str) -> int:
    """Returns the index of `column_name`. `key` is the config key or flag that requested it."""
    exact = [index for index, name in enumerate(table.header) if name == to_nfc(column_name)]
    matches = exact or table.find_columns([normalize_column_name(column_name)])
    if len(matches) > 1:
        raise UserError(
            f"{table.name} has {len(matches)} columns named {column_name}. Rename all but one."
        )
    if not matches:
        raise UserError(
            f"{key}: {table.name} has no column {column_name}. "
            f"{suggest_name(column_name, table.header)}"
        )
    return matches[0]


def parse_label_columns(table: CsvTable, setting: str) -> list[int]:
    """Returns the columns that `data.label_column=setting` selects."""
    column_names = [setting] if to_nfc(setting) in table.header else setting.split(",")
    return [get_column_index(table, name.strip(), "data.label_column") for name in column_names]


def has_named_label_column(table: CsvTable, free_columns: list[int]) -> bool:
    """Returns whether one of `free_columns` has a name that unambiguously denotes the label."""
    column_names = [name for name in LABEL_COLUMN_NAMES if name not in _AMBIGUOUS_COLUMN_NAMES]
    return not set(table.find_columns(column_names)).isdisjoint(free_columns)


def is_label_candidate(table: CsvTable, column: int) -> bool:
    """Returns False for attributes, identifiers, measurements, free text and constants."""
    column_name, cells = table.header[column], table.get_column(column)
    values = set(cells) - {""}
    if is_attribute(column_name) or len(values) < 2:
        return False
    has_many_values = len(values) > _MAX_NUMERIC_CLASSES
    if has_many_values and not (has_label_word(column_name) or _has_repeated_words(cells)):
        return False
    return not is_identifier(column_name, normalize_identifiers(cells))


def find_label_columns(table: CsvTable, free_columns: list[int]) -> list[int]:
    """Returns the label column, or the one-hot columns, among those without another role."""
    if not free_columns:
        raise UserError(f"{table.name} has no column for the labels. Add one named label.")
    if all(is_attribute(table.header[column]) for column in free_columns):
        raise UserError(
            f"{table.name} has no column for the labels, only "
            f"{table.format_column_names(free_columns)}. Add one named label or, to predict one of "
            "these, select it with --set data.label_column=NAME."
        )
    if len(free_columns) == 1:
        return free_columns
    named_columns = [
        index for index in table.find_columns(LABEL_COLUMN_NAMES) if index in free_columns
    ]
    if len(named_columns) == 1 and has_named_label_column(table, free_columns):
        return named_columns
    one_hot_columns = _find_one_hot_columns(table, free_columns)
    others = [column for column in free_columns if column not in (*named_columns, *one_hot_columns)]
    has_other_candidate = any(is_label_candidate(table, column) for column in others)
    if len(named_columns) == 1 and not one_hot_columns and not has_other_candidate:
        return named_columns
    if one_hot_columns and not named_columns and not has_other_candidate:
        return one_hot_columns
    candidates = named_columns if len(named_columns) > 1 and not one_hot_columns else free_columns
    raise UserError(
        f"Several columns of {table.name} could be the label: "
        f"{table.format_column_names(candidates)}. Select one with --set data.label_column=NAME, "
        "or NAME,NAME,… for one-hot columns."
    )


def read_labels(table: CsvTable, columns: list[int], default_label: str | None) -> list[str]:
    """Returns each row's label, from one column or from one-hot `columns`."""
    if len(columns) > 1:
        return _read_one_hot_labels(table, columns, default_label)
    if default_label is None:
        return _read_label_column(table, columns[0])
    if not table.is_boolean(columns[0]) or columns[0] in table.find_columns(LABEL_COLUMN_NAMES):
        raise UserError(
            f"data.default_label={default_label} applies to 0/1 columns that are named after "
            f"classes, but {table.name} has its labels in {table.format_column_names(columns)}. "
            "Unset it."
        )
    return _read_one_hot_labels(table, columns, default_label)


def _find_one_hot_columns(table: CsvTable, free_columns: list[int]) -> list[int]:
    boolean_columns = [x for x in free_columns if table.is_boolean(x) and any(table.get_column(x))]
    column_names = [table.header[column] for column in boolean_columns]
    if len(boolean_columns) < 2 or all(map(is_attribute, column_names)):
        return []
    active_counts = [
        len(get_active_indices([row[x] for x in boolean_columns])) for row in table.rows
    ]
    # Two independent boolean columns have exactly one 1 in about half of the rows.
    is_one_hot = max(active_counts) == 1 or active_counts.count(1) > 0.9 * len(active_counts)
    # If all the columns are class names, rows with several 1s are reported as errors later.
    are_classes = boolean_columns == free_columns and not any(is_attribute(x) for x in column_names)
    return boolean_columns if is_one_hot or are_classes else []


def _has_repeated_words(cells: list[str]) -> bool:
    """Returns whether the cells contain words that repeat, as class names do."""
    words = [cell for cell in cells if re.search(r"[^\W\d]", cell)]
    return 1 < len(set(words)) <= len(words) / 2


def _read_one_hot_labels(
    table: CsvTable, columns: list[int], default_label: str | None
) -> list[str]:
    rows = [[row[column] for column in columns] for row in table.rows]
    labels, row_errors = decode_one_hot(rows, [table.header[x] for x in columns], default_label)
    column_names = table.format_column_names(columns)
    if set(row_errors.values()) == {NO_CLASS_ERROR}:
        table.raise_row_errors(
            f"{len(row_errors):,} of {len(rows):,} rows have 0 in all of {column_names}. If they "
            "form another class, pass --set data.default_label=NAME. Otherwise correct them",
            row_errors,
        )
    table.raise_row_errors(
        f"each row needs a 1 in exactly one of {column_names}, and 0 in the others. "
        "Correct these rows, or set data.label_column to the one-hot columns",
        row_errors,
    )
    return labels


def _read_label_column(table: CsvTable, column: int) -> list[str]:
    labels = ["" if x in _SPREADSHEET_ERRORS else to_nfc(x) for x in table.get_column(column)]
    classes = set(labels)

    def is_multi_label(label: str) -> bool:
        """Treats a comma as part of a class name, unless each part is a class itself."""
        bar_parts, comma_parts = (
            re.split(rf"\s*[{delimiters}]\s*", label) for delimiters in ("|;", ",|;")
        )
        return (len(bar_parts) > 1 and not classes.isdisjoint(bar_parts)) or (
            len(comma_parts) > 1 and classes.issuperset(comma_parts)
        )

    invalid_labels = {label for label in classes if not label or is_multi_label(label)}
    table.raise_row_errors(
        f"each row needs exactly one label in {table.header[column]}. Correct or remove these rows",
        {
            index: f"it has several labels, {label}" if label else "it has no label"
            for index, label in enumerate(labels)
            if label in invalid_labels
        },
    )
    return labels

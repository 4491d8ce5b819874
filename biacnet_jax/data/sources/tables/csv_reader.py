"""Locates the header and the data rows of a table, as spreadsheets export it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from biacnet_jax.data.examples import to_nfc
from biacnet_jax.data.sources.tables.table_formats import RawTable, read_raw_tables
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.utils.csv_files import SPLITS_HEADER, unescape_cell

BOOLEAN_VALUES = dict.fromkeys(("0", "0.0", "0,0", "false", "no", ""), False)
BOOLEAN_VALUES |= dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True)


@dataclass(frozen=True)
class CsvTable:
    """A header and rows of text cells, from any of the table formats."""

    name: str
    """For messages. It may include a worksheet, or list several files."""
    header: list[str]
    rows: list[list[str]]
    row_numbers: list[int]
    """The number of each row, as a spreadsheet shows it."""
    row_table_names: Sequence[str] = ()
    """The name of each row's table, after `concatenate_tables`."""

    def get_column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]

    def find_columns(self, names: Collection[str]) -> list[int]:
        """Returns the indices of the columns whose normalized name is in `names`."""
        return [x for x, name in enumerate(self.header) if normalize_column_name(name) in names]

    def format_column_names(self, indices: Collection[int]) -> str:
        return ", ".join(self.header[index] or "(no name)" for index in indices)

    def is_boolean(self, column: int) -> bool:
        return all(row[column].lower() in BOOLEAN_VALUES for row in self.rows)

    def format_row_location(self, index: int) -> str:
        table_suffix = f" of {self.row_table_names[index]}" if self.row_table_names else ""
        return f"row {self.row_numbers[index]}{table_suffix}"

    def raise_row_errors(self, message: str, row_errors: dict[int, str]) -> None:
        """Raises `UserError` if `row_errors`, a description per row index, is not empty."""
        if row_errors:
            lines = (
                f"{self.format_row_location(index)}: {text}" for index, text in row_errors.items()
            )
            raise UserError(f"{self.name}: {message}:{format_list(lines)}")


def normalize_column_name(column_name: str) -> str:
    """Returns a comparison key, under which `Patient ID` equals `patient_id`."""
    return re.sub(r"[\W_]", "", to_nfc(column_name).casefold())


def concatenate_tables(tables: Sequence[CsvTable]) -> tuple[CsvTable, list[list[int]]]:
    """Concatenates rows, and aligns columns by name. A table's missing columns are empty.

    Returns:
        The result and, for each table, the new index of each of its columns.
    """
    if len(tables) == 1:
        return tables[0], [list(range(len(tables[0].header)))]
    index_by_key: dict[tuple[str, int], int] = {}
    header: list[str] = []
    column_maps: list[list[int]] = []
    for table in tables:
        occurrences: Counter[str] = Counter()
        column_maps.append([])
        for column_name in table.header:
            name = re.sub(r"[\s_]", "", column_name.casefold())  # `ER+` and `ER-` stay distinct.
            occurrences[name] += 1
            column_maps[-1].append(index_by_key.setdefault((name, occurrences[name]), len(header)))
            if len(header) < len(index_by_key):
                header.append(column_name)
    rows = []
    for table, column_map in zip(tables, column_maps, strict=True):
        sources = [column_map.index(x) if x in column_map else None for x in range(len(header))]
        rows += [["" if x is None else row[x] for x in sources] for row in table.rows]
    row_numbers = [number for table in tables for number in table.row_numbers]
    row_table_names = [table.name for table in tables for _ in table.rows]
    table_name = " + ".join(table.name for table in tables)
    return CsvTable(table_name, header, rows, row_numbers, row_table_names), column_maps


def read_csv_table(
    path: Path, is_file_name: Callable[[str], object] | None, known_column_names: Collection[str]
) -> CsvTable:
    """Reads a file that contains one table. See `parse_csv_table` for the arguments."""
    raw_table, *others = read_raw_tables(path)
    if others:
        raise UserError(f"{path} has {len(others) + 1} worksheets. Save the relevant one as CSV.")
    return parse_csv_table(raw_table, is_file_name, known_column_names)


def parse_csv_table(
    raw_table: RawTable,
    is_file_name: Callable[[str], object] | None,
    known_column_names: Collection[str],
) -> CsvTable:
    """Locates the header, and removes blank rows and repeated headers.

    Args:
        raw_table: The rows of a file or worksheet.
        is_file_name: Tests whether a cell refers to an image. The header is the most likely row
            above the first such cell. If None, it is the first row with a known column name.
        known_column_names: Normalized names that indicate a header.
    """
    name, records = raw_table.name, raw_table.records
    if records[:1] == [SPLITS_HEADER] and all(len(record) == 4 for record in records):
        rows = [list(map(unescape_cell, record)) for record in records[1:]]  # A run's splits.csv.
        return CsvTable(name, SPLITS_HEADER, rows, list(range(2, len(records) + 1)))

    cells = [[cell.strip() for cell in record] for record in records]
    if is_file_name:
        _check_separators(name, cells, is_file_name)
        first_row_index = _find_first_image_row(name, cells, is_file_name)
    else:
        first_row_index = _find_row_after_known_name(name, cells, known_column_names)

    def score_header(index: int) -> tuple[bool, int]:
        filled_count = sum(map(bool, cells[index]))
        return filled_count > 1 and _has_known_name(cells[index], known_column_names), filled_count

    header_index = max(range(first_row_index), key=score_header, default=None)
    if header_index is None or not any(cells[header_index]):
        raise UserError(f"{name} has no header. Add a first row that names the columns.")
    header = cells[header_index]
    row_indices = [
        x for x in range(header_index + 1, len(cells)) if any(cells[x]) and cells[x] != header
    ]
    rows = [cells[index] + [""] * (len(header) - len(cells[index])) for index in row_indices]
    table = CsvTable(
        name, list(map(to_nfc, header)), rows, [x + raw_table.first_row_number for x in row_indices]
    )
    table.raise_row_errors(
        "these rows have more cells than the header. Quote any cell with a separator in it",
        {index: ", ".join(row) for index, row in enumerate(rows) if any(row[len(header) :])},
    )
    return table


def _has_known_name(row: list[str], known_column_names: Collection[str]) -> bool:
    return any(normalize_column_name(cell) in known_column_names for cell in row)


def _find_first_image_row(
    table_name: str, records: list[list[str]], is_file_name: Callable[[str], object]
) -> int:
    for index, row in enumerate(records):
        if any(map(is_file_name, row)):
            return index
    first_lines = [", ".join(row) for row in records if any(row)][:3]
    if len(first_lines) < 2:
        raise UserError(f"{table_name} has no rows. It needs a header, and a row for each image.")
    raise UserError(
        f"No cell of {table_name} matches an image in the data. Check --data and --labels. "
        f"The table begins:{format_list(first_lines)}"
    )


def _find_row_after_known_name(
    table_name: str, records: list[list[str]], known_column_names: Collection[str]
) -> int:
    for index, row in enumerate(records[:-1]):
        if _has_known_name(row, known_column_names):
            return index + 1
    raise UserError(f"{table_name} needs a column named path, and a row for each image.")


def _check_separators(
    table_name: str, records: list[list[str]], is_file_name: Callable[[str], object]
) -> None:
    """Rejects space-delimited columns, because labels and file names may contain spaces."""
    lines = [row[0] for row in records[:100] if row]
    spaced = [
        line for line in lines if not is_file_name(line) and any(map(is_file_name, line.split()))
    ]
    if 2 * len(spaced) > len(lines) and not any(map(is_file_name, records[-1])):
        raise UserError(
            f"{table_name} separates its columns with spaces. Separate them with commas, under a "
            "header row that names them, such as image,label,patient_id. It "
            f"has:{format_list(spaced[:3])}"
        )

"""Parses CSV, JSON Lines and Excel files into rows of text cells."""

import csv
import io
import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from biacnet_jax.data.listing import list_files
from biacnet_jax.errors import UserError
from biacnet_jax.utils.csv_files import SPLITS_HEADER

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", *_WORKBOOK_SUFFIXES)
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class RawTable:
    """The rows of a file or worksheet, before its header is located."""

    path: Path
    records: list[list[str]]
    worksheet: str = ""
    """The worksheet's name, if the workbook has several."""
    first_row_number: int = 1

    @property
    def name(self) -> str:
        return f"{self.path} [{self.worksheet}]" if self.worksheet else str(self.path)


def read_raw_tables(path: Path) -> list[RawTable]:
    """Reads a table file, or the only table file in a zip."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Pass --labels with a CSV table.")
    if path.suffix.lower() != ".zip":
        return parse_tables(path, path.read_bytes())
    members = [file for file in list_files(path) if file.path.lower().endswith(TABLE_SUFFIXES)]
    members = [file for file in members if file.path.lower().endswith(".csv")] or members
    if len(members) != 1:
        raise UserError(
            f"{path} contains {len(members)} tables. Unpack it, and pass the label table."
        )
    tables = parse_tables(path / members[0].path, members[0].read())
    return [replace(table, path=path) for table in tables]


def parse_tables(path: Path, content: bytes) -> list[RawTable]:
    """Parses `content` by the suffix of `path`. A workbook has one table per visible worksheet."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _parse_workbook(path, content)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    if path.suffix.lower() in _JSON_SUFFIXES:
        return [RawTable(path, _parse_json_lines(path, text), first_row_number=0)]
    return [RawTable(path, _parse_csv(path, text))]


def _parse_csv(path: Path, text: str) -> list[list[str]]:
    def parse_rows(text: str, delimiter: str) -> list[list[str]]:
        # In a run's splits.csv, a leading space is part of the name.
        is_splits_csv = text.startswith(",".join(SPLITS_HEADER) + "\n")
        lines = io.StringIO(text, newline="")
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=not is_splits_csv))

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        """Returns the number of rows that have the most common width, and that width."""
        widths = Counter(len(row) for row in parse_rows(text[:50_000], delimiter) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    try:
        # The sentinel row detects an unclosed quote, which consumes the rest of the file.
        *records, last_row = parse_rows(f"{text}\nend", max(_DELIMITERS, key=score_delimiter))
    except csv.Error as error:
        raise UserError(
            f"{path} is not a CSV table ({error}). Check for an unbalanced quote."
        ) from error
    if last_row != ["end"]:
        raise UserError(f"{path}: a quote in row {len(records) + 1} is never closed. Remove it.")
    while records and not records[-1]:
        records.pop()
    return records


def _parse_json_lines(path: Path, text: str) -> list[list[str]]:
    """Returns the union of the keys as the header, then one row per line."""
    objects = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            parsed = json.loads(line.strip() or "{}")
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            raise UserError(
                f"{path}: line {line_number} is not a JSON object. Write one object per line, "
                'such as {"file_name": "1.png", "label": "benign"}, or save the table as CSV.'
            )
        objects.append(parsed)
    keys = list(dict.fromkeys(key for parsed in objects for key in parsed))
    return [keys, *([_format_cell(parsed.get(key)) for key in keys] for parsed in objects)]


def _parse_workbook(path: Path, content: bytes) -> list[RawTable]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
        tables = [
            RawTable(
                path,
                _read_worksheet(workbook.get_sheet_by_name(name, load_merged_cells=True)),
                name,
            )
            for name in names
        ]
    except CalamineError as error:
        raise UserError(
            f"{path} is not a readable workbook ({error}). Save it again without a password, "
            "or as CSV UTF-8."
        ) from error
    tables = [table for table in tables if table.records]
    return tables if len(tables) > 1 else [RawTable(path, tables[0].records if tables else [])]


def _read_worksheet(worksheet: "CalamineSheet") -> list[list[str]]:
    records = [list(map(_format_cell, row)) for row in worksheet.to_python(skip_empty_area=False)]
    # A merged cell stores its value in its first row only.
    for (top, column), (bottom, _) in worksheet.merged_cell_ranges or ():
        for row in records[top + 1 : bottom + 1]:
            if column < len(row):
                row[column] = records[top][column]
    return records


def _format_cell(value: Any) -> str:
    """Converts a value to text. A workbook stores 7 as 7.0, and pandas writes NaN for no value."""
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, list):
        return "|".join(map(_format_cell, value))
    return str(value)

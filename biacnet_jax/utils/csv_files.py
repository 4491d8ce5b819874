"""CSV files whose text stays text when a spreadsheet opens them."""

import codecs
import csv
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TextIO

from biacnet_jax.utils.files import write_atomically

Row = Sequence[str | float | None]
SPLITS_HEADER = ["path", "label", "group", "split"]

# A leading apostrophe stops a spreadsheet from evaluating such a cell. `read_csv` removes it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_rows(file: IO[bytes], rows: Iterable[Row]) -> None:
    _write_text_rows(codecs.getwriter("utf-8")(file, "surrogateescape"), rows)


def print_rows(rows: Iterable[Row]) -> None:
    """Writes UTF-8 to standard output, or text if that has no byte stream, as in a notebook."""
    sys.stdout.flush()
    if hasattr(sys.stdout, "buffer"):
        write_rows(sys.stdout.buffer, rows)
    else:
        _write_text_rows(sys.stdout, rows)
    sys.stdout.flush()


def _write_text_rows(text: TextIO | codecs.StreamWriter, rows: Iterable[Row]) -> None:
    writer = csv.writer(text, lineterminator="\n")
    quoting_writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x for x in row]
        # Some Python releases do not quote a lone carriage return, where it would end the row.
        (quoting_writer if any("\r" in str(cell) for cell in cells) else writer).writerow(cells)


def write_csv(path: Path, header: Row, rows: Iterable[Row]) -> None:
    with write_atomically(path) as file:
        write_rows(file, [header])
        write_rows(file, rows)


def read_csv(path: Path) -> list[dict[str, str]]:
    """Reads what `write_csv` wrote."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return [
            {column: unescape_cell(cell) for column, cell in row.items()}
            for row in csv.DictReader(file)
        ]


def unescape_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell

"""Reads the table columns, such as sex or age, that define subgroups for the metrics."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from biacnet_jax.config import DataConfig
from biacnet_jax.data.examples import to_nfc
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.tables.csv_reader import concatenate_tables
from biacnet_jax.data.sources.tables.image_tables import (
    create_listing,
    load_raw_tables,
    match_tables,
)
from biacnet_jax.data.sources.tables.label_columns import get_column_index
from biacnet_jax.errors import UserError, format_list

BLANK = "(blank)"
_MAX_UNBINNED_NUMBERS, _MAX_SUBGROUP_COUNT = 10, 50


def read_subgroup_columns(
    config: DataConfig,
    column_names: Sequence[str],
    files: Sequence[FileEntry],
    paths: Sequence[str],
) -> dict[str, list[str]]:
    """Returns each column's values for the images at `paths`, a subset of the source's `files`."""
    if not (raw_tables := load_raw_tables(config, create_listing(config))):
        raise UserError(
            f"--by {column_names[0]} needs a table with that column. Pass --labels CSV."
        )
    matched_tables = match_tables(raw_tables, files, config)
    table, _ = concatenate_tables([matched_table.table for matched_table in matched_tables])
    rows = defaultdict(list)
    row_matches = (x for matched_table in matched_tables for x in matched_table.matches)
    for row, matches in zip(table.rows, row_matches, strict=True):
        if len(matches) == 1:
            rows[matches[0].path].append(row)
    if missing := [path for path in paths if path not in rows]:
        raise UserError(
            f"{table.name} has no row for these images. Add them:{format_list(missing)}"
        )
    columns = {}
    for index in (get_column_index(table, column_name, "--by") for column_name in column_names):
        values = {path: {to_nfc(row[index]) for row in rows[path]} - {""} for path in paths}
        if conflicts := [path for path in paths if len(values[path]) > 1]:
            raise UserError(
                f"{table.name} has rows that differ in {table.header[index]} for these images. "
                f"Keep one row for each:{format_list(conflicts)}"
            )
        cells = _bin_into_quartiles([min(values[path], default="") for path in paths])
        if len(set(cells)) > _MAX_SUBGROUP_COUNT:
            raise UserError(
                f"{table.header[index]} in {table.name} has {len(set(cells)):,} values. "
                f"Pass --by with a numeric column, or one of at most {_MAX_SUBGROUP_COUNT} values."
            )
        columns[table.header[index]] = [cell or BLANK for cell in cells]
    return columns


def _bin_into_quartiles(cells: list[str]) -> list[str]:
    """Replaces numbers by their quartile's range, if there are many. Other cells are unchanged."""
    numbers = {cell: x for cell in set(cells) if np.isfinite(x := _parse_number(cell))}
    if len(numbers) <= _MAX_UNBINNED_NUMBERS:
        return cells
    values = np.array([numbers[cell] for cell in cells if cell in numbers])
    edges = np.percentile(values, (25, 50, 75))
    bin_indices = edges.searchsorted(values)
    names = {
        x: f"{values[bin_indices == x].min():g} to {values[bin_indices == x].max():g}"
        for x in set(bin_indices)
    }
    return [names[edges.searchsorted(numbers[x])] if x in numbers else x for x in cells]


def _parse_number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan

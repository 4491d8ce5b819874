"""Selects the columns that identify patients, lesions or studies, and reads each row's group."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from biacnet_jax.data.examples import Example, to_nfc
from biacnet_jax.data.keywords import split_column_words
from biacnet_jax.data.sources.tables.column_names import has_label_word, is_attribute
from biacnet_jax.data.sources.tables.csv_reader import CsvTable
from biacnet_jax.data.sources.tables.identifiers import (
    is_identifier,
    is_identifier_candidate,
    is_integer_measurement,
    normalize_identifiers,
)
from biacnet_jax.data.sources.tables.label_columns import get_column_index
from biacnet_jax.data.splits import group_duplicate_indices, merge_example_groups
from biacnet_jax.errors import format_truncated_list
from biacnet_jax.utils.csv_files import SPLITS_HEADER

logger = logging.getLogger(__name__)

# These match the words of a name, joined by spaces. Lowercase names may lack the spaces.
_MODIFIER = (
    "(anon|anonymi[sz]ed|anonymous|deid|hashed|pseudo|unique|orig|original|instance|submitter)"
)
_ID = "(id|uid|uuid|guid|identifier|hash|key|pseudonym|barcode)"
_NUMBER = f"({_ID}|no|nr|num|number|nummer|idx|index)"
_NAME = f"({_NUMBER}|code|name|ref|file|filename|path)"
_SUFFIX = rf"( ?({_MODIFIER}|{_NAME}))*( \d+| [xy])?"
_PREFIX = rf"(?P<prefix>.+ )??({_MODIFIER}|source )?"
_PATTERNS_COARSEST_FIRST = [
    re.compile(f"{prefix}(?:{entity}){_SUFFIX}")
    for prefix, entity in (
        (
            _PREFIX,
            "patient(en)?|paciente|pat|subject|u?subj|participant|person|individual|donor|pid|mrn"
            f"|(pt|animal|mouse|medical record|nhs) ?{_NUMBER}|sub ?{_ID}",
        ),
        ("", "case"),
        (_PREFIX, f"case ?{_NAME}"),
        (_PREFIX, f"(lesion|nodule) ?{_NUMBER}"),
        ("", "study"),
        (
            _PREFIX,
            f"study ?({_NAME}|instance)|accession|(exam|examination|encounter|specimen) ?{_ID}",
        ),
        (_PREFIX, f"slide|wsi|video|clip|(series( ?instance)?|scan|volume) ?{_ID}"),
        ("", "series$|group"),
    )
]


def rank_group_columns(column_names: Sequence[str]) -> list[int]:
    """Returns the indices of the group columns among `column_names`, coarsest first."""
    ranks = {index: _get_group_rank(column_name) for index, column_name in enumerate(column_names)}
    return [index for _, index in sorted((x, i) for i, x in ranks.items() if x is not None)]


def _get_group_rank(column_name: str) -> int | None:
    """Returns 0 for a patient column, more for finer groups, and None for any other column."""
    for rank, pattern in enumerate(_PATTERNS_COARSEST_FIRST):
        if match := pattern.fullmatch(" ".join(split_column_words(column_name))):
            prefix = match.groupdict().get("prefix") or ""
            # As in `images_per_patient` and `age_patient`, but not `hospital_patient_id`.
            is_property = re.search(r"\b(of|per|in|is|has|n|num|p|prob|probability)\b", prefix) or (
                (is_attribute(prefix) or has_label_word(prefix)) and not _has_id_suffix(column_name)
            )
            return None if is_property else rank
    return None


def _has_id_suffix(column_name: str) -> bool:
    return bool(re.search(f"{_NAME}$", "".join(split_column_words(column_name))))


def find_group_columns(table: CsvTable, requested_column: str | None) -> list[int]:
    """Returns `requested_column` or, if that is None, the columns with the name of a group."""
    if requested_column is not None:
        key = "data.group_column"
        return [get_column_index(table, requested_column, key)] if requested_column else []
    if table.header == SPLITS_HEADER:
        return rank_group_columns(table.header)
    # With at most three values, these denote cases and controls, trial arms or trials.
    ambiguous_columns = table.find_columns(("case", "group", "study", "series"))
    category_columns = [
        index for index in ambiguous_columns if len(set(table.get_column(index))) <= 3
    ]
    return [
        index
        for index in rank_group_columns(table.header)
        if index not in category_columns
        and (_has_id_suffix(table.header[index]) or not _is_flag(table, index))
    ]


def _is_flag(table: CsvTable, column: int) -> bool:
    return any(table.get_column(column)) and table.is_boolean(column)


def drop_uninformative_columns(table: CsvTable, columns: list[int]) -> list[int]:
    """Drops the columns that would override a finer one without grouping any rows themselves.

    Of several patient columns, the one with the fewest values comes first.
    """
    values = {column: set(_get_keys(table, column)) - {""} for column in columns}
    patients = [column for column in columns if _get_group_rank(table.header[column]) == 0]
    columns = sorted(patients, key=lambda x: len(values[x])) + columns[len(patients) :]
    informative = []
    for position, column in enumerate(columns):
        finer_count = max((len(values[x]) for x in columns[position + 1 :]), default=0)
        if values[column] <= {"0"} or (len(values[column]) == 1 and finer_count > 1):
            if table.header != SPLITS_HEADER:
                logger.warning(f"{table.header[column]} is empty or a placeholder in every row")
        elif column in patients or len(values[column]) < len(table.rows) or finer_count <= 3:
            informative.append(column)
    return informative


def infer_group_column(
    table: CsvTable, named_columns: list[int], used_columns: set[int], labels: Sequence[str]
) -> list[int]:
    """Returns the coarsest unused column whose values are repeated identifiers, or none.

    It must be coarser than `named_columns`. Uncertain candidates are logged as a warning.
    """
    if named_columns and _get_group_rank(table.header[named_columns[0]]) == 0:
        return []
    max_count = len(set(table.get_column(named_columns[0]))) if named_columns else len(table.rows)
    keys = {
        column: _get_keys(table, column)
        for column in range(len(table.header))
        if column not in used_columns and 3 < len(set(table.get_column(column))) < max_count
    }
    candidates = [
        column
        for column in sorted(keys, key=lambda x: len(set(keys[x])))
        if is_identifier_candidate(table.header[column], keys[column])
    ]
    inferred = [x for x in candidates if is_identifier(table.header[x], keys[x], labels)][:1]
    if inferred:
        example = next(filter(None, table.get_column(inferred[0])))
        logger.warning(
            f"{table.format_column_names(inferred)} contains repeated identifiers, such as "
            f"{example}, so it is used as a group column. To change that, set data.group_column "
            "to another column or to an empty value."
        )
    elif uncertain := [x for x in candidates if not is_integer_measurement(keys[x])]:
        logger.warning(
            "If one of these columns identifies patients, they leak between the splits until you "
            f"set data.group_column: {table.format_column_names(uncertain)}"
        )
    return inferred


def assign_groups(
    examples: list[Example], table: CsvTable, columns: list[int], inferred: Sequence[int] = ()
) -> list[Example]:
    """Returns `examples` with the groups in `columns`, which are ordered coarsest first.

    A finer column, such as the lesion, links rows only where the coarser ones are blank, because
    each patient may have a lesion 1. An `inferred` column always links its rows.
    """
    keys = {column: _get_keys(table, column) for column in (*columns, *inferred)}
    if not keys:
        return examples
    coarsest = next(iter(keys))
    _check_blank_cells(table, coarsest, keys[coarsest])
    names = [next((row[x] for x in keys if keys[x][i]), "") for i, row in enumerate(table.rows)]
    examples = [replace(x, group=name or x.group) for x, name in zip(examples, names, strict=True)]
    linked_indices = []
    for rank, column in enumerate(keys):
        coarser = [] if column in inferred else columns[:rank]
        for rows in group_duplicate_indices(keys[column]):
            lacks_coarser = any(not any(keys[x][row] for x in coarser) for row in rows)
            if keys[column][rows[0]] and lacks_coarser:
                linked_indices.append(rows)
    return merge_example_groups(examples, linked_indices)


def _get_keys(table: CsvTable, column: int) -> list[str]:
    cells = table.get_column(column)
    if table.header == SPLITS_HEADER:  # Its groups may be paths, in which letter case counts.
        return list(map(to_nfc, cells))
    return normalize_identifiers(cells)


def _check_blank_cells(table: CsvTable, column: int, keys: list[str]) -> None:
    cells, column_name = table.get_column(column), table.header[column]
    blank_rows = {index: "(empty)" for index, cell in enumerate(cells) if not cell}
    if cells[0] and len(set(keys) - {""}) == len(cells) - len(blank_rows) <= 2 * len(blank_rows):
        table.raise_row_errors(
            f"each {column_name} occurs once, followed by blank rows, as in an export of merged "
            "cells. Fill in every row",
            blank_rows,
        )
    if missing := [cell for cell, key in zip(cells, keys, strict=True) if not key]:
        placeholders = format_truncated_list(sorted(set(missing) - {""}))
        logger.warning(
            f"{len(missing):,} rows have no {column_name}, so it cannot group them"
            + f". These values are placeholders: {placeholders}" * bool(placeholders)
        )

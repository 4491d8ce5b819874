"""Detects identifier columns by their values, for column names that are not known."""

import re
from collections import Counter
from collections.abc import Sequence

from biacnet_jax.data.examples import normalize_name
from biacnet_jax.data.keywords import split_column_words
from biacnet_jax.data.placeholders import is_table_placeholder
from biacnet_jax.data.sources.tables.column_names import has_label_word, is_attribute

_IDENTIFIER_WORDS = {
    *("id", "uid", "uuid", "guid", "identifier", "hash", "key", "pseudonym"),
    *("name", "surname", "initials", "pt"),
}
_ORIGIN_WORDS = {"hospital", "clinic", "source"}
_MIN_VALUE_COUNT = 20
# Decimal numbers, numbers with a unit, image sizes, dates and times
_QUANTITY = re.compile(
    r"[-+]?\d*[.,]\d+(e[-+]?\d+)?|-\d+|[\d.,]+ ?(%|[mck]?[mglsy])|\d+ ?x ?\d+"
    r"|(\d{4}|\d\d?)[-/.]\d\d?[-/.](\d{4}|\d\d?)([ t].*)?|\d\d?:\d\d.*"
    r"|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
)


def normalize_identifiers(cells: Sequence[str]) -> list[str]:
    """Returns a comparison key for each cell: empty for a placeholder, such as `N/A`."""
    keys = {cell: normalize_name(cell) for cell in set(cells)}
    keys = {cell: "" if is_table_placeholder(key) else key for cell, key in keys.items()}
    return [keys[cell] for cell in cells]


def is_identifier_candidate(column_name: str, keys: Sequence[str]) -> bool:
    """Returns whether a column's values could be a repeated identifier, not a measurement."""
    values, row_count = set(keys) - {""}, sum(map(bool, keys))
    if has_label_word(column_name) or not 3 < len(values) < row_count:
        return False
    # A `hospital_no` or a `source` with many codes is a patient or a slide, not a site.
    has_many_codes = len(values) >= _MIN_VALUE_COUNT and _has_identifier_form(column_name, values)
    if is_attribute(column_name) and not (
        has_many_codes and _ORIGIN_WORDS & {*split_column_words(column_name)}
    ):
        return False
    if 2 * sum(bool(_QUANTITY.fullmatch(value)) for value in values) > len(values):
        return False
    return _has_identifier_form(column_name, values) or len(values) > row_count / 50


def is_identifier(column_name: str, keys: Sequence[str], labels: Sequence[str] = ()) -> bool:
    """Returns whether a column is clearly a repeated identifier. `labels` add evidence."""
    values = set(keys) - {""}
    if not is_identifier_candidate(column_name, keys) or len(values) < min(
        _MIN_VALUE_COUNT, len(keys) / 10
    ):
        return False
    if _has_identifier_form(column_name, values):
        return True
    return bool(labels) and all(map(str.isdecimal, values)) and _has_consistent_labels(keys, labels)


def is_integer_measurement(keys: Sequence[str]) -> bool:
    """Returns whether `keys` are small integers with gaps, which serial numbers do not have."""
    values = set(keys) - {""}
    if not all(value.isdecimal() and len(value) < 5 for value in values):
        return False
    return len(values) < 0.9 * (max(map(int, values)) - min(map(int, values)) + 1)


def _has_identifier_form(column_name: str, values: set[str]) -> bool:
    if _IDENTIFIER_WORDS.intersection(split_column_words(column_name)):
        return True
    if all(map(str.isdecimal, values)):
        is_padded = any(value[0] == "0" for value in values)
        return len(set(map(len, values))) == 1 and (is_padded or len(min(values)) >= 5)
    code_count = sum(bool(re.fullmatch(r"(\w+ )?\S*\d\S*", value)) for value in values)
    numeric_count = sum(map(str.isdecimal, values))
    return code_count > 0.9 * len(values) > 1.8 * numeric_count


def _has_consistent_labels(keys: Sequence[str], labels: Sequence[str]) -> bool:
    """Returns whether rows with one key agree on the label far more often than random rows do."""

    def count_pairs(counts: Counter) -> int:
        return sum(count * (count - 1) for count in counts.values())

    rows = [(key, label) for key, label in zip(keys, labels, strict=True) if key]
    key_counts = Counter(key for key, _ in rows)
    if len(rows) < 1.5 * len(key_counts):
        return False
    disagreement = 1 - count_pairs(Counter(rows)) / count_pairs(key_counts)
    baseline = 1 - count_pairs(Counter(label for _, label in rows)) / (len(rows) * (len(rows) - 1))
    return disagreement < 0.2 * baseline

"""Finds the identifier in names such as `10_left`, `CNV-81630-2` and `video3_frame0041`.

Names are read from the left, one field at a time. The first field that has many values, and whose
values recur, is the identifier, unless `select_rules` prefers a later one. A serial number does not
recur: `COVID-12` and `Normal-12` share their number only because each class counts from 1.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from biacnet_jax.data import keywords
from biacnet_jax.data.grouping.rules import (
    MIN_WORD_COUNT,
    ComponentRole,
    GroupKeys,
    GroupRule,
    LabelIndex,
    are_dates,
    select_rules,
)

UUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_DICOM_UID, _DATE = r"\d+(?:\.\d+){4,}", r"(?:19|20)\d\d[-_.]\d\d[-_.]\d\d"
_WORD, _ALPHANUMERIC = r"[^\W\d_]+", r"[^\W_]+"
_COMPOUND_TOKENS = (UUID, _DICOM_UID, _DATE)
_FIELD = re.compile(
    rf"([\W_]*)(?:({UUID})|({_DICOM_UID})|({_DATE})|(?P<letters>[^\W\d_]*)\d+|{_WORD})"
)
_OPAQUE_FIELD = re.compile(rf"([\W_]*)(?:({UUID})|{_ALPHANUMERIC})")
_MAX_LITERALS, _MAX_FIELDS, _SAMPLE_SIZE = 8, 12, 500
_MIN_SPARSE_GAP, _MIN_SHARED_FRACTION, _RARE_FRACTION = 5, 0.2, 0.03


class PartialName(NamedTuple):
    """A file name whose first fields have been parsed."""

    image_index: int
    text: str
    """The unparsed remainder."""
    context: str
    """The scope of a serial number: the class, the directory and the earlier fields."""
    view: str = ""
    """The parsed fields that distinguish images within one context, such as the side."""
    previous_word: str = ""


class _Field(NamedTuple):
    separator: str
    value: str
    keyword: str
    """The letters before a number, or the word itself."""
    name: PartialName
    """The name, with the text after this field."""


def find_name_rules(
    names: Sequence[PartialName], labels: LabelIndex, prefix: str = "", depth: int = 0
) -> list[GroupRule]:
    """Returns one rule per family of names with an identifier. Each matches from a name's start.

    `prefix` is the regular expression of the `depth` fields that have been parsed.
    """
    if depth == _MAX_FIELDS or len(names) < 2:
        return []
    families = sorted(_read_fields(names).items())
    return [
        x
        for token, fields in families
        for x in _infer_family_rules(token, fields, labels, prefix, depth)
    ]


def _infer_family_rules(
    token: str, fields: list[_Field], labels: LabelIndex, prefix: str, depth: int
) -> list[GroupRule]:
    """Returns the rules of one family of names, whose next fields match `token`."""
    keys = {field.name.image_index: field.value.casefold() for field in fields}
    keyword = Counter(field.keyword for field in fields).most_common(1)[0][0]
    is_word, is_hash = token == _WORD, token == _ALPHANUMERIC
    is_counter = keyword in keywords.COUNTER and not is_word
    recurrence = _get_recurrence(fields, keys, labels, keyword in keywords.GROUP and not is_word)
    has_group_keyword, role = _has_group_keyword(fields, keyword, is_word), ComponentRole.CATEGORY
    if recurrence and not is_counter:
        role = labels.get_role(keys, has_group_keyword)

    prefix += _to_expression({field.separator for field in fields}, r"[\W_]*")
    rule = GroupRule(f"{prefix}({token}){_get_terminator(fields)}", keys)
    if role is not ComponentRole.CATEGORY:
        values = set(keys.values())
        is_distinctive = has_group_keyword or are_long_and_sparse(values)
        rule = rule._replace(is_distinctive=is_distinctive, is_date=are_dates(values))
    is_rare = recurrence < _RARE_FRACTION
    if role is ComponentRole.IDENTIFIER and is_rare and len(set(keys.values())) < 0.75 * len(keys):
        # Serial numbers with an occasional `img_3 - Copy`: the same number elsewhere is unrelated.
        keys = {x.name.image_index: f"{x.name.context}/{x.value}" for x in fields}
        return [GroupRule(prefix + token, keys, is_local=True)]
    if role is ComponentRole.IDENTIFIER and has_group_keyword and keyword not in keywords.VISIT:
        return [rule]

    remaining = [_consume_field(x, is_word, is_counter or is_hash) for x in fields if x.name.text]
    if is_word:
        token = _to_expression({field.value for field in fields}, token)
    later_rules = find_name_rules(remaining, labels, prefix + token, depth + 1)
    if is_hash:  # What follows a hash may also be a property of the image.
        later_rules = [
            x if labels.has_small_groups(x.keys) else x._replace(is_ambiguous=True)
            for x in later_rules
        ]
    if is_hash and is_rare and later_rules:  # Short hashes collide by chance.
        return later_rules
    return select_rules(rule, role, later_rules, labels)


def _has_group_keyword(fields: list[_Field], keyword: str, is_word: bool) -> bool:
    """Detects `video3` and `video_3` or, given at least three values, `slideA` and `slide_A`."""
    if not is_word:
        return keyword in keywords.GROUP
    names = {(field.name.previous_word, field.value) for field in fields}
    prefixes = (
        keywords.split_path_words(f"{previous} {value}")[-2:-1] for previous, value in names
    )
    return len(names) > 2 and all(not keywords.GROUP.isdisjoint(x) for x in prefixes)


def _read_fields(names: Sequence[PartialName]) -> dict[str, list[_Field]]:
    """Returns the next field of each name, grouped by the regular expression of its type."""
    is_opaque = _are_opaque(names)
    families, numbered = defaultdict(list), defaultdict(list)
    for name in names:
        if not (match := (_OPAQUE_FIELD if is_opaque else _FIELD).match(name.text)):
            continue
        value, letters = match[0][len(match[1]) :], None if is_opaque else match["letters"]
        is_word = value.isalpha() and not is_opaque
        keyword = (value if is_word else letters or name.previous_word).casefold()
        field = _Field(match[1], value, keyword, name._replace(text=name.text[match.end() :]))
        if letters is not None:
            numbered[letters].append(field)
        elif match.lastindex and match.lastindex > 1:
            families[_COMPOUND_TOKENS[match.lastindex - 2]].append(field)
        else:
            families[_WORD if is_word else _ALPHANUMERIC].append(field)
    if sum(len(letters) > 2 for letters in numbered) > _MAX_LITERALS:  # `smith1`, `jones2`
        for letters in list(filter(None, numbered)):
            families[_WORD] += (_split_off_number(x, letters) for x in numbered.pop(letters))
    for letters, fields in numbered.items():
        letters = letters if len(numbered) <= _MAX_LITERALS else r"[^\W\d_]*"
        families[rf"{letters}\d+"] += fields
    return families


def _split_off_number(field: _Field, letters: str) -> _Field:
    text = field.value.removeprefix(letters) + field.name.text
    return field._replace(value=letters, name=field.name._replace(text=text))


def _are_opaque(names: Sequence[PartialName]) -> bool:
    """Returns whether the next fields are hashes, whose runs of letters and digits are random."""
    sample = names[:: len(names) // _SAMPLE_SIZE + 1]
    matches = filter(None, (_OPAQUE_FIELD.match(name.text) for name in sample))
    words = {match[0][len(match[1]) :] for match in matches if not match[2]}
    shapes = Counter(re.sub(r"\d+", "0", re.sub(_WORD, "a", word)) for word in words)
    return sum(count for _, count in shapes.most_common(3)) < 0.8 * len(words)


def _get_recurrence(
    fields: list[_Field], keys: GroupKeys, labels: LabelIndex, has_group_keyword: bool
) -> float:
    """Returns the fraction of names that repeat a value, except by a counter that restarts."""
    counts = Counter(keys.values())
    if len(counts) == len(keys):
        return 0
    # Duplicate detection handles files with one name, such as `x.png` and `x.jpg`.
    variants = {(x.name.context, x.value, x.name.view, x.name.text) for x in fields}
    within_contexts = 1 - len({variant[:2] for variant in variants}) / len(variants)
    overall = 1 - len(counts) / len(keys)
    suffixes = {field.name.text for field in fields}
    if len(suffixes) > 1 and all(keywords.has_only_keywords(x, keywords.SIDE) for x in suffixes):
        return overall  # The side may be the class.
    if has_group_keyword and len({(labels.labels[x], key) for x, key in keys.items()}) < len(keys):
        return overall
    is_sparse_identifier = sum(
        count > 1 for count in counts.values()
    ) >= _MIN_SHARED_FRACTION * len(counts) and (
        (labels.count_values_per_class(keys) >= MIN_WORD_COUNT and _are_sparse(counts))
        or (len(counts) >= MIN_WORD_COUNT and are_long_and_sparse(counts))
    )
    return overall if is_sparse_identifier else within_contexts


def are_long_and_sparse(values: Collection[str]) -> bool:
    return all(re.search(r"\d{5}", value) for value in values) and _are_sparse(values)


def _are_sparse(values: Collection[str]) -> bool:
    """Returns whether the values are too far apart to come from a counter."""
    numbers = sorted({int("0" + re.sub(r"\D", "", value)) for value in values})
    return len(numbers) > 1 and median(b - a for a, b in pairwise(numbers)) >= _MIN_SPARSE_GAP


def _consume_field(field: _Field, is_word: bool, is_view: bool) -> PartialName:
    name = field.name._replace(previous_word=field.value if is_word else "")
    if is_view or (is_word and field.keyword in keywords.VIEW):
        return name._replace(view=f"{name.view}/{field.value}")
    return name._replace(context=f"{name.context}/{field.value}")


def _get_terminator(fields: list[_Field]) -> str:
    """Returns the expression that stops the rule for `10_left` from matching a plain `10`."""
    starts = {field.name.text[:1] for field in fields}
    if all(start.isalpha() for start in starts):
        return r"[^\W\d_]"
    return _escape_literal(starts.pop()) if len(starts) == 1 else ""


def _to_expression(literals: set[str], fallback: str) -> str:
    if len(literals) > _MAX_LITERALS:
        return fallback
    alternatives = "|".join(map(_escape_literal, sorted(literals, reverse=True)))
    return f"(?:{alternatives})" if len(literals) > 1 else alternatives


def _escape_literal(text: str) -> str:
    return re.escape(text).replace(r"\-", "-").replace(r"\ ", " ")

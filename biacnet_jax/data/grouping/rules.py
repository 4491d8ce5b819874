"""Candidate grouping rules, and the tests that distinguish an identifier from a category."""

import enum
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from biacnet_jax.data.examples import normalize_name

# The minimum distinct values per class for numbers, and for words, to count as identifiers.
_MIN_NUMBER_COUNT, MIN_WORD_COUNT = 3, 10
_MIN_AMBIGUOUS_WORD_COUNT = 6
_SMALL_CLASS_FRACTION = 0.05
_MIN_AGREEMENT = 0.9
_MAX_MERGED_GROUPS = 8
_DATE_END = re.compile(r"(?<!\d)(?:19|20)\d\d(?:[-_./]?[01]\d(?:[-_./]?[0-3]\d)?)?$")

GroupKeys = dict[int, str]
"""The group of each image that has one, by the image's index."""


class GroupRule(NamedTuple):
    expression: str
    """A regular expression with one capture."""
    keys: GroupKeys
    is_ambiguous: bool = False
    is_local: bool = False
    """The expression has no capture: the group is the whole path up to its end."""
    is_distinctive: bool = False
    """The values have a keyword such as `case`, or are long numbers too sparse for a counter."""
    is_date: bool = False


class ComponentRole(enum.Enum):
    IDENTIFIER = enum.auto()
    CATEGORY = enum.auto()
    """A class, a site or a constant: too few values to split by."""
    AMBIGUOUS = enum.auto()


class LabelIndex:
    """The label of each image, and the size of each class."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.class_sizes = labels, Counter(labels)

    def count_values_per_class(self, keys: GroupKeys) -> float:
        pairs = {(self.labels[index], key) for index, key in keys.items()}
        return len(pairs) / len({label for label, _ in pairs})

    def has_small_groups(self, keys: GroupKeys) -> bool:
        """Returns whether the mean group is too small a fraction of its class to bias a split."""
        sizes = Counter((self.labels[index], key) for index, key in keys.items())
        total = sum(size**2 / self.class_sizes[label] for (label, _), size in sizes.items())
        return total <= _SMALL_CLASS_FRACTION * len(keys)

    def get_role(
        self, keys: GroupKeys, has_group_keyword: bool, is_directory: bool = False
    ) -> ComponentRole:
        """Classifies the path component whose values are `keys`."""
        values = set(keys.values())
        if len(values) == 1 or all(key == self.labels[index] for index, key in keys.items()):
            return ComponentRole.CATEGORY
        if has_group_keyword:
            return ComponentRole.IDENTIFIER
        values_per_class = self.count_values_per_class(keys)
        if sum(bool(re.search(r"\d", value)) for value in values) <= len(values) / 2:
            if values_per_class >= MIN_WORD_COUNT and (is_directory or self.has_small_groups(keys)):
                return ComponentRole.IDENTIFIER
            is_plausible = (
                values_per_class >= _MIN_NUMBER_COUNT and len(values) >= _MIN_AMBIGUOUS_WORD_COUNT
            )
            return ComponentRole.AMBIGUOUS if is_plausible else ComponentRole.CATEGORY
        if values_per_class == 1:
            return ComponentRole.CATEGORY
        if self.has_small_groups(keys) or (
            values_per_class >= _MIN_NUMBER_COUNT and len(values) >= 5
        ):
            return ComponentRole.IDENTIFIER
        return (
            ComponentRole.AMBIGUOUS if len(values) >= _MIN_NUMBER_COUNT else ComponentRole.CATEGORY
        )


def match_group_keys(pattern: str, paths: Sequence[str]) -> GroupKeys:
    """Returns the normalized first capture of `pattern` for each path that has one."""
    search = re.compile(pattern).search if pattern else lambda _: None
    captures = (match and next(filter(None, match.groups()), None) for match in map(search, paths))
    return {index: normalize_name(capture) for index, capture in enumerate(captures) if capture}


def merge_keys(rules: Sequence[GroupRule]) -> GroupKeys:
    """Returns the union of the rules' keys. Earlier rules take precedence."""
    return {index: key for rule in reversed(rules) for index, key in rule.keys.items()}


def is_nested(inner: Mapping[int, Hashable], outer: Mapping[int, Hashable]) -> bool:
    """Returns whether nearly every group of `inner` is within one group of `outer`."""
    pairs = {(key, outer.get(index, index)) for index, key in inner.items()}
    return len(set(inner.values())) >= _MIN_AGREEMENT * len(pairs)


def are_dates(texts: Iterable[str]) -> bool:
    """Returns whether each text ends in a year, a month or a day."""
    return all(map(_DATE_END.search, texts))


def is_coarsening(keys: GroupKeys, inner_keys: GroupKeys, labels: LabelIndex) -> bool:
    """Returns whether `keys` merge whole groups of `inner_keys` in a class, a few at a time."""
    if not keys or not is_nested(inner_keys, keys):
        return False
    outer_count, inner_count = map(labels.count_values_per_class, (keys, inner_keys))
    return inner_count / _MAX_MERGED_GROUPS <= outer_count < inner_count


def select_rules(
    candidate: GroupRule, role: ComponentRole, later_rules: list[GroupRule], labels: LabelIndex
) -> list[GroupRule]:
    """Selects either the `candidate` path component or the identifiers that follow it."""
    if role is ComponentRole.CATEGORY:
        return later_rules
    certain = [rule for rule in later_rules if not rule.is_ambiguous and not rule.is_local]
    keys = {index: key for index, key in merge_keys(certain).items() if index in candidate.keys}
    if len(keys) >= _MIN_AGREEMENT * len(candidate.keys):
        # An identifier within an ambiguous component shows that this is a site or a subtype.
        if role is ComponentRole.AMBIGUOUS and is_nested(keys, candidate.keys):
            return later_rules
        is_credible = (
            all(rule.is_distinctive for rule in certain)
            or labels.count_values_per_class(keys) >= MIN_WORD_COUNT
        )
        # A patient has several dates, accession numbers or series.
        if is_credible and (candidate.is_date or is_coarsening(keys, candidate.keys, labels)):
            return later_rules
    return [candidate._replace(is_ambiguous=role is ComponentRole.AMBIGUOUS)]

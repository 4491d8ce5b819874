"""Infers `data.group_pattern` from the paths: by convention, then by directory, then by name."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from biacnet_jax.data import keywords
from biacnet_jax.data.examples import parse_split_name
from biacnet_jax.data.grouping.augmentation import (
    ROBOFLOW_SUFFIX,
    find_prefixes,
    to_prefix_expression,
)
from biacnet_jax.data.grouping.names import UUID, PartialName, are_long_and_sparse, find_name_rules
from biacnet_jax.data.grouping.rules import (
    ComponentRole,
    GroupRule,
    LabelIndex,
    are_dates,
    is_coarsening,
    is_nested,
    match_group_keys,
    merge_keys,
    select_rules,
)
from biacnet_jax.data.listing import strip_image_suffix

_CONVENTIONS = (
    r"(TCGA-\w\w-\w{4})",
    r"(?<!\d)(\d{3}_S_\d{4})",  # ADNI
    rf"({UUID})_\d+\.\w+$",  # The frames of a video in Kvasir
)
_PATIENT = re.compile(
    rf"(?<![a-z])((?:{'|'.join(sorted(keywords.PATIENT))})[-_ ]?(?:id)?[-_ ]?[a-z]?)\d", re.I
)
_MAX_TECHNICAL_DIRECTORIES = 30


class InferredPattern(NamedTuple):
    pattern: str
    """The pattern of the unambiguous rules, or an empty string."""
    alternative: str | None = None
    """The pattern that also treats an ambiguous component as an identifier, if there is one."""


def infer_group_pattern(
    paths: Sequence[str], labels: Sequence[str], groups: Sequence[str]
) -> InferredPattern:
    """Infers the pattern whose first capture is a path's patient, slide, video or source image.

    Args:
        paths: The images' paths within the data.
        labels: Their classes, which distinguish an identifier from a class name or number.
        groups: Their current groups. An inferred rule may only merge those that are not paths.
    """
    label_index = LabelIndex(labels)
    conventions = _find_conventions(paths, label_index)
    matched = merge_keys(conventions)
    remaining = [index for index in range(len(paths)) if index not in matched]
    rules = _find_structural_rules(paths, label_index, remaining)
    path_set = set(paths)
    if known_groups := {x: group for x, group in enumerate(groups) if group not in path_set}:
        keys = merge_keys(rules)
        known = {index: group for index, group in known_groups.items() if index in keys}
        has_small_supergroups = (
            known and is_nested(known, keys) and label_index.has_small_groups(keys)
        )
        if not (has_small_supergroups or (known and is_coarsening(keys, known, label_index))):
            rules = []
    rules = conventions + rules
    if any(re.search(ROBOFLOW_SUFFIX, path) for path in paths):
        rules.append(GroupRule(rf"([^/]+){ROBOFLOW_SUFFIX}", {}))
    certain = [rule for rule in rules if not rule.is_ambiguous]
    return InferredPattern(
        _combine_rules(certain, paths), _combine_rules(rules, paths) if rules != certain else None
    )


def _find_conventions(paths: Sequence[str], labels: LabelIndex) -> list[GroupRule]:
    """Returns rules for the identifiers that have a known format, anywhere in the path."""
    expressions = list(_CONVENTIONS)
    if prefixes := {match[1] for match in map(_PATIENT.search, paths) if match}:
        words = "|".join(sorted(prefixes))
        expressions.insert(
            0, rf"(?<![A-Za-z])({words if len(prefixes) == 1 else f'(?:{words})'}\d+)"
        )
    rules = [
        GroupRule(expression, match_group_keys(expression, paths)) for expression in expressions
    ]
    return [
        rule
        for rule in rules
        if rule.keys
        and (len(rule.keys) < len(paths) / 2 or labels.count_values_per_class(rule.keys) > 1)
    ]


def _find_structural_rules(
    paths: Sequence[str], labels: LabelIndex, indices: list[int]
) -> list[GroupRule]:
    directory_rules = _find_directory_rules(paths, labels, indices, 0)
    directory_keys = merge_keys(directory_rules)
    name_rules = _find_file_name_rules(paths, labels, indices)
    if not directory_rules:
        return name_rules
    candidate = directory_rules[0]._replace(keys=directory_keys)
    role = ComponentRole.AMBIGUOUS if candidate.is_ambiguous else ComponentRole.IDENTIFIER
    if select_rules(candidate, role, name_rules, labels) is name_rules:
        return name_rules
    remaining = [index for index in indices if index not in directory_keys]
    return directory_rules + _find_file_name_rules(paths, labels, remaining)


def _find_directory_rules(
    paths: Sequence[str], labels: LabelIndex, indices: list[int], level: int
) -> list[GroupRule]:
    """Returns rules for the outermost directory level, from `level` on, that has identifiers."""
    indices = [index for index in indices if paths[index].count("/") > level]
    if not indices:
        return []
    names = {index: paths[index].split("/")[level] for index in indices}
    technical_names = _find_technical_directories(set(names.values()))
    keys = {x: name for x, name in names.items() if name not in technical_names}
    unique_names = set(keys.values())
    if len(keys) < len(names) / 2:
        return _find_directory_rules(paths, labels, indices, level + 1)
    keyword_count = sum(keywords.has_keyword(name, keywords.GROUP) for name in unique_names)
    has_group_keyword = keyword_count > len(unique_names) / 2 and len(keys) > len(unique_names) > 2
    role = labels.get_role(keys, has_group_keyword, is_directory=True)
    start, end = _get_anchors(paths, indices, level)
    rule = GroupRule(
        f"{start}([^/]+){end}",
        keys,
        is_distinctive=has_group_keyword or are_long_and_sparse(unique_names),
        is_date=are_dates("/".join(paths[x].split("/")[: level + 1]) for x in keys),
    )
    later_rules = _find_directory_rules(paths, labels, indices, level + 1)
    later_keys = merge_keys(later_rules)
    # `p10/p10000032/` is a shard, and then a patient.
    if all(re.match(rf"{re.escape(key)}\d", later_keys.get(x, "")) for x, key in keys.items()):
        return later_rules
    if (selected := select_rules(rule, role, later_rules, labels)) != [rule]:
        return selected
    # `4711_left/` and `4711_right/` are one patient.
    inner = find_name_rules(
        [PartialName(x, key, labels.labels[x]) for x, key in keys.items()], labels
    )
    is_certain = not any(x.is_local or x.is_ambiguous for x in inner)
    if is_certain and is_coarsening(merge_keys(inner), keys, labels):
        merged_rules = [x._replace(expression=f"{start}{x.expression}[^/]*{end}") for x in inner]
        return merged_rules + [rule] * (len(merge_keys(inner)) < len(keys))
    return [rule]


def _get_anchors(paths: Sequence[str], indices: list[int], level: int) -> tuple[str, str]:
    """Returns the expressions before and after a directory at `level`.

    They are anchored at the file name if possible, since other data may have other outer
    directories.
    """
    depths = {path.count("/") for path in paths}
    if len(depths) > 1 or len(indices) < len(paths):
        return "^" + "[^/]+/" * level, "/"
    return "(?:^|/)", "/[^/]+" * (depths.pop() - level) + "$"


def _find_technical_directories(names: set[str]) -> set[str]:
    """Returns the names of splits, shards and views, such as `train`, `part_2` and `40X`."""
    words = keywords.CONTAINER | keywords.VIEW
    matches = {x for x in names if parse_split_name(x) or keywords.has_only_keywords(x, words)}
    if len(matches) > _MAX_TECHNICAL_DIRECTORIES:  # `image_0001/` contains the tiles of one image.
        return set()
    return {
        x for x in matches if not (keywords.has_keyword(x, keywords.SIDE) and re.search(r"\d", x))
    }


def _find_file_name_rules(
    paths: Sequence[str], labels: LabelIndex, indices: list[int]
) -> list[GroupRule]:
    @cache
    def get_context(directory: str) -> str:
        names = directory.split("/")
        return "/".join(x for x in names if not keywords.has_only_keywords(x, keywords.VIEW))

    parts = [strip_image_suffix(paths[index]).rpartition("/") for index in indices]
    texts = [re.sub(ROBOFLOW_SUFFIX, "", name) for _, _, name in parts]
    prefixes = find_prefixes(texts)
    names = [
        PartialName(
            x, text[len(prefix) :], f"{labels.labels[x]}/{get_context(parent)}", parent + prefix
        )
        for x, (parent, _, _), text, prefix in zip(indices, parts, texts, prefixes, strict=True)
    ]
    rules = find_name_rules(names, labels, to_prefix_expression(prefixes))
    templates = {False: "(?:^|/){}[^/]*$", True: "^((?:.*/)?{})[^/]*$"}
    return [x._replace(expression=templates[x.is_local].format(x.expression)) for x in rules]


def _combine_rules(rules: list[GroupRule], paths: Sequence[str]) -> str:
    """Returns one expression in which the first matching rule takes precedence."""
    expressions = list(dict.fromkeys(rule.expression for rule in rules))
    pattern = "|".join(expressions)
    if len(expressions) < 2:
        return pattern
    ordered = f"^(?:{'|'.join(f'.*?{expression}' for expression in expressions)})"
    return (
        pattern if match_group_keys(pattern, paths) == match_group_keys(ordered, paths) else ordered
    )

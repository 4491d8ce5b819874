"""Seeded, stratified splits that keep each group in one split."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from biacnet_jax.data.examples import Example, Split, get_class_names
from biacnet_jax.errors import UserError, format_list

Partition = TypeVar("Partition", bound=str)
"""The name of a split or a fold."""
SPLIT_FRACTIONS: dict[Split, float] = {"train": 0.7, "val": 0.1, "test": 0.2}


def group_duplicate_indices(values: Iterable[Hashable]) -> list[list[int]]:
    """Returns the indices of each value that occurs more than once."""
    indices_by_value = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_value[value].append(index)
    return [indices for indices in indices_by_value.values() if len(indices) > 1]


def merge_example_groups(
    examples: Sequence[Example], linked_indices: Iterable[Sequence[int]]
) -> list[Example]:
    """Applies `merge_groups` to the groups of `examples`."""
    groups = merge_groups([example.group for example in examples], linked_indices)
    return replace_groups(examples, groups)


def merge_groups(groups: Sequence[str], linked_indices: Iterable[Sequence[int]]) -> list[str]:
    """Merges the groups at each list of indices, transitively, under the name that sorts first."""
    disjoint_set = DisjointSet(groups)
    for first, *others in linked_indices:
        for other in others:
            disjoint_set.merge(groups[first], groups[other])
    merged_names: dict[str, str] = {}
    for subset in disjoint_set.subsets():
        merged_names |= dict.fromkeys(subset, min(subset))
    return [merged_names[group] for group in groups]


def replace_groups(examples: Sequence[Example], groups: Sequence[str]) -> list[Example]:
    pairs = zip(examples, groups, strict=True)
    return [x if x.group == group else replace(x, group=group) for x, group in pairs]


def assign_splits(examples: Sequence[Example], seed: int, by_group: bool = True) -> list[Example]:
    """Keeps the predefined splits of `examples`, and takes the missing ones from `train`.

    A dataset with only `train` and `val` gets no test split.
    """
    predefined = {example.split for example in examples} - {None}
    if predefined and "train" not in predefined:
        raise UserError(
            f"The dataset has {' and '.join(sorted(map(str, predefined)))} but no train split. "
            "Add one, or evaluate a model on the dataset with `biacnet evaluate`."
        )
    if "val" in predefined:
        _check_training_classes(examples)
        return list(examples)
    fractions = dict(SPLIT_FRACTIONS)
    if "test" in predefined:
        del fractions["test"]

    unassigned = [example for example in examples if example.split != "test"]
    splits = _partition_examples(unassigned, fractions, seed, by_group)
    assigned = [x if x.split == "test" else replace(x, split=splits[x.path]) for x in examples]
    _check_training_classes(assigned)
    return assigned


def assign_test_fold(
    examples: Sequence[Example], fold: int, fold_count: int, seed: int, by_group: bool = True
) -> list[Example]:
    """Assigns `fold` (from 1) to `test` and all others to `train`, over any predefined splits."""
    fractions = {f"fold {number}": 1 / fold_count for number in range(1, fold_count + 1)}
    folds = _partition_examples(examples, fractions, seed, by_group)
    return [
        replace(x, split="test" if folds[x.path] == f"fold {fold}" else "train") for x in examples
    ]


def get_unseen_group_mask(examples: Sequence[Example], split: Split) -> list[bool]:
    """Returns, for each example in `split`, whether its group is in no earlier split."""
    earlier_splits = ("train",) if split == "val" else ("train", "val")
    seen_groups = {example.group for example in examples if example.split in earlier_splits}
    return [example.group not in seen_groups for example in examples if example.split == split]


def _partition_examples(
    examples: Sequence[Example], fractions: Mapping[Partition, float], seed: int, by_group: bool
) -> dict[str, Partition]:
    """Returns the partition of each path. Unless `by_group`, each image is its own group."""
    groups = {x.path: x.group if by_group else x.path for x in examples}
    group_labels = defaultdict(list)
    for example in examples:
        group_labels[groups[example.path]].append(example.label)
    partitions = _assign_groups_to_splits(group_labels, get_class_names(examples), fractions, seed)
    return {path: partitions[group] for path, group in groups.items()}


def _assign_groups_to_splits(
    group_labels: Mapping[str, list[str]],
    classes: Sequence[str],
    fractions: Mapping[Partition, float],
    seed: int,
) -> dict[str, Partition]:
    """Assigns each group greedily to the split where its classes are most underrepresented.

    This is the role of scikit-learn's `StratifiedGroupKFold`, with unequal fractions.
    The cost is that of the Sainte-Laguë apportionment method. Large groups go first, so that small
    ones can correct the counts. Groups of similar size are ordered by a hash of `seed` and their
    name, which makes the result independent of file order and library versions.
    """

    def get_sort_key(group: str) -> tuple[int, bytes]:
        digest = hashlib.sha256(ascii((seed, group)).encode()).digest()
        return -len(group_labels[group]).bit_length(), digest

    groups = sorted(group_labels, key=get_sort_key)
    class_indices = {name: index for index, name in enumerate(classes)}
    group_sizes = np.zeros((len(groups), len(classes)), np.int32)
    for sizes, group in zip(group_sizes, groups, strict=True):
        np.add.at(sizes, [class_indices[label] for label in group_labels[group]], 1)

    splits, split_fractions = list(fractions), np.array(list(fractions.values()))
    remaining_group_counts = (group_sizes > 0).sum(0)
    _check_group_counts(classes, remaining_group_counts, splits)

    class_sizes = group_sizes.sum(0)
    split_sizes = np.zeros((len(splits), len(classes)))
    assignments = {}
    for group, sizes in zip(groups, group_sizes, strict=True):
        costs = ((split_sizes + sizes / 2) * sizes / class_sizes**2).sum(1) / split_fractions
        # The last groups of a class go to the splits that still lack the class, train first.
        is_empty = split_sizes == 0
        is_forced = (is_empty & (sizes > 0) & (is_empty.sum(0) >= remaining_group_counts)).any(1)
        split_index = is_forced.argmax() if is_forced.any() else costs.argmin()
        assignments[group] = splits[split_index]
        split_sizes[split_index] += sizes
        remaining_group_counts -= sizes > 0
    return assignments


def _check_group_counts(
    classes: Sequence[str], group_counts: np.ndarray, splits: Sequence[str]
) -> None:
    pairs = zip(classes, group_counts, strict=True)
    if small_classes := [f"{name}: {count}" for name, count in pairs if count < len(splits)]:
        raise UserError(
            f"To appear in {', '.join(splits)}, a class needs {len(splits)} independent images "
            "(duplicates count once, as do the images of one lesion or patient). These classes are "
            "too small. Add images, remove the classes or, if the inferred groups are wrong, set "
            f"data.group_pattern:{format_list(small_classes)}"
        )


def _check_training_classes(examples: Sequence[Example]) -> None:
    train_classes = get_class_names(example for example in examples if example.split == "train")
    if missing := [name for name in get_class_names(examples) if name not in train_classes]:
        raise UserError(
            "These classes have no training images. "
            f"Add images, or spell each class the same way in every split:{format_list(missing)}"
        )

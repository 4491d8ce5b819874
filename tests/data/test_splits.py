import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.examples import SPLITS, Example
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.splits import (
    assign_splits,
    assign_test_fold,
    get_unseen_group_mask,
    merge_example_groups,
)


def make_examples(rows):
    """Builds examples from rows of (label, group) or (label, group, split)."""
    return [Example(FileEntry(f"{n:05}.png", "", bytes), *row) for n, row in enumerate(rows)]


def make_ungrouped_examples(**counts):
    return make_examples(
        (label, f"{label}{n}") for label, count in counts.items() for n in range(count)
    )


@st.composite
def generate_examples(draw):
    """Each class has three exclusive groups, and any number of mixed-class groups."""
    classes = "abcd"[: draw(st.integers(2, 4))]
    exclusive_rows = [(label, f"{label}{n}") for label in classes for n in range(3)]
    groups = st.sampled_from([group for _, group in exclusive_rows] + [f"g{n}" for n in range(25)])
    extra_rows = draw(st.lists(st.tuples(st.sampled_from(classes), groups), max_size=120))
    return make_examples(exclusive_rows + [(x, g) for x, g in extra_rows if g[0] in (x, "g")])


@given(generate_examples(), st.integers(0, 2**31 - 1))
def test_assign_splits_keeps_groups_intact_and_ignores_example_order(examples, seed):
    assigned = assign_splits(examples, seed)
    assert [(x.path, x.label) for x in assigned] == [(x.path, x.label) for x in examples]
    splits_by_group = defaultdict(set)
    for example in assigned:
        splits_by_group[example.group].add(example.split)
    assert all(len(splits) == 1 and splits <= set(SPLITS) for splits in splits_by_group.values())
    assert {x.label for x in assigned if x.split == "train"} == {x.label for x in examples}
    assert {x.split for x in assigned} == set(SPLITS)

    shuffled = random.Random(seed).sample(examples, len(examples))
    assert sorted(assign_splits(shuffled, seed), key=lambda x: x.path) == assigned


def test_assign_splits_gives_exact_fractions_for_classes_of_500():
    counts = Counter(
        (x.label, x.split) for x in assign_splits(make_ungrouped_examples(a=500, b=500), 0)
    )
    assert [counts[label, split] for label in "ab" for split in SPLITS] == [350, 50, 100] * 2


def test_assign_splits_depends_on_seed():
    examples = make_ungrouped_examples(a=30, b=30)
    assert assign_splits(examples, 0) != assign_splits(examples, 1)


def test_assign_splits_needs_three_images_per_class():
    assigned = assign_splits(make_ungrouped_examples(a=50, rare=3), 0)
    assert {x.split for x in assigned if x.label == "rare"} == set(SPLITS)
    with pytest.raises(UserError, match="rare: 2"):
        assign_splits(make_ungrouped_examples(a=50, rare=2), 0)


def test_missing_validation_split_is_taken_from_train():
    rows = [(x, f"{x}{n}", "train" if n < 16 else "test") for x in "ab" for n in range(20)]
    assigned = assign_splits(make_examples(rows), 0)
    assert [x.split == "test" for x in assigned] == [row[2] == "test" for row in rows]
    assert Counter(x.split for x in assigned) == {"train": 28, "val": 4, "test": 8}


def test_merge_example_groups_is_transitive():
    examples = make_examples([("a", "p"), ("a", "q"), ("a", "q"), ("a", "r"), ("a", "s")])
    assert [x.group for x in merge_example_groups(examples, [(3, 2), (0, 1)])] == [*"pppps"]


def test_isic_splits_are_grouped_by_lesion_and_stratified(real_data_directory):
    examples = load_examples(DataConfig(dataset="isic2018", path=real_data_directory / "isic2018"))
    assigned = assign_splits(examples, 0)
    assert len({(x.group, x.split) for x in assigned}) == 7470
    totals, counts = (
        Counter(x.label for x in assigned),
        Counter((x.label, x.split) for x in assigned),
    )
    for label, total in totals.items():
        for split, fraction in zip(SPLITS, (0.7, 0.1, 0.2), strict=True):
            assert abs(counts[label, split] - fraction * total) <= 2
    by_image = assign_splits(examples, 0, by_group=False)
    assert 0.3 < get_unseen_group_mask(by_image, "test").count(False) / 2003 < 0.45


def test_folds_are_grouped_and_stratified():
    examples = [
        Example(FileEntry(f"{group}-{x}", "", bytes), "ab"[group < 10], str(group), "val")
        for group in range(60)
        for x in range(2)
    ]
    folds = [assign_test_fold(examples, fold, 5, seed=0) for fold in range(1, 6)]
    test_splits = [[x for x in fold if x.split == "test"] for fold in folds]
    assert sorted(x.path for test in test_splits for x in test) == sorted(x.path for x in examples)
    assert [(len(test), sum(x.label == "b" for x in test)) for test in test_splits] == [(24, 4)] * 5
    assert all(all(get_unseen_group_mask(assign_splits(fold, 0), "test")) for fold in folds)

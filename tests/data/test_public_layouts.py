"""The layouts of public datasets, from the files to the split, with default settings."""

from collections import Counter

import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.dataset_index import DatasetIndex
from tests.data import public_layouts


def index_layout(name, directory, **settings):
    if not (directory / "data").exists():
        getattr(public_layouts, f"write_{name}")(directory)
    table = next(directory.glob("*.*"), None)
    return DatasetIndex.from_config(
        DataConfig(path=directory / "data", labels=table, **settings), 0
    ).split_and_scale()


def count_images(dataset_index, field):
    return Counter(getattr(example, field) for example in dataset_index.examples)


@pytest.mark.parametrize(
    ("name", "class_sizes", "group_size"),
    [
        ("mask_directories", {"COVID": 20, "Normal": 20, "Viral Pneumonia": 20}, 1),
        ("patient_directories", {"0": 60, "1": 40}, 10),
        ("split_tables", {"cancer": 30, "normal": 30}, 1),
        ("augmented_copies", {"cancer": 30, "normal": 30}, 3),
        ("paired_eyes", {"0": 20, "1": 20, "2": 20}, 2),
        ("patient_subdirectories", {"benign": 40, "malignant": 40}, 8),
        ("jsonl_table", {"benign": 20, "malignant": 20}, 1),
        ("large_profiles", {"stroma": 10, "tumor": 10}, 1),
    ],
)
def test_layout_yields_expected_classes_and_groups(name, class_sizes, group_size, tmp_path):
    dataset_index = index_layout(name, tmp_path)
    assert count_images(dataset_index, "label") == class_sizes
    assert set(count_images(dataset_index, "group").values()) == {group_size}
    assert not dataset_index.find_leaked_examples() and not dataset_index.unreadable
    if name == "split_tables":
        assert count_images(dataset_index, "split") == {"train": 40, "val": 10, "test": 10}


def test_nested_classes_require_class_level(tmp_path):
    with pytest.raises(UserError, match=r"(?s)=1: 2 classes.*=2: 2 classes.*=3: 6 classes"):
        index_layout("nested_classes", tmp_path)
    dataset_index = index_layout("nested_classes", tmp_path, class_level=3)
    assert list(count_images(dataset_index, "label").values()) == [10] * 6


def test_space_delimited_table_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"(?s)(?=.*header)(?=.*comma)"):
        index_layout("spaced_table", tmp_path)


def test_default_label_names_implicit_class(tmp_path):
    with pytest.raises(UserError, match=r"data\.default_label"):
        index_layout("implicit_class", tmp_path)
    dataset_index = index_layout("implicit_class", tmp_path, default_label="neither")
    expected = {"melanoma": 10, "seborrheic_keratosis": 10, "neither": 30}
    assert count_images(dataset_index, "label") == expected

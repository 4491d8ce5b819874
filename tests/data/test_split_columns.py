import pytest

from biacnet_jax import UserError
from tests.data.label_table_helpers import load_columns

LABELS = {"label": "abab"}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"phase": ["train", "train", "dev", "holdout"]}, "train train val test"),
        ({"Usage": ["Training", "PublicTest", "PrivateTest", "Training"]}, "train test test train"),
        ({"Teil": ["trainval", "trainval", "ExternalTest", "held-out"]}, "train train test test"),
        ({"is_test": [0, 0, 1, 0]}, "train train test train"),
        ({"isTest": ["", "x", "", ""]}, "train test train train"),
        ({"holdout": ["no", "no", "no", "yes"]}, "train train train test"),
        ({"is_valid": [False, False, True, False]}, "train train val train"),
        ({"is_train": [1.0, 1.0, 0.0, 1.0]}, "train train test train"),
        ({"is_training_image": "1101"}, "train train test train"),
        ({"arm": ["test", "test", "test", "control"]}, "None None None None"),
        ({"is_valid": "0100", "is_test": "0010"}, "train val test train"),
        ({"train": "1001", "valid": "0100", "test": "0010"}, "train val test train"),
        ({"phase": ["arterial", "venous"] * 2}, "None None None None"),
        ({"covid_test": "0101", "reason": ["blood test", "pain"] * 2}, "None None None None"),
    ],
)
def test_split_is_read_from_columns(tmp_path, columns, expected):
    assert [str(x.split) for x in load_columns(tmp_path, LABELS | columns)] == expected.split()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"phase": ["train", "train", "test", "extra"]}, "row 5: extra"),
        ({"Teil": ["train", "train", "test", "tset"]}, "row 5: tset"),
        ({"Teil": ["train", "train", "test", ""]}, r"row 5: \(empty\)"),
        ({"Teil": ["train", "train", "train", "external"]}, "row 5: external"),
        ({"Teil": ["", "", "", "holdout"]}, r"row 2: \(empty\)"),
        ({"cohort": ["derivation"] * 3 + ["holdout"]}, "row 2: derivation"),
        ({"train_or_test": "0001"}, "train_or_test must be train, val or test"),
        ({"partition": "0012"}, "partition must be train, val or test"),
        ({"is_test": [0, 1, 0, "maybe"]}, "row 5: maybe"),
        ({"is_test": [0, 1, 0, ""]}, r"row 5: \(empty\)"),
        ({"is_valid": "0100", "is_test": "0110"}, "row 3: 1, 1"),
        ({"is_valid": "1110"}, "usable images"),
        ({"run1": ["train", "test"] * 2, "run2": ["test", "train"] * 2}, "splits: run1, run2"),
    ],
)
def test_invalid_split_column_raises_unless_disabled(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        load_columns(tmp_path, LABELS | columns)
    assert {x.split for x in load_columns(tmp_path, LABELS | columns, split_column="")} == {None}


def test_validation_flag_keeps_the_test_directory(tmp_path):
    images = ["train/1.png", "train/2.png", "train/3.png", "test/4.png"]
    examples = load_columns(tmp_path, LABELS | {"is_valid": "0100"}, images)
    assert [example.split for example in examples] == ["train", "val", "train", "test"]


@pytest.mark.parametrize("outside_path", ["4.png", "extra/4.png"])
@pytest.mark.parametrize("parent", ["", "images/"])
def test_image_outside_split_directories_raises_user_error(tmp_path, parent, outside_path):
    images = [f"{parent}{name}" for name in ("train/1.png", "train/2.png", "test/3.png")] + [
        outside_path
    ]
    with pytest.raises(UserError, match=f"(?s)its own split.*row 5: {outside_path}"):
        load_columns(tmp_path, LABELS, images)
    assert {x.split for x in load_columns(tmp_path, LABELS, images, split_column="")} == {None}


def test_split_directories_are_detected_at_any_level(tmp_path):
    images = ["a/train/1.png", "b/train/2.png", "a/test/3.png", "b/dev/4.png"]
    examples = load_columns(tmp_path, LABELS, images)
    assert [example.split for example in examples] == ["train", "train", "test", "val"]

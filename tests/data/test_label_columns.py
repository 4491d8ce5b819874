import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.sources.tables.subgroup_columns import read_subgroup_columns
from tests.data.label_table_helpers import get_group_indices, load_columns, write_files

IMAGES = ["benign/1.png", "benign/2.png", "malignant/3.png", "malignant/4.png"]
CLASSES = ["benign", "benign", "malignant", "malignant"]
PATIENTS = {"patient_id": "pqqr"}
IMPLICIT = {"melanoma": "1000", "keratosis": "0100"}


def get_labels(examples):
    return [example.label for example in examples]


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"sex": "fmmf"},
        {"sex": "ffmm"},
        {"Patient Age": "5667", "scanner": "abab", "left_eye": "1010", "right_eye": "0101"},
        {"Befund": "bbmm", "smoker": "ynny"},
    ],
)
def test_labels_come_from_directories_and_groups_from_the_table(tmp_path, columns):
    examples = load_columns(tmp_path, PATIENTS | columns, IMAGES)
    assert get_labels(examples) == CLASSES
    assert get_group_indices(examples) == [0, 1, 1, 3]


def test_subgroups_are_read_beside_class_directories(tmp_path):
    files = [x.file for x in load_columns(tmp_path, PATIENTS | {"sex": "fmmf"}, IMAGES)]
    config = DataConfig(path=tmp_path / "data", labels=tmp_path / "labels.csv")
    assert read_subgroup_columns(config, ["sex"], files, IMAGES[2:]) == {"sex": ["m", "f"]}


def test_directories_keep_their_splits_beside_a_table(tmp_path):
    images = [f"{x}/{y}" for x, y in zip(["train", "test"] * 2, IMAGES, strict=True)]
    examples = load_columns(tmp_path, PATIENTS, images)
    assert get_labels(examples) == CLASSES
    assert [example.split for example in examples] == ["train", "test"] * 2


def test_image_without_a_row_is_kept_unless_it_could_leak(tmp_path):
    write_files(tmp_path, ["benign/5.png"])
    assert get_labels(load_columns(tmp_path, {"sex": "fmmf"}, IMAGES)) == [*CLASSES, "benign"]
    with pytest.raises(UserError, match=r"(?s)group is unknown.*benign/5\.png"):
        load_columns(tmp_path, PATIENTS, IMAGES)
    with pytest.raises(UserError, match=r"(?s)split is unknown.*benign/5\.png"):
        load_columns(tmp_path, {"is_test": "0101"}, IMAGES)


def test_label_candidate_beside_directories_requires_label_column(tmp_path):
    columns = PATIENTS | {"grade": "0112"}
    with pytest.raises(UserError, match=r"directories \(benign, malignant\), or in .*: grade"):
        load_columns(tmp_path, columns, IMAGES)
    assert get_labels(load_columns(tmp_path, columns, IMAGES, label_column="")) == CLASSES
    assert get_labels(load_columns(tmp_path, columns, IMAGES, label_column="grade")) == [*"0112"]


@pytest.mark.parametrize(
    ("directories", "columns"),
    [
        (CLASSES, {"label": "0112"}),
        (["HAM_images_part_1", "HAM_images_part_2"] * 2, {"Befund": "0112"}),
        (["9001", "9002"] * 2, {"Befund": "0112"}),
        ("pqqr", PATIENTS | {"Befund": "0112"}),
    ],
)
def test_label_column_takes_precedence_over_other_directories(tmp_path, directories, columns):
    images = [f"{directory}/{index}.png" for index, directory in enumerate(directories)]
    assert get_labels(load_columns(tmp_path, columns, images)) == [*"0112"]


def test_attribute_is_label_only_if_requested(tmp_path):
    columns = PATIENTS | {"sex": "fmmf"}
    with pytest.raises(UserError, match=r"only sex.*data\.label_column"):
        load_columns(tmp_path, columns)
    assert get_labels(load_columns(tmp_path, columns, label_column="sex")) == [*"fmmf"]


@pytest.mark.parametrize(
    "columns",
    [
        {"dr_grade": "0123", "left_eye": "1010", "right_eye": "0101"},
        {"dr_grade": "0110", "left_eye": "1010", "right_eye": "0101"},
        {"severity": "0123", "OD": "1010", "OS": "0101"},
        {"grade": "0120", "category": "abab"},
        {"Befund": "xyyx", "category": "abab"},
    ],
)
def test_ambiguous_label_lists_the_candidates(tmp_path, columns):
    with pytest.raises(UserError, match=f"could be the label: {', '.join(columns)}\\."):
        load_columns(tmp_path, columns)


def test_ambiguous_column_name_is_label_beside_attributes(tmp_path):
    examples = load_columns(tmp_path, {"sex": "fmmf", "category": "abab", "age": "5678"})
    assert get_labels(examples) == [*"abab"]


@pytest.mark.parametrize("extra", [{}, {"age": "5678", "sex": "fmfm"}])
def test_default_label_names_the_rows_of_zeros(tmp_path, extra):
    with pytest.raises(UserError, match=r"2 of 4 rows have 0 .*data\.default_label=NAME"):
        load_columns(tmp_path, IMPLICIT | extra)
    examples = load_columns(tmp_path, IMPLICIT | extra, default_label="nevus")
    assert get_labels(examples) == ["melanoma", "keratosis", "nevus", "nevus"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"melanoma": "1100", "keratosis": "0100"}, "row 3: it marks melanoma, keratosis"),
        ({"melanoma": [1, 0, 0, ""], "keratosis": [0, 1, 0, ""]}, "row 5: its cells are empty"),
        ({"label": "0101"}, "applies to 0/1 columns"),
    ],
)
def test_default_label_does_not_suppress_row_errors(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        load_columns(tmp_path, columns, default_label="nevus")


def test_chestxray14_is_rejected_as_multi_label(real_data_directory):
    directory = real_data_directory / "chestxray14"
    with pytest.raises(UserError, match=r"(?s)exactly one of Atelectasis.*row 3: it marks Atel"):
        load_examples(DataConfig(path=directory / "images.zip", labels=directory / "labels.csv"))

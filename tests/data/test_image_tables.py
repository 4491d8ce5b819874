import datetime
import json

import openpyxl
import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.sources.tables.subgroup_columns import read_subgroup_columns
from tests.data.label_table_helpers import write_files
from tests.helpers import zip_directory

IMAGES = ["test/1.jpg", "train/1.jpg", "train/2.jpg"]
TRAIN = "image,label,patient,sex\n1.jpg,a,p,f\n2.jpg,b,q,m"
TEST = "Sex;Patient;Label;file_name\nm;Q;b;1.jpg"
EXPECTED = [
    ("test/1.jpg", "b", "test"),
    ("train/1.jpg", "a", "train"),
    ("train/2.jpg", "b", "train"),
]


def make_config(root, images, tables, discover=False):
    labels = None if discover else [root / name for name in tables]
    return DataConfig(path=write_files(root, images, tables), labels=labels)


def load_rows(config):
    return [(example.path, example.label, example.split) for example in load_examples(config)]


def read_column(config, column_name):
    files = [example.file for example in load_examples(config)]
    return read_subgroup_columns(
        config, [column_name], files, [file.path for file in files]
    ).popitem()[1]


def write_workbook(path, worksheets):
    workbook = openpyxl.Workbook()
    for name, rows in worksheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize(
    ("names", "discover"),
    [
        (("train.csv", "test.csv"), False),
        (("tables/train/labels.csv", "tables/test/labels.csv"), False),
        (("data/train/a.csv", "data/test/b.csv"), False),
        (("data/train/_classes.csv", "data/test/_classes.csv"), True),
        (("data/train_labels.csv", "data/test_labels.csv"), True),
    ],
)
def test_one_table_per_split_yields_splits_and_groups(tmp_path, names, discover):
    config = make_config(tmp_path, IMAGES, dict(zip(names, (TRAIN, TEST), strict=True)), discover)
    assert load_rows(config) == EXPECTED
    test, first, second = (example.group for example in load_examples(config))
    assert test == second != first
    assert read_column(config, "sex") == ["m", "f", "m"]


def test_tables_are_discovered_inside_a_zip(tmp_path):
    tables = {
        "data/train/metadata.csv": TRAIN,
        "data/test/metadata.jsonl": json.dumps({"file_name": "1.jpg", "label": "b", "sex": "m"}),
        "data/test/sample_labels.csv": "image,label\n1.jpg,a",
        "data/classes.csv": "label,name\na,benign\nb,malignant",
    }
    data = write_files(tmp_path, IMAGES, tables)
    config = DataConfig(path=zip_directory(data, tmp_path / "data.zip", "export/v1/"))
    assert load_rows(config) == EXPECTED
    assert read_column(config, "sex") == ["m", "f", "m"]


def test_tables_are_not_discovered_beside_class_directories(tmp_path):
    tables = {"data/labels.csv": "image,label\n1,a\n2,b"}
    config = make_config(tmp_path, ["x/1.jpg", "y/2.jpg"], tables, discover=True)
    assert [example.label for example in load_examples(config)] == ["x", "y"]


def test_one_hot_columns_are_aligned_by_name(tmp_path):
    tables = {"train.csv": "image,ER+,ER-\n1,1,0\n2,0,1", "test.csv": "image,ER-,ER+\n1,1,0"}
    assert [x[1] for x in load_rows(make_config(tmp_path, IMAGES, tables))] == ["ER-", "ER+", "ER-"]


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"a.csv": "image,dx\n1,x\n2,x", "b.csv": "image,dx\n3,x"}, [None, None, None]),
        (
            {"train.csv": "image,dx\n1,x\n2,x", "dev.csv": "image,dx\n3,x"},
            ["train", "train", "val"],
        ),
        (
            {"train.csv": "image,dx,is_valid\n1,x,0\n2,x,1", "test.csv": "image,dx\n3,x"},
            ["train", "val", "test"],
        ),
    ],
)
def test_table_names_assign_splits_within_one_directory(tmp_path, tables, expected):
    config = make_config(tmp_path, ["train/1.jpg", "train/2.jpg", "train/3.jpg"], tables)
    assert [example.split for example in load_examples(config)] == expected


def test_split_column_resolves_equal_file_names(tmp_path):
    tables = {"train_test.csv": "image,label,split\n1,b,test\n1,a,train\n2,b,train"}
    assert load_rows(make_config(tmp_path, IMAGES, tables)) == EXPECTED


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        (
            ["1.jpg", "2.jpg"],
            {"all.csv": "image,dx\n1,a", "test.csv": "image,dx\n2,a"},
            r"not assigned to one.*row 2 of \S+all\.csv",
        ),
        (
            ["1.jpg"],
            {"train.csv": "image,dx\n1,a", "test.csv": "image,dx\n1,a"},
            r"test\.csv: 1\.jpg is also in row 2 of \S+train\.csv",
        ),
        (
            IMAGES,
            {"train.csv": TRAIN, "test.csv": "image,sex\n1,f"},
            r"test\.csv has no column label",
        ),
        (
            ["train/1.jpg", "test/2.jpg", "test/3.jpg"],
            {"train.csv": TRAIN, "test.csv": "image,label\n3,a"},
            r"training table.*row 3: test/2\.jpg",
        ),
        (["1.jpg", "2.jpg"], {"labels.txt": "p1 1.jpg a\np2 2.jpg b"}, "spaces.*commas.*header"),
        (
            ["1.jpg"],
            {"labels.jsonl": '{"image": "1.jpg"}\n{"image"'},
            "line 2 is not a JSON object",
        ),
        (
            ["1.jpg", "2.jpg"],
            {"labels.jsonl": '{"image": "1", "label": 0}\n\n{"image": "2", "label": null}'},
            "row 3: it has no label",
        ),
        (["1.jpg"], {"labels.xlsx": "image,label\n1,a"}, "not a readable workbook"),
    ],
)
def test_invalid_tables_raise_user_error(tmp_path, images, tables, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        load_examples(make_config(tmp_path, images, tables))


def test_workbook_cells_are_read_as_displayed(tmp_path):
    day, path = datetime.date(2024, 2, 1), tmp_path / "labels.xlsx"
    rows = [
        [],
        ["Study"],
        ["image", "label", "patient", "date"],
        [7.0, 1.0, 12, day],
        ["007", 0.5, None, day],
    ]
    workbook = write_workbook(
        path, {"legend": [["Exported by the clinic"]], "data": rows, "old": [*rows[:3], [7, 2]]}
    )
    workbook["data"].merge_cells("C4:C5")
    workbook["old"].sheet_state = "hidden"
    workbook.save(path)
    config = DataConfig(path=write_files(tmp_path, ["007.png", "7.png"]), labels=path)
    rows = [(example.path, example.label, example.group) for example in load_examples(config)]
    assert rows == [("007.png", "0.5", "12"), ("7.png", "1", "12")]
    assert read_column(config, "date") == ["2024-02-01"] * 2


def test_worksheet_names_assign_splits(tmp_path):
    worksheets = {
        "Train": [["image", "dx"], [1, "a"], [2, "b"]],
        "Test": [["dx", "image"], ["b", 1]],
    }
    write_workbook(path := tmp_path / "labels.xlsx", worksheets)
    assert load_rows(DataConfig(path=write_files(tmp_path, IMAGES), labels=path)) == EXPECTED

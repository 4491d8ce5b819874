import zipfile

import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.sources import load_examples
from tests.helpers import write_images, zip_directory

NAMES = ["007.png", "7.png", "sub/a.b.JPG"]
REFERENCE_TABLE = "image,dx,patient_id\n007.png,NA,01\n7.png,None,1\nsub/a.b.JPG,01,01\n"
EXPECTED = [("007.png", "NA", "01"), ("7.png", "None", "1"), ("sub/a.b.JPG", "01", "01")]


@pytest.fixture
def load_table(tmp_path):
    def write_and_load(text, names=NAMES, **settings):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        images = write_images(tmp_path / "images", names)
        return load_examples(DataConfig(path=images, labels=tmp_path / "labels.csv", **settings))

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_TABLE,
        REFERENCE_TABLE.replace(",", ";"),
        REFERENCE_TABLE.replace(",", "\t"),
        "\ufeff" + REFERENCE_TABLE,
        REFERENCE_TABLE.replace("\n", "\r\n"),
        REFERENCE_TABLE.replace("\n", "\n\n,,\n"),
        REFERENCE_TABLE.replace(",", " , "),
        REFERENCE_TABLE.replace(",NA,", ', "NA",'),
        "Skin study, final\nExported,2024,by the clinic\n\n" + REFERENCE_TABLE,
        "sep=;\n" + REFERENCE_TABLE.replace(",", ";"),
        REFERENCE_TABLE.replace("image,dx,patient_id", "IMAGE,Dx,Patient ID"),
        REFERENCE_TABLE.replace("patient_id", "MRN"),
        REFERENCE_TABLE.replace("patient_id", "Patient No."),
        REFERENCE_TABLE.replace("image,dx", "Bild,Befund"),
        REFERENCE_TABLE.replace(".png", "").replace(".JPG", ""),
        REFERENCE_TABLE.replace("sub/", ""),
        REFERENCE_TABLE.replace("sub/", "C:\\data\\images\\sub\\").replace(".JPG", ".jpg"),
        REFERENCE_TABLE.replace("sub/", "./sub/"),
        REFERENCE_TABLE + "007.png,NA,01\n",
        ",image,dx,patient_id\n6,007,NA,01\n7,7,None,1\n8,a.b,01,01",
    ],
)
def test_table_variants_yield_same_examples(load_table, text):
    assert [(x.path, x.label, x.group) for x in load_table(text)] == EXPECTED


def test_zipped_images_and_table_yield_same_examples(load_table, tmp_path):
    load_table(REFERENCE_TABLE)
    (tmp_path / "zips").mkdir()
    images = zip_directory(tmp_path / "images", tmp_path / "zips/images.zip", "wrapper/")
    with zipfile.ZipFile(tmp_path / "zips/labels.zip", "w") as archive:
        archive.writestr("tables/labels.csv", REFERENCE_TABLE)
    for source in (images, images.parent):
        examples = load_examples(DataConfig(path=source, labels=tmp_path / "zips/labels.zip"))
        assert [(x.path.removeprefix("wrapper/"), x.label, x.group) for x in examples] == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "image,MEL,NV\n007,1.0,0.0\n7,0.0,1.0\na.b,1,0\n",
        "image;age;MEL;NV\n007;50;1,0;0,0\n7;60;0,0;1,0\na.b;;TRUE;FALSE\n",
    ],
)
def test_one_hot_columns_yield_labels(load_table, text):
    assert [x.label for x in load_table(text)] == ["MEL", "NV", "MEL"]


def test_files_without_a_row_are_counted(load_table, capfd):
    assert len(load_table(REFERENCE_TABLE, [*NAMES, "extra1.png", "extra2.png"])) == 3
    assert "Skipped 2 files without a table row" in capfd.readouterr().err


def test_config_selects_label_and_group_columns(load_table):
    text = "image,grade,site,ward\n007,high,arm,w1\n7,low,leg,w1\n"
    examples = load_table(text, label_column="Site", group_column="ward")
    assert [(x.label, x.group) for x in examples] == [("arm", "w1"), ("leg", "w1")]
    assert [x.group for x in load_table(REFERENCE_TABLE, group_column="")] == NAMES


def test_lesion_links_rows_only_where_patient_is_blank(load_table):
    rows = ["a,x,1,p1", "b,x,1,p2", "c,x,L,p3", "d,x,L,", "e,x,,", "f,x,2,P2"]
    text = "\n".join(["image,label,lesion_id,patient_id", *rows])
    groups = [x.group for x in load_table(text, [f"{name}.png" for name in "abcdef"])]
    assert [groups.index(group) for group in groups] == [0, 1, 2, 2, 4, 1]


def test_split_column_is_detected_by_values(load_table):
    text = "image,label,usage\n007,a,train\n7,a,train\na.b,a,Test"
    assert [x.split for x in load_table(text)] == ["train", "train", "test"]
    assert [x.split for x in load_table(text, split_column="")] == [None] * 3


def test_splits_come_from_column_or_directories(load_table):
    names = ["test/1.png", "train/2.png"]
    assert [x.split for x in load_table("file,label\n1,a\n2,a", names)] == ["test", "train"]
    assert [x.split for x in load_table("file,label,Split\n1,a,Valid\n2,a,test", names)] == [
        "val",
        "test",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REFERENCE_TABLE + "gone.png,NA,5\n", r"no file for 1 .*row 5: gone\.png"),
        (REFERENCE_TABLE.replace("007.png", "gone"), "row 2: gone"),
        (REFERENCE_TABLE.replace("None", ""), "row 3: it has no label"),
        ("Title\n\n" + REFERENCE_TABLE.replace("None", "NA|01"), "row 5: it has several"),
        (REFERENCE_TABLE.replace("None", '"NA, 01"'), "row 3: it has several"),
        (REFERENCE_TABLE + "007.png,None,01\n", r"row 5: 007\.png is also in row 2"),
        ("image,A,B\n007,1,1\n7,0,0\na.b,1,0", "row 2: it marks A, B.*row 3: no class is marked"),
        ("image,pathology,left,right\n007,a,1,0\n7,b,0,1\na.b,a,1,0", "pathology, left, right"),
        ("image,MEL,NV,category\n007,1,0,x\n7,0,1,x\na.b,1,0,y", "label: MEL, NV, category"),
        ("image,group,sex\n007,ill,f\n7,well,m", "could be the label: group, sex"),
        ("image,label,patient\n007,a,P1\n7,a,\na.b,a,P2", "merged cells.*row 3"),
        ("image,label\n007,1\n7,1.0", r"'1' and '1\.0'"),
        (REFERENCE_TABLE.replace("None", "#N/A"), "row 3: it has no label"),
        ("image,label,dx\n007,a,b", "could be the label: label, dx"),
        ("image,grade,site\n007,a,b", "could be the label: grade, site"),
        ("image,label,split\n007,a,train\n7,a,spare", "row 3: spare"),
        ("left,right,label\n007,7,a", r"left, right.*data\.file_column"),
        (REFERENCE_TABLE.partition("\n")[2], "no header"),
        (REFERENCE_TABLE.replace("None", "a,b"), "more cells than the header.*row 3"),
        (REFERENCE_TABLE.replace("None", '"None'), "quote in row 3"),
        (REFERENCE_TABLE.replace("None", "na"), "'NA' and 'na'"),
        (REFERENCE_TABLE.encode("utf-16"), "CSV UTF-8"),
        ("image,label\nx,a", "No cell"),
    ],
)
def test_invalid_table_raises_user_error(load_table, text, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        load_table(text)


def test_ambiguous_file_name_raises_user_error(load_table):
    with pytest.raises(UserError, match=r"row 2: 1 is a/1\.png or b/1\.png"):
        load_table("image,label\n1,x", ["a/1.png", "b/1.png"])


def test_ham10000_and_isic_tables_agree(real_data_directory):
    directory = real_data_directory / "isic2018"
    tables = ("HAM10000_metadata.csv", "ISIC2018_Task3_Training_GroundTruth.zip")
    ham, isic = (load_examples(DataConfig(path=directory, labels=directory / x)) for x in tables)
    assert [(x.path, x.label.upper()) for x in ham] == [(x.path, x.label) for x in isic]
    assert (len(ham), len({x.group for x in ham})) == (10_015, 7470)


@pytest.mark.parametrize("column", ["hospital_no", "Name", "pt"])
def test_patient_column_is_detected_under_unusual_name(tmp_path, column):
    paths = [f"{'ab'[index % 2]}/{index}.png" for index in range(40)]
    patients = [
        f"{1234500 + x}" if column == "hospital_no" else f"A{chr(66 + x)}" for x in range(20)
    ]
    rows = [f"{path},{patients[index // 2]},{path[0]}" for index, path in enumerate(paths)]
    (tmp_path / "table.csv").write_text("\n".join([f"image,{column},label", *rows]))
    config = DataConfig(path=write_images(tmp_path / "data", paths), labels=tmp_path / "table.csv")
    assert len({example.group for example in load_examples(config)}) == 20


def test_discovered_table_beside_class_directories_gives_only_groups(tmp_path):
    write_images(tmp_path, ["a/1.png", "a/2.png", "b/3.png"])
    (tmp_path / "metadata.csv").write_text(
        "image,patient_id,dx\n1.png,P1,x\n2.png,P1,y\n3.png,P2,z"
    )
    examples = load_examples(DataConfig(path=tmp_path))
    assert [(x.label, x.group) for x in examples] == [("a", "P1"), ("a", "P1"), ("b", "P2")]
    assert all(x.group == x.path for x in load_examples(DataConfig(path=tmp_path, group_column="")))

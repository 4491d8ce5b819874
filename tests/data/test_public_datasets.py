import hashlib
import shutil

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils.tqdm_utils import EmptyTqdm

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.sources.builders import BUILDERS, Kvasir
from biacnet_jax.data.sources.public_datasets import PUBLIC_DATASETS
from tests.helpers import write_images, zip_directory

NAMES = [f"{label}/{number}.jpg" for label in ("esophagitis", "polyps") for number in range(3)]
ISIC_PREFIX = "ISIC2018_Task3_Training_"
pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def kvasir_settings(server, tmp_path):
    images = write_images(tmp_path / "images", NAMES)
    archive = zip_directory(images, server.directory / "kvasir-dataset.zip", "kvasir-dataset/")
    return {
        "dataset": "kvasir",
        "url": f"{server.url}/{archive.name}",
        "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
    }


@pytest.fixture
def isic_directory(tmp_path):
    directory = write_images(
        tmp_path / "isic", [f"{ISIC_PREFIX}Input/ISIC_{n}.jpg" for n in range(3)]
    )
    (directory / f"{ISIC_PREFIX}GroundTruth.csv").write_text(
        "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\n"
        "ISIC_0,0.0,1.0,0.0,0.0,0.0,0.0,0.0\n"
        "ISIC_1,1.0,0.0,0.0,0.0,0.0,0.0,0.0\n"
        "ISIC_2,1.0,0.0,0.0,0.0,0.0,0.0,0.0\n"
    )
    (directory / f"{ISIC_PREFIX}LesionGroupings.csv").write_text(
        "image,lesion_id\nISIC_0,HAM_a\nISIC_1,HAM_b\nISIC_2,HAM_b\n"
    )
    return directory


def test_kvasir_is_downloaded_once_and_preserves_bytes(kvasir_settings, server, tmp_path, capfd):
    for _ in range(2):
        examples = load_examples(DataConfig(**kvasir_settings))
        assert [(x.path, x.label) for x in examples] == [(x, x.split("/")[0]) for x in NAMES]
        assert all(x.file.read() == (tmp_path / "images" / x.path).read_bytes() for x in examples)
    assert server.requests == ["/kvasir-dataset.zip"]
    out, err = capfd.readouterr()
    assert not out and "This copy has 6 images" in err


def test_builder_provides_tfds_data_source(kvasir_settings):
    load_examples(DataConfig(**kvasir_settings))
    builder = Kvasir(DataConfig(**kvasir_settings))
    record = builder.as_data_source("train")[5]
    assert record["image"].shape == (24, 32, 3)
    assert builder.info.features["label"].int2str(record["label"]) == "polyps"


def test_wrong_checksum_raises_user_error(kvasir_settings):
    with pytest.raises(UserError, match="expected checksum"):
        load_examples(DataConfig(**kvasir_settings | {"sha256": "0" * 64}))


def test_failed_download_error_names_status_and_remedy(server):
    with pytest.raises(UserError, match=r"404.*with a browser.*--data"):
        load_examples(DataConfig(dataset="kvasir", url=f"{server.url}/gone.zip"))


def test_html_response_is_discarded(kvasir_settings, server):
    archive = server.directory / "kvasir-dataset.zip"
    content, config = archive.read_bytes(), DataConfig(**kvasir_settings | {"sha256": None})
    archive.write_text("<html>Please sign in</html>")
    with pytest.raises(UserError, match="not a complete zip"):
        load_examples(config)
    archive.write_bytes(content)
    assert len(load_examples(config)) == 6


def test_builder_supports_download_and_prepare(kvasir_settings):
    builder = Kvasir(DataConfig(**kvasir_settings))
    builder.download_and_prepare()
    assert [x["path"] for x in builder.as_data_source("train")] == [x.encode() for x in NAMES]


def test_mirrors_have_separate_records(kvasir_settings, server, tmp_path):
    other = write_images(tmp_path / "other", NAMES[::-1])
    zip_directory(other, server.directory / "reduced.zip")
    original = load_examples(DataConfig(**kvasir_settings))[0]
    reduced = load_examples(DataConfig(dataset="kvasir", url=f"{server.url}/reduced.zip"))[0]
    assert original.file.read() == (tmp_path / "images" / NAMES[0]).read_bytes()
    assert reduced.file.read() == (other / NAMES[0]).read_bytes()


def test_replaced_local_archive_is_read_again(kvasir_settings, server, tmp_path):
    load_examples(DataConfig(dataset="kvasir", path=server.directory))
    other = write_images(tmp_path / "other", NAMES[::-1])
    zip_directory(other, server.directory / "kvasir-dataset.zip", "kvasir-dataset/")
    first = load_examples(DataConfig(dataset="kvasir", path=server.directory))[0]
    assert first.file.read() == (other / first.path).read_bytes()


def test_isic_loads_from_directory_and_mirror(isic_directory, server):
    shutil.copy(isic_directory / f"{ISIC_PREFIX}LesionGroupings.csv", server.directory)
    images = zip_directory(
        isic_directory / f"{ISIC_PREFIX}Input",
        server.directory / f"{ISIC_PREFIX}Input.zip",
        f"{ISIC_PREFIX}Input/",
    )
    shutil.make_archive(
        server.directory / f"{ISIC_PREFIX}GroundTruth",
        "zip",
        isic_directory,
        f"{ISIC_PREFIX}GroundTruth.csv",
    )
    mirror = {"url": f"{server.url}/", "sha256": hashlib.sha256(images.read_bytes()).hexdigest()}
    for source in ({"path": isic_directory}, {"path": server.directory}, mirror):
        examples = load_examples(DataConfig(dataset="isic2018", **source))
        assert [(x.path, x.label, x.group) for x in examples] == [
            ("ISIC_0.jpg", "NV", "HAM_a"),
            ("ISIC_1.jpg", "MEL", "HAM_b"),
            ("ISIC_2.jpg", "MEL", "HAM_b"),
        ]


def test_isic_test_set_is_a_test_split(isic_directory):
    for name in ("Input", "GroundTruth.csv"):
        (isic_directory / f"{ISIC_PREFIX}{name}").rename(
            isic_directory / f"ISIC2018_Task3_Test_{name}"
        )
    examples = load_examples(DataConfig(dataset="isic2018_test", path=isic_directory))
    assert [(x.label, x.split) for x in examples] == [("NV", "test"), *[("MEL", "test")] * 2]


def test_kvasir_v2_loads_by_tfds_name_and_beside_v1(kvasir_settings, server, tmp_path):
    assert len(load_examples(DataConfig(path="tfds:kvasir_v2", url=kvasir_settings["url"]))) == 6
    other = write_images(tmp_path / "other", NAMES[1:])
    zip_directory(other, server.directory / "kvasir-dataset-v2.zip", "kvasir-dataset-v2/")
    assert len(load_examples(DataConfig(dataset="kvasir_v2", path=server.directory))) == 5


@pytest.mark.parametrize(
    ("removed_file", "message"),
    [("LesionGroupings.csv", "LesionGroupings"), ("Input/ISIC_1.jpg", "ISIC_1")],
)
def test_incomplete_isic_copy_raises_user_error(isic_directory, removed_file, message):
    (isic_directory / f"{ISIC_PREFIX}{removed_file}").unlink()
    with pytest.raises(UserError, match=message):
        load_examples(DataConfig(dataset="isic2018", path=isic_directory))


@pytest.mark.parametrize(
    ("cells", "message"),
    [("1.0,1.0", "ISIC_0: it marks MEL, NV"), ("0.0,0.0", "ISIC_0: no class is marked")],
)
def test_invalid_isic_ground_truth_raises_user_error(isic_directory, cells, message):
    table = isic_directory / f"{ISIC_PREFIX}GroundTruth.csv"
    table.write_text(table.read_text().replace("ISIC_0,0.0,1.0", f"ISIC_0,{cells}"))
    with pytest.raises(UserError, match=message):
        load_examples(DataConfig(dataset="isic2018", path=isic_directory))


def test_builder_names_match_cache_directory_names():
    expected = {"kvasir", "kvasir_v2", "isic2018", "isic2018_test"}
    assert BUILDERS.keys() == PUBLIC_DATASETS.keys() == expected


def test_preparation_restores_tfds_progress_bars(kvasir_settings):
    load_examples(DataConfig(**kvasir_settings))
    assert not isinstance(tfds.core.utils.tqdm(disable=True), EmptyTqdm)

import shutil
import zipfile
from types import SimpleNamespace
from unittest import mock

import pytest

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data import listing
from biacnet_jax.data.listing import list_files
from biacnet_jax.data.sources import load_examples
from biacnet_jax.utils.parallel import map_in_threads
from tests.helpers import write_images, zip_directory

IMAGE_PATHS = ["a/1.JPG", "a/2.jpeg", "b/3.tif", "b/4.webp"]


def test_zip_member_with_parent_path_is_ignored(tmp_path):
    (tmp_path / "inside").mkdir()
    archive = zip_directory(
        write_images(tmp_path / "images", IMAGE_PATHS), tmp_path / "inside/x.zip"
    )
    with zipfile.ZipFile(archive, "a") as file:
        file.write(tmp_path / "images" / IMAGE_PATHS[0], "../escaped.jpg")
    before = set(tmp_path.rglob("*"))
    assert [example.path for example in load_examples(DataConfig(path=archive))] == IMAGE_PATHS
    assert set(tmp_path.rglob("*")) == before


def test_zip_is_rejected_only_if_it_exceeds_free_space(tmp_path, monkeypatch):
    archive = zip_directory(write_images(tmp_path / "images", IMAGE_PATHS), tmp_path / "x.zip")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert len(load_examples(DataConfig(path=archive))) == len(IMAGE_PATHS)
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("zeros.txt", bytes(10**6))
    with pytest.raises(UserError, match=r"x\.zip unpacks to"):
        load_examples(DataConfig(path=archive))


def test_threads_read_zip64_members_concurrently(tmp_path):
    expected = [f"content {index}".encode() for index in range(3000)]
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        for index, content in enumerate(expected):
            with archive.open(f"{index:04}", "w", force_zip64=True) as member:
                member.write(content)
    files = list_files(tmp_path / "x.zip")
    assert list(map_in_threads(lambda file: file.read(), files, thread_count=16)) == expected


@pytest.mark.parametrize("table", ["image,patient\n1.JPG,p\n2,p\n3,q\n4,q", "name,age\nx,1"])
def test_table_discovery_and_source_share_one_listing(tmp_path, table):
    (write_images(tmp_path, IMAGE_PATHS) / "metadata.csv").write_text(table)
    with mock.patch.object(listing, "list_files", wraps=list_files) as spy:
        assert len(load_examples(DataConfig(path=tmp_path))) == len(IMAGE_PATHS)
    spy.assert_called_once()

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from biacnet_jax import UserError
from biacnet_jax.data.cache import cache_duplicate_ids, cache_images, lookup
from biacnet_jax.data.listing import list_files
from biacnet_jax.data.preprocessing import Preprocessing
from tests.helpers import make_noise_image, write_images

PREPROCESSING = Preprocessing(14)
pytestmark = pytest.mark.usefixtures("cache_directory")


def load_cache(directory):
    """Returns the cache, the failures, and the paths of the files that were read."""
    read_paths = []
    files = [
        replace(file, read=lambda file=file: read_paths.append(file.path) or file.read())
        for file in list_files(directory)
        if not file.path.startswith("cache/")
    ]
    return *cache_images(files, str(directory), PREPROCESSING), sorted(set(read_paths))


def test_only_new_and_changed_files_are_decoded(tmp_path):
    write_images(tmp_path, ["a.bmp", "b.bmp", "c.bmp"])
    assert load_cache(tmp_path)[2] == ["a.bmp", "b.bmp", "c.bmp"]
    assert load_cache(tmp_path)[2] == []

    original_stat = (tmp_path / "b.bmp").stat()
    Image.fromarray(make_noise_image(9)).save(tmp_path / "b.bmp")  # With the same size and mtime
    os.utime(tmp_path / "b.bmp", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    (tmp_path / "a.bmp").unlink()
    cache, _, read_paths = load_cache(tmp_path)
    assert read_paths == ["b.bmp"] and isinstance(cache.eval_images, np.memmap)
    expected = [
        PREPROCESSING.resize_image(Image.fromarray(make_noise_image(seed))) for seed in (9, 2)
    ]
    np.testing.assert_array_equal(cache.eval_images, expected)
    assert (
        cache.train_images.shape == (2, 16, 16, 3)
        and cache.original_shapes.tolist() == [[24, 32]] * 2
    )


def test_unreadable_file_has_no_row_and_is_retried(tmp_path):
    write_images(tmp_path, ["a.png", "c.png"])
    (tmp_path / "b.png").touch()
    load_cache(tmp_path)
    cache, failures, read_paths = load_cache(tmp_path)
    assert (len(cache.eval_images), list(failures), read_paths) == (2, [1], ["b.png"])
    write_images(tmp_path, ["b.png"])
    cache, failures, _ = load_cache(tmp_path)
    assert (len(cache.eval_images), failures) == (3, {})


def list_entries(cache_directory):
    return {path for path in (cache_directory / "images").iterdir() if path.is_dir()}


def get_entry_directory(cache):
    return Path(cache.eval_images.filename).parent


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 7)


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def zero_middle_third(path):
    """Keeps the size and the modification time, as a disk fault does."""
    content, status = bytearray(path.read_bytes()), path.stat()
    start = len(content) // 3
    content[start : 2 * start] = bytes(start)
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("corrupt", [truncate_file, zero_file, zero_middle_third, Path.unlink])
@pytest.mark.parametrize(
    "name", ["eval_images.npy", "train_images.npy", "metadata.npy", "manifest.npz"]
)
def test_corrupt_entry_is_rebuilt(tmp_path, cache_directory, corrupt, name):
    data_directory = write_images(tmp_path / "data", ["a.png", "b.png"])
    cache = load_cache(data_directory)[0]
    expected, entry = (
        [np.array(x) for x in (cache.eval_images, cache.train_images, cache.metadata)],
        get_entry_directory(cache),
    )
    del cache
    corrupt(entry / name)
    cache = load_cache(data_directory)[0]
    for actual, array in zip(
        (cache.eval_images, cache.train_images, cache.metadata), expected, strict=True
    ):
        np.testing.assert_array_equal(actual, array)
    assert list_entries(cache_directory) == {get_entry_directory(cache)}
    assert load_cache(data_directory)[2] == []


def test_rows_of_a_corrupt_entry_are_not_reused(tmp_path, cache_directory):
    data_directory = write_images(tmp_path / "data", ["a.png", "b.png", "c.png"])
    zero_middle_third(get_entry_directory(load_cache(data_directory)[0]) / "eval_images.npy")
    (data_directory / "c.png").unlink()
    expected = [
        PREPROCESSING.resize_image(Image.fromarray(make_noise_image(seed))) for seed in (0, 1)
    ]
    np.testing.assert_array_equal(load_cache(data_directory)[0].eval_images, expected)


@pytest.mark.parametrize("corrupt", [truncate_file, zero_file, zero_middle_third])
def test_corrupt_duplicate_ids_are_recomputed(tmp_path, cache_directory, corrupt):
    cache = load_cache(write_images(tmp_path / "data", [f"{x}.png" for x in range(40)]))[0]
    expected = cache_duplicate_ids(cache)
    corrupt(next(cache_directory.glob("duplicates/*.npz")))
    np.testing.assert_array_equal(cache_duplicate_ids(cache), expected)


def test_unrelated_files_in_the_cache_are_ignored(tmp_path, cache_directory):
    data_directory = write_images(tmp_path / "data", ["a.png"])
    entry = get_entry_directory(load_cache(data_directory)[0])
    for directory in (entry, entry.parent):
        (directory / ".DS_Store").write_bytes(b"Bud1")
    assert load_cache(data_directory)[2] == []


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_moved_dataset_reuses_its_entry(tmp_path, cache_directory, move):
    data_directory = write_images(tmp_path / "data", [f"{x}.png" for x in range(20)])
    entry = get_entry_directory(load_cache(data_directory)[0])
    moved = Path(move(data_directory, tmp_path / "moved"))
    assert get_entry_directory(load_cache(moved)[0]) == entry
    assert list_entries(cache_directory) == {entry}
    assert load_cache(moved)[2] == []
    (moved / "0.png").unlink()
    cache, _, read_paths = load_cache(moved)
    assert read_paths == [] and list_entries(cache_directory) == {get_entry_directory(cache)}


def test_least_recently_used_entry_is_evicted(tmp_path, cache_directory, monkeypatch):
    for seed, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        Image.fromarray(make_noise_image(seed)).save(tmp_path / name / "x.png")
    first, second = (get_entry_directory(load_cache(tmp_path / name)[0]) for name in "ab")
    for seconds, entry in enumerate([first, second]):
        os.utime(entry, (seconds, seconds))
    entry_size = sum(path.stat().st_size for path in first.iterdir())
    monkeypatch.setenv("BIACNET_CACHE_LIMIT_GB", str(2.5 * entry_size / 1e9))
    load_cache(tmp_path / "a")
    in_use = load_cache(tmp_path / "c")[0]
    assert list_entries(cache_directory) == {first, get_entry_directory(in_use)}

    monkeypatch.setenv("BIACNET_CACHE_LIMIT_GB", "0")
    oversized = load_cache(tmp_path / "b")[0]
    assert list_entries(cache_directory) == {
        get_entry_directory(in_use),
        get_entry_directory(oversized),
    }
    monkeypatch.setenv("BIACNET_CACHE_LIMIT_GB", "large")
    with pytest.raises(UserError, match="BIACNET_CACHE_LIMIT_GB is 'large'"):
        load_cache(tmp_path / "b")


def test_entry_of_another_reader_version_is_ignored_and_evicted(
    tmp_path, cache_directory, monkeypatch
):
    data_directory = write_images(tmp_path / "data", ["a.png"])
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "READER_VERSION", lookup.READER_VERSION - 1)
        stale_entry = get_entry_directory(load_cache(data_directory)[0])
    (stale_entry / "metadata.npy").rename(stale_entry / "other_name.npy")
    monkeypatch.setenv("BIACNET_CACHE_LIMIT_GB", "0")
    cache, _, read_paths = load_cache(data_directory)
    assert read_paths == ["a.png"] and list_entries(cache_directory) == {get_entry_directory(cache)}


def test_duplicate_ids_are_recomputed_when_content_changes(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    assert len(set(cache_duplicate_ids(load_cache(tmp_path)[0]))) == 2
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes())
    assert len(set(cache_duplicate_ids(load_cache(tmp_path)[0]))) == 1

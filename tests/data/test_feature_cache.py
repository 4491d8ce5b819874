import gc
import os

import jax.numpy as jnp
import numpy as np
import pytest

from biacnet_jax import AugmentConfig
from biacnet_jax.config.resolved import resolve_augment_config
from biacnet_jax.data.augment.views import augment_views, to_key_data
from biacnet_jax.data.cache.features import FeatureEntry, reserve_disk_space
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.errors import UserError


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BIACNET_CACHE", str(tmp_path))
    return tmp_path / "features"


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_entry_returns_the_written_array(dtype):
    entry, array = FeatureEntry("key", (2, 3), dtype), np.arange(6).reshape(2, 3).astype(dtype)
    output = np.zeros_like(array)
    assert not entry.has_file("a-0") and not entry.read_into("a-0", output)
    entry.write_array("a-0", array)
    assert entry.has_file("a-0") and entry.read_into("a-0", output) and (output == array).all()


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: b"\1" + x[1:], len],
    ids=["empty", "truncated", "extended", "modified", "zeros"],
)
def test_corrupt_file_is_rejected_until_rewritten(corrupt):
    entry, array = FeatureEntry("key", (4,), np.float32), np.ones(4, np.float32)
    entry.write_array("a-0", array)
    path = entry.directory / "a-0"
    path.write_bytes(bytes(corrupt(path.read_bytes())))
    assert not entry.read_into("a-0", array.copy())
    entry.write_array("a-0", array)
    assert entry.read_into("a-0", array.copy())


def test_size_limit_evicts_the_oldest_entry_that_is_not_in_use(cache_directory, monkeypatch):
    entries = {key: FeatureEntry(key, (250,), np.float32) for key in ("used", "old", "new")}
    for timestamp, key in enumerate(entries):
        entries[key].write_array("a-0", np.ones(250, np.float32))
        os.utime(cache_directory / key, (timestamp, timestamp))
    del entries["old"], entries["new"]
    gc.collect()
    monkeypatch.setenv("BIACNET_CACHE_LIMIT_GB", "3.5e-6")
    reserve_disk_space({entries["used"]: 1})
    assert {x.name for x in cache_directory.iterdir() if x.is_dir()} == {"used", "new"}


def test_failed_write_names_the_remedy():
    entry = FeatureEntry("key", (1,), np.float32)
    (entry.directory / "a-0").mkdir()
    with pytest.raises(UserError, match=r"Could not write the feature cache.*BIACNET_CACHE"):
        entry.write_array("a-0", np.ones(1, np.float32))


@pytest.mark.slow
def test_view_depends_only_on_checksum_and_number():
    config = resolve_augment_config(AugmentConfig(erase=1))
    pixels = np.random.default_rng(0).integers(0, 256, (18, 18, 3), np.uint8)

    def augment(checksums, views):
        inputs = np.zeros((4, 16, 16, 3), np.float32), np.stack([pixels] * 4), np.full((4, 2), 18)
        key_data = to_key_data(np.array([x * 64 for x in checksums], "S64"))
        return np.array(
            augment_views(*inputs, key_data, np.array(views), config, Preprocessing(16))
        )

    first, second = augment("aaab", [0, 1, 2, 1]), augment("bcaa", [1, 1, 1, 2])
    assert not first[0].any() and len({image.tobytes() for image in first}) == 4
    np.testing.assert_array_equal(first[1:], second[[2, 3, 0]])

import shutil

import pytest


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty BIACNET_CACHE, which subprocesses inherit."""
    monkeypatch.setenv("BIACNET_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # It may hold gigabytes.

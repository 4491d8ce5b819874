"""Downloading and preparing under interruptions, full disks and large archives."""

import hashlib
import io
import resource
import signal
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.sources import load_examples
from tests.helpers import ROOT, make_noise_image

MEGABYTE = 1 << 20
pytestmark = pytest.mark.usefixtures("cache_directory")


def make_jpeg(seed, byte_count=MEGABYTE):
    """Decoders ignore the incompressible padding after the image."""
    buffer = io.BytesIO()
    Image.fromarray(make_noise_image(seed)).save(buffer, "JPEG")
    return buffer.getvalue() + np.random.default_rng(seed).bytes(byte_count - buffer.tell())


def write_archive(file, seeds):
    with zipfile.ZipFile(file, "w") as archive:
        for index, seed in enumerate(seeds):
            archive.writestr(
                f"kvasir/{'ab'[2 * index // len(seeds)]}/{index:04}.jpg", make_jpeg(seed)
            )
    return file


@pytest.fixture
def mirror():
    """Serves `content`. With `byte_limit`, it sends that many bytes and waits for `disconnect`."""
    state = SimpleNamespace(byte_limit=None, supports_ranges=True, has_length=True, offsets=[])
    state.content, state.disconnect = (
        write_archive(io.BytesIO(), range(6)).getvalue(),
        threading.Event(),
    )
    state.disconnect.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            etag = f'"{hashlib.sha256(state.content).hexdigest()}"'
            is_range = state.supports_ranges and self.headers["If-Range"] == etag
            offset = int(self.headers["Range"].strip("bytes=-")) if is_range else 0
            state.offsets.append(offset)
            self.send_response(206 if is_range else 200)
            self.send_header("ETag", etag)
            if state.has_length:
                self.send_header("Content-Length", str(len(state.content) - offset))
            self.end_headers()
            self.wfile.write(state.content[offset : state.byte_limit])
            state.disconnect.wait_for_all()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.config = DataConfig(
            dataset="kvasir", url=f"http://127.0.0.1:{http.server_port}/k.zip"
        )
        yield state
        state.disconnect.set()
        http.shutdown()


def get_total_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def assert_single_complete_copy(config, cache_directory, seeds=range(6)):
    examples = load_examples(config)
    assert [example.file.read() for example in examples] == list(map(make_jpeg, seeds))
    assert not list((cache_directory / "downloads").iterdir())
    assert get_total_bytes(cache_directory) < (len(seeds) + 0.5) * MEGABYTE


def build_command(config, before="", after=""):
    script = (
        "import os, sys\n"
        "from biacnet_jax import DataConfig\n"
        "from biacnet_jax.data.dataset_index import DatasetIndex\n"
        f"{before}\n"
        f"DatasetIndex.from_config(DataConfig(dataset='kvasir', url='{config.url}'), 8)\n"
        f"{after}"
    )
    return [sys.executable, "-c", script]


@contextmanager
def limit_file_size(byte_count):
    """Larger writes fail as on a full disk, also in ArrayRecord's native code."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


def interrupt_download(mirror, expected_message="interrupted.*again to resume"):
    mirror.byte_limit = 3 * MEGABYTE + 5
    with pytest.raises(UserError, match=expected_message):
        load_examples(mirror.config)
    mirror.byte_limit = None


def test_second_run_needs_neither_server_nor_tfds(mirror, cache_directory):
    DatasetIndex.from_config(mirror.config, 8)
    command = build_command(mirror.config, after="assert 'tensorflow_datasets' not in sys.modules")
    subprocess.run(command, cwd=ROOT, check=True)
    assert mirror.offsets == [0]
    assert_single_complete_copy(mirror.config, cache_directory)


def test_local_archive_is_neither_copied_nor_deleted(tmp_path, cache_directory):
    archive = write_archive(tmp_path / "kvasir-dataset.zip", range(2))
    examples = load_examples(DataConfig(dataset="kvasir", path=tmp_path))
    assert examples[1].file.read() == make_jpeg(1)
    assert archive.exists() and get_total_bytes(cache_directory) == 0


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes_or_restarts(mirror, cache_directory, supports_ranges):
    mirror.supports_ranges = supports_ranges
    sha256 = hashlib.sha256(mirror.content).hexdigest().upper()
    mirror.config = DataConfig(dataset="kvasir", url=mirror.config.url, sha256=sha256)
    interrupt_download(mirror)
    assert_single_complete_copy(mirror.config, cache_directory)
    assert (mirror.offsets[1] > 2 * MEGABYTE) == supports_ranges


def test_download_restarts_if_remote_file_changed(mirror, cache_directory):
    interrupt_download(mirror)
    mirror.content = write_archive(io.BytesIO(), range(10, 16)).getvalue()
    assert_single_complete_copy(mirror.config, cache_directory, range(10, 16))


def test_truncated_response_without_length_is_discarded(mirror, cache_directory):
    mirror.has_length = False
    interrupt_download(mirror, "not a complete zip")
    assert get_total_bytes(cache_directory) == 0


@pytest.mark.slow
def test_download_resumes_after_sigkill(mirror, cache_directory):
    mirror.byte_limit = 3 * MEGABYTE + 5
    mirror.disconnect.clear()
    with subprocess.Popen(build_command(mirror.config), cwd=ROOT) as process:
        while process.poll() is None and get_total_bytes(cache_directory) < 3 * MEGABYTE:
            time.sleep(0.05)
        process.kill()
    mirror.byte_limit = None
    mirror.disconnect.set()
    assert_single_complete_copy(mirror.config, cache_directory)
    assert mirror.offsets[1] > 2 * MEGABYTE


@pytest.mark.slow
def test_incomplete_records_are_removed_after_sigkill(mirror, cache_directory):
    kill_after_first_shard = (
        "from biacnet_jax.data.sources import builders\n"
        "builders.fsync_file = lambda _: os.kill(os.getpid(), 9)"
    )
    process = subprocess.run(build_command(mirror.config, kill_after_first_shard), cwd=ROOT)
    assert process.returncode == -signal.SIGKILL
    assert get_total_bytes(cache_directory / "tfds") > 6 * MEGABYTE
    assert_single_complete_copy(mirror.config, cache_directory)
    assert mirror.offsets == [0]


def test_full_disk_during_download_leaves_no_files(mirror, cache_directory):
    with limit_file_size(2 * MEGABYTE), pytest.raises(UserError, match="BIACNET_CACHE") as error:
        load_examples(mirror.config)
    assert str(cache_directory / "downloads") in str(error.value)
    assert get_total_bytes(cache_directory) == 0
    assert_single_complete_copy(mirror.config, cache_directory)


def test_full_disk_during_preparation_keeps_only_archive(mirror, cache_directory):
    # Records have more overhead than a zip, so this limit admits the archive alone.
    limit = len(mirror.content)
    with limit_file_size(limit), pytest.raises(UserError, match="BIACNET_CACHE") as error:
        load_examples(mirror.config)
    assert str(cache_directory / "tfds") in str(error.value)
    assert get_total_bytes(cache_directory) == len(mirror.content)
    assert_single_complete_copy(mirror.config, cache_directory)
    assert mirror.offsets == [0]


def test_truncated_records_error_names_directory(mirror, cache_directory):
    examples = load_examples(mirror.config)
    [shard] = cache_directory.rglob("*.array_record-*")
    shard.write_bytes(shard.read_bytes()[:MEGABYTE])
    with pytest.raises(UserError, match="Delete that directory") as error:
        examples[-1].file.read()
    assert str(shard.parent) in str(error.value)


@pytest.mark.slow
def test_archive_above_4_gb_is_prepared_in_bounded_memory(server):
    """It exceeds both TFDS's shuffle buffer (1 GB) and the 32-bit offsets of a plain zip."""
    image_count = 4200
    archive = write_archive(server.directory / "k.zip", range(image_count))
    assert archive.stat().st_size > 2**32
    config = DataConfig(dataset="kvasir", url=f"{server.url}/k.zip")
    # Unlike ru_maxrss, VmHWM does not inherit the parent process's peak.
    print_peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    try:
        peak_kilobytes = subprocess.check_output(build_command(config, after=print_peak), cwd=ROOT)
    finally:
        archive.unlink()
    assert int(peak_kilobytes) * 1024 < 2**32 / 3
    expected = [hashlib.sha256(make_jpeg(seed)).hexdigest() for seed in range(image_count)]
    assert DatasetIndex.from_config(config, 8).cache.checksums == expected

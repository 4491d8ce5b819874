import functools
import logging
import os
import shutil
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Set before JAX is imported, and inherited by the commands that tests start.
TEMPORARY_DIRECTORY = Path(tempfile.mkdtemp(prefix="biacnet-tests-"))
os.environ["BIACNET_CACHE"] = str(TEMPORARY_DIRECTORY / "cache")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(TEMPORARY_DIRECTORY / "compiled")
# The suite spends most of its time compiling, and this halves that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(TEMPORARY_DIRECTORY, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def package_logging():
    """Pytest's own handlers would turn off the default logging to standard error."""
    from biacnet_jax.utils.console import StderrHandler

    logger = logging.getLogger("biacnet_jax")
    logger.addHandler(StderrHandler())
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def real_data_directory():
    directory = os.environ.get("BIACNET_TEST_DATA")
    if not directory:
        pytest.skip("needs real images: set BIACNET_TEST_DATA")
    return Path(directory).absolute()


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Four class directories of ten images, beside `masks/`. Tests must not change them."""
    from biacnet_jax.data.sources.synthetic import write_synthetic_dataset

    directory = tmp_path_factory.mktemp("data")
    write_synthetic_dataset(directory, images_per_class=10)
    return directory / "pictures"


@pytest.fixture(scope="session")
def finished_run(image_directory, tmp_path_factory):
    """An uninterrupted run of `make_test_config`. Tests must not change it."""
    import biacnet_jax as biacnet
    from tests.helpers import make_test_config

    return biacnet.train(
        make_test_config(image_directory), tmp_path_factory.mktemp("runs") / "run"
    ).folder


@pytest.fixture
def cli(capfd):
    """Runs a `biacnet` command in this process."""
    from biacnet_jax.cli import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def server(tmp_path):
    """Serves `server.directory` at `server.url`, and lists the requested paths."""
    directory, requests = tmp_path / "served", []
    directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    handler = functools.partial(Handler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        yield SimpleNamespace(directory=directory, url=url, requests=requests)
        http.shutdown()

"""The library leaves the process that imports it as it was."""

import json
import logging
import os
import subprocess
import sys

import pytest

from biacnet_jax.utils.console import with_default_logging
from tests.helpers import ROOT, TEST_SETTINGS

# Dependencies are imported first: what they do on import is beyond this package.
SCRIPT = """
import ast, gc, importlib, json, logging, os, pathlib, signal, sys, warnings

PACKAGES = ("biacnet_jax", "weights_conversion")
paths = [x for name in PACKAGES for x in pathlib.Path(name).rglob("*.py")]
paths = [x for x in paths if x.stem not in ("__main__", "torch_twin")]
for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
    names = [x.name for x in node.names] if isinstance(node, ast.Import) else []
    names += [node.module] if isinstance(node, ast.ImportFrom) else []
    for name in names:
        if not name.startswith((*PACKAGES, "torch")):
            importlib.import_module(name)

import jax, matplotlib, PIL.Image, PIL.ImageFile, PIL.PngImagePlugin, pydicom.pixels

logging.root.handlers.clear()  # Importing Orbax directly adds one.

def capture_state():
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    logger_states = {
        name: (x.level, x.disabled, x.propagate, list(x.handlers), list(x.filters))
        for name, x in loggers.items() if isinstance(x, logging.Logger)
    }
    decoder = pydicom.pixels.get_decoder(pydicom.uid.JPEGExtended12Bit)
    return {
        "warnings": (list(warnings.filters), warnings.showwarning),
        "loggers": {k: x for k, x in logger_states.items() if x != (0, False, True, [], [])},
        "blocked modules": [name for name, x in sys.modules.items() if x is None],
        "environment": dict(os.environ),
        "hooks": (sys.excepthook, sys.unraisablehook, gc.get_threshold()),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "jax": dict(jax.config.values),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.PngImagePlugin.MAX_TEXT_CHUNK),
        "pydicom": decoder.available_plugins,
    }

initial_state = capture_state()

def assert_unchanged(stage):
    for name, value in capture_state().items():
        assert value == initial_state[name], (stage, name, value, initial_state[name])

for path in paths:
    importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
assert_unchanged("import")

if sys.argv[1:]:
    import biacnet_jax as biacnet

    config, run = biacnet.Config().override(json.loads(sys.argv[1])), sys.argv[2]
    biacnet.check(config, run + "-check")
    assert_unchanged("check")
    biacnet.train(config, run)
    assert_unchanged("train")
    biacnet.load(run).explain(config.data.path)
    biacnet.evaluate(run, out=run + "-results")
    biacnet.predict(run, config.data.path, run + ".csv")
    assert_unchanged("inference")
"""


def run_script(script, *arguments):
    environment = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_importing_every_module_changes_no_global_state():
    assert run_script(SCRIPT).stderr == ""


def test_importing_dependencies_adds_no_root_handler():
    run_script("import logging; from biacnet_jax import *; assert not logging.root.handlers")


@pytest.mark.slow
def test_api_calls_restore_global_state(image_directory, tmp_path):
    settings = TEST_SETTINGS | {"data.path": str(image_directory)}
    assert "Epoch 3/3" in run_script(SCRIPT, json.dumps(settings), str(tmp_path / "run")).stderr


@with_default_logging
def log_each_level():
    for level in (logging.DEBUG, logging.INFO, logging.WARNING):
        logging.getLogger("biacnet_jax.example").log(level, logging.getLevelName(level))


@pytest.fixture
def package_logger(monkeypatch):
    logger = logging.getLogger("biacnet_jax")
    original_level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    yield logger
    logger.setLevel(original_level)


@pytest.mark.parametrize(
    ("level", "expected"),
    [(logging.NOTSET, "INFO\nWarning: WARNING\n"), (logging.WARNING, "Warning: WARNING\n")],
)
def test_default_logging_writes_to_stderr_during_the_call(
    level, expected, package_logger, monkeypatch, capsys
):
    package_logger.setLevel(level)
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        log_each_level()
        assert (package_logger.level, package_logger.hasHandlers()) == (level, False)
    assert capsys.readouterr().err == expected


def test_configured_logging_receives_the_records_instead(package_logger, caplog, capsys):
    package_logger.setLevel(logging.DEBUG)
    log_each_level()
    assert (caplog.messages, capsys.readouterr().err) == (["DEBUG", "INFO", "WARNING"], "")

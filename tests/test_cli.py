import pytest

from biacnet_jax.runtime import devices


@pytest.fixture
def run_predict(cli, finished_run, image_directory, tmp_path, monkeypatch):
    """Runs `predict` on a machine whose unusable GPU causes a warning."""
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    command = ["predict", finished_run, image_directory / "round"]
    return lambda before=(), after=(): cli(*before, *command, *after)


@pytest.mark.skipif(not devices.is_cpu(), reason="needs a machine without a usable GPU")
@pytest.mark.parametrize("position", ["before", "after"])
def test_quiet_prints_only_results_and_warnings(run_predict, position):
    default, quiet = run_predict(), run_predict(**{position: ["--quiet"]})
    assert "Device: " in default.err
    assert [line.split()[0] for line in quiet.err.splitlines()] == ["Warning:"]
    assert quiet.out == default.out != ""


def test_verbose_adds_debug_messages(run_predict):
    default, verbose = run_predict(), run_predict(after=["--verbose"])
    assert set(default.err.splitlines()) < set(verbose.err.splitlines())
    assert verbose.out == default.out

import pytest

from biacnet_jax.runtime import devices
from tests.helpers import assert_user_error

pytestmark = pytest.mark.skipif(not devices.is_cpu(), reason="describes a CPU")


@pytest.mark.parametrize(("flags", "auto"), [("avx2", "float32"), ("avx2 avx512_bf16", "bfloat16")])
def test_auto_precision_needs_native_bfloat16(flags, auto, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(devices, "_CPU_INFO", tmp_path / "cpuinfo")
    assert devices.resolve_precision("auto") == auto


def test_an_unusable_gpu_logs_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path / "nvidiactl")
    devices.log_device("float32")
    assert "NVIDIA" not in capsys.readouterr().err
    (tmp_path / "nvidiactl").touch()
    devices.log_device("float32")
    assert "Warning: An NVIDIA GPU is present, but JAX cannot use it" in capsys.readouterr().err


def test_incomplete_distributed_variables_raise_a_user_error(cli, monkeypatch):
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    monkeypatch.setenv("JAX_PROCESS_ID", "1")
    assert_user_error(cli("train"), "Set JAX_COORDINATOR_ADDRESS too")

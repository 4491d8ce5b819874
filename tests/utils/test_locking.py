import errno
import fcntl
import os
import socket
import threading
import time

import pytest

from biacnet_jax import Config, UserError
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.utils import locking
from biacnet_jax.utils.locking import hold_lock

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


def disable_flock(monkeypatch, error_number=errno.ENOSYS):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_error)


def write_stale_marker(path, content):
    path.write_text(content)
    os.utime(path, (1_750_000_000, 1_750_000_000))  # June 2025


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    monkeypatch.setattr(locking, "_POLL_SECONDS", 0.05)


def test_a_run_killed_on_another_host_names_the_lock_and_its_holder(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    write_stale_marker(tmp_path / ".lock", "4321\nnode17\n99\n")
    with pytest.raises(UserError) as raised, RunDirectory(tmp_path).acquire_lock(Config()):
        pass
    for expected in (tmp_path / ".lock", "process 4321 on host node17", "2025-06-1", "delete"):
        assert str(expected) in str(raised.value)
    (tmp_path / ".lock").unlink()
    with RunDirectory(tmp_path).acquire_lock(Config()):
        pass


@pytest.mark.parametrize(
    ("marker", "expected"), [("4321\nnode17\n", "4321 on host node17"), ("", "unrecorded")]
)
def test_waiting_ends_if_the_holder_has_no_heartbeat(marker, expected, tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    write_stale_marker(tmp_path / "cache.lock", marker)
    with pytest.raises(UserError, match=expected), hold_lock(tmp_path / "cache.lock"):
        pass
    assert (tmp_path / "cache.lock").read_text() == marker


def test_the_marker_of_a_dead_process_on_this_host_is_removed(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    monkeypatch.setattr(locking, "_POLL_SECONDS", 2.0)
    write_stale_marker(tmp_path / "lock", f"{2**31 - 2}\n{socket.gethostname()}\n")
    with hold_lock(tmp_path / "lock", "Busy."):
        assert (tmp_path / "lock").read_text().startswith(f"{os.getpid()}\n")
    assert not (tmp_path / "lock").exists()


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_live_holder_is_awaited(has_flock, tmp_path, monkeypatch):
    if not has_flock:
        disable_flock(monkeypatch)
    path, events, is_waiting = tmp_path / "lock", [], threading.Event()
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(locking.logger, "warning", lambda _: is_waiting.set())

    def acquire_second():
        with hold_lock(path):
            events.append("second")

    waiter = threading.Thread(target=acquire_second)
    with hold_lock(path):
        for _ in range(2):  # The heartbeat repeats.
            os.utime(path, (0, 0))
            deadline = time.monotonic() + 30
            while not path.stat().st_mtime:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        waiter.start()
        assert is_waiting.wait(30)
        events.append("first")
    waiter.join()
    assert events == ["first", "second"]


def test_a_file_system_without_locks_raises_a_user_error(tmp_path, monkeypatch):
    disable_flock(monkeypatch, errno.ENOLCK)
    with (
        pytest.raises(UserError, match=r"Could not lock .*x\.lock"),
        hold_lock(tmp_path / "x.lock"),
    ):
        pass

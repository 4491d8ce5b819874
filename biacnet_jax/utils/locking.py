"""File locks whose failure names the lock file, its holder and the remedy.

With `flock`, the kernel releases a killed process's lock. Without it, filelock falls back to a
marker file that holds the process ID and the host name, and removes a stale marker only on that
same host. No other host can prove that the holder is dead, so the user has to delete the file.
"""

import errno
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import filelock

from biacnet_jax.errors import UserError
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2.0
# The holder updates the lock file's mtime, which distinguishes a long download from a dead process.
_HEARTBEAT_SECONDS = 20.0
# Longer than NFS caches a file's attributes, and than typical clock skew between hosts.
_HEARTBEAT_TIMEOUT_SECONDS = 300.0


@contextmanager
def hold_lock(path: PathLike, busy_message: str | None = None) -> Iterator[None]:
    """Holds an exclusive lock on the file `path`, after waiting for any live holder.

    Raises `UserError` if the holder's heartbeat has timed out or, with `busy_message`, as soon as
    there is a holder.
    """
    lock_path, is_released = Path(path), threading.Event()

    def send_heartbeats() -> None:
        while True:
            with suppress(OSError):
                os.utime(lock_path)
            if is_released.wait(_HEARTBEAT_SECONDS):
                return

    with _acquire_lock(lock_path, busy_message):
        heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            is_released.set()
            heartbeat.join()


def _acquire_lock(path: Path, busy_message: str | None) -> filelock.AcquireReturnProxy:
    lock, is_announced = filelock.FileLock(path), False
    while True:
        try:
            # Never 0: filelock may need a second attempt after it has removed a stale marker.
            return lock.acquire(timeout=_POLL_SECONDS / 10 if busy_message else _POLL_SECONDS)
        except filelock.Timeout:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # filelock handles ENOSYS.
                raise
            raise UserError(
                f"Could not lock {path}: {error.strerror}. Enable locks on that file system, or "
                "put --out and BIACNET_CACHE on another."
            ) from error
        try:
            heartbeat_time, status = path.stat().st_mtime, _describe_lock(path)
        except FileNotFoundError:  # The holder has just released its marker.
            continue
        if busy_message:
            raise UserError(f"{busy_message} {status}")
        if time.time() - heartbeat_time > _HEARTBEAT_TIMEOUT_SECONDS:
            raise UserError(f"The holder of a lock has stopped responding. {status}")
        if not is_announced:
            logger.warning(f"Waiting for another process. {status}")
            is_announced = True


def _describe_lock(path: Path) -> str:
    marker = re.match(r"(\d+)\n(\S+)\n", path.read_text(errors="replace"))
    holder = f"process {marker[1]} on host {marker[2]}" if marker else "an unrecorded process"
    heartbeat_time = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
    return (
        f"The lock file {path} is held by {holder}, last active at "
        f"{heartbeat_time:%Y-%m-%d %H:%M:%S %Z}. If that process has ended, delete the lock file "
        "and run the same command again."
    )

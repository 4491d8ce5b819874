"""Writes the history as TensorBoard scalars, in one event file per epoch.

A resumed run deletes or replaces the files of the epochs that it repeats, so no point occurs twice.
"""

import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from biacnet_jax.utils.files import write_atomically

_FILE_PREFIX = "events.out.tfevents."


def write_scalars(directory: Path, row: Mapping[str, Any]) -> None:
    """Writes the defined values of one row of the history."""
    epoch = row["epoch"]
    # `tensorboard.summary.Writer` stores tensors, which `EventAccumulator.Scalars` cannot read.
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in row.items()
        if name != "epoch" and value is not None
    ]
    # The writer names its file after the time and the host, and does not write it atomically.
    with (
        write_atomically(directory / f"{_FILE_PREFIX}{epoch:06}") as file,
        tempfile.TemporaryDirectory() as staging_directory,
    ):
        with closing(EventFileWriter(staging_directory)) as writer:
            writer.add_event(
                Event(wall_time=time.time(), step=epoch, summary=Summary(value=values))
            )
        [event_file] = Path(staging_directory).iterdir()
        file.write(event_file.read_bytes())


def remove_scalars_after(directory: Path, epoch: int) -> None:
    for path in directory.glob(f"{_FILE_PREFIX}{'[0-9]' * 6}"):
        if int(path.name.removeprefix(_FILE_PREFIX)) > epoch:
            path.unlink()

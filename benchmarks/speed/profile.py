"""The kernels that take most of a step's time."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import jax

from benchmarks.speed.workload import Task
from biacnet_jax.runtime import devices

_ROW_COUNT = 12


def print_profile(task: Task, title: str, step_count: int = 1) -> None:
    """On a CPU, kernels that run at the same time each count in full."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            task()
        [path] = Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        nanoseconds = Counter[str]()
        for plane in (x for x in planes if devices.is_cpu() or "GPU" in x.name):
            for event in (event for line in plane.lines for event in line.events):
                is_kernel = not devices.is_cpu() or "hlo_op" in dict(event.stats)
                if is_kernel and not event.name.startswith("while"):
                    nanoseconds[re.sub(r"[._]\d+$", "", event.name)] += event.duration_ns
    print(f"{title}: {nanoseconds.total() / 1e6 / step_count:.0f} milliseconds, by kernel:")
    for name, duration in nanoseconds.most_common(_ROW_COUNT):
        print(f"{duration / 1e6 / step_count:10.2f}  {name[:80]}", flush=True)

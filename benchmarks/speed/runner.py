"""Runs each implementation in a worker process of its own, and times their tasks in turns."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks.speed.workload import OPTIMIZED_ENVIRONMENT, Workload

BASELINES = ("eager", "optimized")
"""The PyTorch implementations. Ours are named by their precision."""
_MAX_TASK_SECONDS = 20


class WorkerError(RuntimeError):
    """A worker process has exited. Its traceback is on standard error."""


class BenchmarkRunner:
    """Workers start concurrently, so run a task on each of them before timing any."""

    def __init__(
        self, workload: Workload, precisions: list[str], round_count: int, stack: ExitStack
    ) -> None:
        self.workload, self.round_count, self.stack = workload, round_count, stack
        self.workers, self.peak_bytes = dict[str, subprocess.Popen[str]](), dict[str, int]()
        for name in (*BASELINES, *precisions):
            self.start_worker(name)

    def start_worker(self, name: str) -> None:
        module = "pytorch_tasks" if name in BASELINES else "jax_tasks"
        argument = dataclasses.replace(self.workload, implementation=name).to_json()
        python = self.workload.torch_python if name in BASELINES else sys.executable
        command = [python, "-m", f"{__package__}.{module}", argument]
        environment = os.environ | (OPTIMIZED_ENVIRONMENT if name == "optimized" else {})
        pipe = subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        self.workers[name] = self.stack.enter_context(worker)

    def time_task(self, task: str, names: list[str], warm_up: bool = True) -> dict[str, float]:
        """Returns each implementation's median seconds. A slow one gets fewer rounds."""
        durations: dict[str, list[float]] = {name: [] for name in names}
        for name in names * warm_up:
            self.run_task(name, task)
        for name in names * self.round_count * (5 if task == "predict 1" else 1):
            if sum(durations[name]) < _MAX_TASK_SECONDS:
                durations[name].append(self.run_task(name, task))
        return {name: statistics.median(durations[name]) for name in names}

    def run_task(self, name: str, task: str) -> float:
        worker = self.workers[name]
        assert worker.stdout
        if worker.poll() is None:
            print(task, file=worker.stdin, flush=True)
        if not (response := worker.stdout.readline()):
            raise WorkerError(f"{name} exited with status {worker.wait()} before finishing {task}")
        seconds, self.peak_bytes[name] = json.loads(response)
        return seconds

    def format_peak_memory(self) -> str:
        """Returns each implementation's peak memory so far, in GB."""
        return " / ".join(f"{self.peak_bytes[name] / 1e9:.1f}" for name in self.workers)


def format_throughputs(
    image_count: int, seconds: float, baseline_seconds: Mapping[str, float]
) -> list[str]:
    """Returns the images per second of each baseline and ours, then our speedup over each."""
    baselines = [baseline_seconds[name] for name in BASELINES]
    throughputs = [f"{image_count / x:.2f}" for x in (*baselines, seconds)]
    return throughputs + [f"{x / seconds:.2f}×" for x in baselines]

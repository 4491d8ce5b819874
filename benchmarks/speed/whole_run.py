"""The whole training command beside PyTorch's, each from its process's start to its exit."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.workload import (
    KVASIR_SIZES,
    OPTIMIZED_ENVIRONMENT,
    Workload,
    write_class_directories,
)
from biacnet_jax.runtime import devices

_CACHE_VARIABLES = (
    "BIACNET_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def time_whole_run(
    workload: Workload, data: Path | None, epochs: int | None, eager_epochs: int | None
) -> None:
    """A cold run starts without decoded images and compiled programs. A warm run repeats it."""
    directory, epochs = Path(workload.directory), epochs or (2 if devices.is_cpu() else 20)
    if data is None:
        data = directory / "classes"
        write_class_directories(data, KVASIR_SIZES[:: 40 if devices.is_cpu() else 1])

    def time_run(name: str, *arguments: object, **variables: str) -> tuple[float, str]:
        caches = {key: str(directory / "caches" / name / key) for key in _CACHE_VARIABLES}
        return _time_process(arguments, caches | variables)

    def run_baseline(name: str, epoch_count: int, **variables: str) -> tuple[float, str]:
        argument = dataclasses.replace(workload, implementation=name).to_json()
        splits = directory / "run0/splits.csv"
        module = f"{__package__}.pytorch_run"
        return time_run(name, "-m", module, argument, data, splits, epoch_count, **variables)

    command = ["-m", "biacnet_jax", "train", "--data", data, "--set", f"train.epochs={epochs}"]
    command += ["--set", f"model.backbone={directory / 'model'}"]
    command += ["--set", f"model.image_size={workload.image_size}"]
    jax_times, optimized_times = [], []
    for index in range(2):
        jax_times.append(time_run("jax", *command, "--out", directory / f"run{index}")[0])
        optimized_times.append(run_baseline("optimized", epochs, **OPTIMIZED_ENVIRONMENT)[0])
    eager_epochs = min(eager_epochs or epochs, epochs)
    eager, last_epoch_seconds = run_baseline("eager", eager_epochs)
    eager += (epochs - eager_epochs) * float(last_epoch_seconds)

    image_count = sum(path.is_file() for path in data.glob("*/*"))
    print(f"\nThe whole command, {image_count:,} images, {epochs} epochs, in seconds\n")
    print(" | Caches | Eager | Optimized | Ours | To eager | To optimized |")
    print(" | ---" * 6, "|")
    rows = zip(("Cold", "Warm"), optimized_times, jax_times, strict=True)
    for caches, optimized, duration in rows:
        seconds = (f"{x:.1f}" for x in (eager, optimized, duration))
        speedups = (f"{x / duration:.2f}×" for x in (eager, optimized))
        print("", caches, *seconds, *speedups, "", sep=" | ")
    if eager_epochs < epochs:
        print(f"\nEager is extrapolated from {eager_epochs} epochs.")


def _time_process(arguments: tuple[object, ...], variables: dict[str, str]) -> tuple[float, str]:
    """Returns the seconds and the standard output."""
    environment = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return time.perf_counter() - start, result.stdout

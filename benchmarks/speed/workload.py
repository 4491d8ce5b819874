"""The input of every implementation, and the protocol of its worker process."""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CLASS_COUNT, BATCH_SIZE = 8, 32
KVASIR_SIZES = [(720, 576)] * 2594 + [(1280, 1024)] * 1080 + [(1920, 1072)] * 326
OPTIMIZED_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "TORCHINDUCTOR_FREEZING": "1"}
"""The environment variables of optimized PyTorch."""
Task = Callable[[], object]
"""Blocks until the device has finished."""


@dataclass(frozen=True)
class Workload:
    directory: str
    """Holds `images/`, `model/` and `model.pth`."""
    backbone: str
    image_size: int
    has_bfloat16: bool
    step_count: int
    """Training steps in one timing."""
    batch_size: int = BATCH_SIZE
    """Images in one training step."""
    twin_arguments: str = ""
    """The JSON arguments of a `TorchBIACNet` with random weights, which replaces `model.pth`."""
    torch_python: str = sys.executable
    """The interpreter of the PyTorch workers."""
    phase: str = ""
    implementation: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def list_images(self) -> list[Path]:
        return sorted(Path(self.directory, "images").iterdir())

    def generate_pixels(self, image_count: int) -> np.ndarray:
        shape = (image_count, self.image_size, self.image_size, 3)
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


TaskFactory = Callable[[Workload], dict[str, Task]]


def write_jpeg(path: Path, seed: int, width: int, height: int) -> None:
    """Writes an image that is about as slow to decode as a Kvasir image."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 240, (32, 40, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    noise = rng.integers(0, 12, (height, width, 1), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 243) + noise).save(path, quality=90)


def write_jpegs(directory: Path, count: int) -> None:
    """Writes `count` files of Kvasir's larger size, as hard links to CLASS_COUNT images."""
    for index in range(count):
        if index < CLASS_COUNT:
            write_jpeg(directory / f"{index:05}.jpg", index, 1280, 1024)
        else:
            (directory / f"{index:05}.jpg").hardlink_to(directory / f"{index % CLASS_COUNT:05}.jpg")


def write_class_directories(directory: Path, sizes: Sequence[tuple[int, int]]) -> None:
    """Writes a distinct image of each (width, height), into CLASS_COUNT directories in turn."""

    def write(index: int) -> None:
        write_jpeg(directory / f"class{index % CLASS_COUNT}/{index:05}.jpg", index, *sizes[index])

    with ThreadPoolExecutor() as executor:
        list(executor.map(write, range(len(sizes))))


def serve_tasks(factories: Mapping[str, TaskFactory], get_device_bytes: Callable[[], int]) -> None:
    """Runs each task that standard input names, and prints its seconds and the peak memory."""
    responses, sys.stdout = sys.stdout, sys.stderr
    workload = Workload(**json.loads(sys.argv[1]))
    tasks = factories[workload.phase](workload)
    for line in sys.stdin:
        start = time.perf_counter()
        tasks[line.strip()]()
        seconds = time.perf_counter() - start
        peak_bytes = get_device_bytes() or _read_peak_resident_bytes()
        print(json.dumps([seconds, peak_bytes]), file=responses, flush=True)


def _read_peak_resident_bytes() -> int:
    """Unlike `ru_maxrss`, this counter does not inherit the peak of the parent process."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)

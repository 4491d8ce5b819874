"""Times biacnet-jax and the same network in PyTorch, on random weights and generated images.

After a warm-up the implementations alternate, so that background load affects all of them alike.
The median is reported.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import jax
import jax.numpy as jnp

import biacnet_jax as biacnet
from benchmarks.speed.families import FAMILY_MODELS, time_families
from benchmarks.speed.loop import time_loop
from benchmarks.speed.models import create_metadata, write_random_model
from benchmarks.speed.runner import BenchmarkRunner, format_throughputs
from benchmarks.speed.whole_run import time_whole_run
from benchmarks.speed.workload import BATCH_SIZE, Workload, write_jpegs
from biacnet_jax.models.flops import count_forward_flops
from biacnet_jax.models.registry import get_registered_backbone
from biacnet_jax.runtime import devices

MODELS = ["vit_base_patch16_224:224", "resnet101:224", "vit_small_patch16_224:160"]
PARTS = ["commands", "training", "inference", "run", "loop", "families"]
_PYTORCH_PREDICT_SCRIPT = """
import sys, torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from weights_conversion import torch_twin
device = "cuda" if torch.cuda.is_available() else "cpu"
image = to_tensor(Image.open(sys.argv[2]).convert("RGB").resize((int(sys.argv[3]),) * 2))
with torch.no_grad():
    print(torch_twin.load(sys.argv[1]).to(device)(image[None].to(device)).softmax(1))
"""


def print_row(
    title: str,
    image_count: int,
    seconds: float,
    baseline_seconds: Mapping[str, float],
    min_image_seconds: float = 0,
) -> None:
    """`min_image_seconds` is the time for one image at the peak FLOP/s, or 0 if unknown."""
    cells = format_throughputs(image_count, seconds, baseline_seconds)
    utilization = f"{min_image_seconds * image_count / seconds:.0%}" if min_image_seconds else ""
    print("", title, *cells, utilization, "", sep=" | ", flush=True)


def measure_peak_flops(precision: str) -> float:
    """Returns the FLOP/s of a square matrix multiplication, at its fastest repetition."""
    size, min_total_seconds = (2048, 8) if devices.is_cpu() else (8192, 1)
    matrix, durations = jax.random.normal(jax.random.key(0), (size, size), precision), list[float]()
    matmul_precision = "highest" if precision == "float32" else None
    while sum(durations) < min_total_seconds or len(durations) < 3:
        start = time.perf_counter()
        jnp.matmul(matrix, matrix, precision=matmul_precision).block_until_ready()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)


def time_training(workload: Workload, round_count: int, min_forward_seconds: float) -> str:
    """Prints the rows, and returns each implementation's peak memory in GB."""
    min_seconds, image_count = 3 * min_forward_seconds, len(workload.list_images())
    with ExitStack() as stack:
        runner = BenchmarkRunner(replace(workload, phase="training"), ["auto"], round_count, stack)
        names = list(runner.workers)
        step = runner.time_task("step", names)
        step_image_count = workload.batch_size * workload.step_count
        print_row("Train step", step_image_count, step["auto"], step, min_seconds)
        runner.run_task("auto", "profile")
        epoch = runner.time_task("epoch", names, warm_up=False)
        decoding = runner.time_task("decode", ["auto"], warm_up=False)["auto"]
        print_row("First epoch, with JPEG decoding", image_count, epoch["auto"] + decoding, epoch)
        print_row("Later epochs", image_count, epoch["auto"], epoch, min_seconds)
        return runner.format_peak_memory()


def time_inference(workload: Workload, round_count: int, min_seconds: Mapping[str, float]) -> None:
    precisions = list(min_seconds)
    with ExitStack() as stack:
        workload = replace(workload, phase="inference")
        runner = BenchmarkRunner(workload, precisions, round_count, stack)
        for task, title, image_count in (
            ("predict 1", "Predict 1", 1),
            ("predict 32", "Predict 32", BATCH_SIZE),
            ("explain", "Explain 32, Grad-CAM", BATCH_SIZE),
        ):
            seconds = runner.time_task(task, list(runner.workers))
            for x in precisions:
                print_row(f"{title}, {x}", image_count, seconds[x], seconds, min_seconds[x])
        if get_registered_backbone(workload.backbone).has_attention:
            for precision, duration in runner.time_task("explain attention", precisions).items():
                print_row(f"Explain 32, attention, {precision}", BATCH_SIZE, duration, seconds)


def time_first_prediction(workload: Workload) -> str:
    def time_process(*arguments: object) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return time.perf_counter() - start

    directory, image_path = Path(workload.directory), workload.list_images()[0]
    jax_command = ("-m", "biacnet_jax", "predict", directory / "model", image_path)
    script_arguments = (directory / "model.pth", image_path, workload.image_size)
    pytorch_command = ("-c", _PYTORCH_PREDICT_SCRIPT, *script_arguments)
    cold = time_process(*jax_command)
    rounds = [(time_process(*pytorch_command), time_process(*jax_command)) for _ in range(3)]
    pytorch, warm = map(statistics.median, zip(*rounds, strict=True))
    return f"PyTorch {pytorch:.1f} s; ours {cold:.1f} s the first time, then {warm:.1f} s"


def run_benchmark(
    model: str, directory: Path, peak_flops: Mapping[str, float], options: argparse.Namespace
) -> None:
    metadata = create_metadata(model)
    backbone, size = metadata.architecture.backbone, metadata.architecture.image_size
    write_random_model(directory / "model", metadata)
    biacnet.export(directory / "model", directory / "model.pth")
    step_count = 1 if devices.is_cpu() else 64
    write_jpegs(directory / "images", options.batch_size * (2 if devices.is_cpu() else 64))
    os.environ["BIACNET_CACHE"] = str(directory / "cache")
    workload = Workload(
        str(directory), backbone, size, "bfloat16" in peak_flops, step_count, options.batch_size
    )
    flops = count_forward_flops(metadata.architecture)
    min_seconds = {precision: flops / peak for precision, peak in peak_flops.items()}

    print(f"\n{backbone} at {size} px, in images per second\n")
    print(" | Task | Eager | Optimized | Ours | To eager | To optimized | Of peak FLOP/s |")
    print(" | ---" * 7, "|")
    footnotes = []
    if "commands" in options.parts:
        footnotes.append(f"From the command to one prediction: {time_first_prediction(workload)}.")
    if "training" in options.parts:
        precision = devices.resolve_precision("auto")
        memory = time_training(workload, options.rounds, min_seconds[precision])
        footnotes.append(f"Peak memory in training, eager / optimized / ours: {memory} GB.")
    if "inference" in options.parts:
        time_inference(workload, options.rounds, min_seconds)
    print("", *footnotes, sep="\n", flush=True)
    if "run" in options.parts:
        time_whole_run(workload, options.data, options.epochs, options.eager_epochs)
    if "loop" in options.parts:
        time_loop(backbone, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", metavar="BACKBONE:SIZE")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each task, at most")
    parser.add_argument(
        "--batch-size", type=int, default=BATCH_SIZE, help="of the parts `training` and `families`"
    )
    parser.add_argument(
        "--torch-python",
        metavar="PATH",
        default=sys.executable,
        help="the interpreter that has PyTorch, for the part `families`",
    )
    group = parser.add_argument_group("the part `run`")
    group.add_argument("--data", type=Path, help="class directories; by default generated images")
    group.add_argument("--epochs", type=int, help="by default 20, and 2 on a CPU")
    group.add_argument("--eager-epochs", type=int, help="stop eager PyTorch early, and extrapolate")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    biacnet.configure_runtime()
    script = "import importlib.metadata; print(importlib.metadata.version('torch'))"
    torch_version = subprocess.check_output([options.torch_python, "-c", script], text=True).strip()
    print(f"{devices.get_device_name()}; jax {version('jax')}, torch {torch_version}")
    if set(options.parts) != {"families"}:
        precisions = dict.fromkeys(("float32", devices.resolve_precision("auto")))
        peak_flops = {x: measure_peak_flops(x) for x in precisions}
        print(
            "Peak:", ", ".join(f"{name} {x / 1e9:,.0f} GFLOP/s" for name, x in peak_flops.items())
        )
        for model in options.models or MODELS:
            with tempfile.TemporaryDirectory() as directory:
                run_benchmark(model, Path(directory), peak_flops, options)
    if "families" in options.parts:
        time_families(options.models or FAMILY_MODELS, options)


if __name__ == "__main__":
    main()

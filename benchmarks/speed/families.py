"""One table of training and prediction for every backbone family, against timm's own modules."""

import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.models import create_metadata, write_random_model
from benchmarks.speed.runner import BASELINES, BenchmarkRunner, WorkerError, format_throughputs
from benchmarks.speed.workload import BATCH_SIZE, Workload, write_jpegs
from biacnet_jax.interop.pth import get_torch_model_arguments
from biacnet_jax.runtime import devices

FAMILY_MODELS = [
    "vit_base_patch16_224:224",
    "vit_small_patch14_dinov2:224",
    "convnext_tiny:224",
    "swin_tiny_patch4_window7_224:224",
    "densenet121:224",
    "resnet101:224",
]
_PHASES = {"step": "training", "predict 32": "inference"}


def time_families(models: Sequence[str], options: Namespace) -> None:
    """Prints the table to standard output, and our profiles to standard error."""
    precision, failures = devices.resolve_precision("auto"), []
    print(f"\nImages per second. Eager is in float32; optimized and ours are in {precision}.\n")
    columns = ("Model", "Task", "Eager", "Optimized", "Ours", "To eager", "To optimized")
    print("", *columns, "Peak GB, eager / optimized / ours", "", sep=" | ")
    print(" | ---" * 8, "|", flush=True)
    for model in models:
        try:
            for cells in _time_model(model, precision, options):
                print("", model, *cells, "", sep=" | ", flush=True)
        except WorkerError as error:
            failures.append(f"{model}: {error}")
    if failures:
        raise SystemExit("\n".join(failures))


def _time_model(model: str, precision: str, options: Namespace) -> Iterator[list[str]]:
    metadata, step_count = create_metadata(model), 1 if devices.is_cpu() else 64
    config, batch_size = metadata.architecture, options.batch_size
    arguments = get_torch_model_arguments(config)
    # No implementation uses stochastic depth, which timm's Swin has by default.
    timm_args = {"drop_path_rate": 0} if config.backbone.startswith("swin") else {}
    arguments["backbone"] = {"timm_name": config.backbone, "timm_args": timm_args}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["BIACNET_CACHE"] = str(directory / "cache")
        write_jpegs(directory / "images", batch_size)
        workload = Workload(
            str(directory),
            config.backbone,
            config.image_size,
            precision == "bfloat16",
            step_count,
            batch_size,
            twin_arguments=json.dumps(arguments),
            torch_python=options.torch_python,
        )
        runners = {
            task: BenchmarkRunner(replace(workload, phase=phase), [], options.rounds, stack)
            for task, phase in _PHASES.items()
        }
        # `torch.compile` is the longest part and mostly uses one core, so the other untimed work
        # runs beside it. Nothing is timed until all of it has finished.
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(x.run_task, "optimized", task) for task, x in runners.items()]
            write_random_model(directory / "model", metadata)
            for task, runner in runners.items():
                runner.start_worker(precision)
                runner.run_task("eager", task)
                runner.run_task(precision, task)
            for future in futures:
                future.result()

        names = [*BASELINES, precision]
        for task, title, image_count in (
            ("step", f"Train step, batch {batch_size}", batch_size * step_count),
            ("predict 32", "Predict 32", BATCH_SIZE),
        ):
            runner = runners[task]
            seconds = runner.time_task(task, names, warm_up=False)
            memory = runner.format_peak_memory()
            yield [title, *format_throughputs(image_count, seconds[precision], seconds), memory]
            runner.run_task(precision, "profile")

"""Times every command, and its Python function, on a small and a large set of generated images.

A command's time is that of a whole process. A function's is of a later call in one process. Both
find the compiled programs that a first call left. Only `check` and `train` fill the image cache.
"""

import argparse
import contextlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import biacnet_jax as biacnet
from biacnet_jax.data.sources.synthetic import SYNTHETIC_CLASSES, generate_lesion_image
from biacnet_jax.runtime import devices
from biacnet_jax.utils.csv_files import read_csv
from biacnet_jax.utils.files import get_cache_directory
from biacnet_jax.utils.parallel import map_in_threads

SETTINGS = {"model.backbone": "vit_tiny_patch16_224", "model.pretrained": "false"}
SETTINGS |= {"model.image_size": "112", "train.epochs": "1"}
DATA_OPTIONS = " ".join(["--data images", *(f"--set {key}={x}" for key, x in SETTINGS.items())])


def get_tasks() -> dict[str, tuple[str, Callable[[], object]]]:
    """Returns each command's arguments and its equivalent call. Both write to `out`."""
    config = biacnet.Config().override(SETTINGS | {"data.path": "images"})
    return {
        "check": (f"{DATA_OPTIONS} --out out", partial(biacnet.check, config, "out")),
        "train": (f"{DATA_OPTIONS} --out out", partial(biacnet.train, config, "out")),
        "evaluate": ("run --out out", partial(biacnet.evaluate, "run", out="out")),
        "predict": (
            "run images --out out/all.csv",
            partial(biacnet.predict, "run", "images", "out/all.csv"),
        ),
        "explain": ("run --out out", partial(biacnet.explain, "run", None, "out")),
        "compare": ("run run", partial(biacnet.compare, ["run", "run"])),
        "export --format pth": ("run --out out/a.pth", partial(biacnet.export, "run", "out/a.pth")),
        "export --format stablehlo": (
            "run --out out/a.hlo",
            partial(biacnet.export, "run", "out/a.hlo", "stablehlo"),
        ),
        "convert": ("run.pth --out out", partial(biacnet.convert, "run.pth", "out")),
        "study ablation": (
            f"{DATA_OPTIONS} --rows rows.yaml --seeds 1 --out out",
            partial(biacnet.ablation, config, "out", "rows.yaml", 1),
        ),
        "study crossval": (
            f"{DATA_OPTIONS} --folds 2 --out out",
            partial(biacnet.crossval, config, "out", 2),
        ),
    }


def get_classifier_calls() -> dict[str, Callable[[], object]]:
    classifier, test_rows = biacnet.load("run"), read_csv(Path("run/predictions.csv"))
    paths = [Path("images", row["path"]) for row in test_rows]
    return {
        "load": partial(biacnet.load, "run"),
        "classifier.predict": partial(classifier.predict, "images"),
        "classifier.explain": partial(classifier.explain, paths),
        "classifier.save": partial(classifier.save, "out"),
    }


def prepare_inputs(image_count: int) -> None:
    def save_image(index: int) -> None:
        label = SYNTHETIC_CLASSES[index % len(SYNTHETIC_CLASSES)]
        Path("images", label).mkdir(parents=True, exist_ok=True)
        generate_lesion_image(label, index)[0].resize((600, 450)).save(
            f"images/{label}/{index}.jpg", quality=90
        )

    list(map_in_threads(save_image, range(image_count)))
    Path("rows.yaml").write_text("First: {}\nSecond: {train.seed: 1}\n")
    time_call("train", get_tasks()["train"][1])
    Path("out").rename("run")
    biacnet.export("run", "run.pth")


def time_call(name: str, call: Callable[[], object]) -> float:
    shutil.rmtree("out", ignore_errors=True)
    if name in ("check", "train"):
        shutil.rmtree(get_cache_directory("images"))
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        call()
    return time.perf_counter() - start


def time_all(names: list[str], image_count: int) -> None:
    prepare_inputs(image_count)
    print(f"\n| {image_count:,} images | Command, s | Function, s |\n| --- | --- | --- |")
    for name in names:
        arguments, function = get_tasks()[name]
        command_line = [sys.executable, "-m", "biacnet_jax", *name.split(), *arguments.split()]
        time_call(name, function)  # The warm-up.
        command = partial(subprocess.run, command_line, check=True, capture_output=True)
        times = (f"{time_call(name, call):.1f}" for call in (command, function))
        print(f"| `{name}`", *times, "", sep=" | ", flush=True)
    for name, call in get_classifier_calls().items():
        _, duration = (time_call(name, call) for _ in range(2))
        print(f"| `{name}` | | {duration:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[40, 2000])
    parser.add_argument(
        "--commands", nargs="+", choices=list(get_tasks()), default=list(get_tasks())
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["BIACNET_CACHE"] = directory
        biacnet.configure_runtime()
        print(devices.get_device_name())
        for image_count in options.images:
            with contextlib.chdir(tempfile.mkdtemp(dir=directory)):
                time_all(options.commands, image_count)

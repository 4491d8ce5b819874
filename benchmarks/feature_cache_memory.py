"""Measures the peak resident set of a run with the feature cache, for datasets of several sizes.

    python -m benchmarks.feature_cache_memory 500 4000

The backbone is a tiny ViT with random weights and many tokens, so that its features are large and
cheap to compute. Each run is a new process with empty caches. The resident set includes mapped
pages. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from biacnet_jax import ModelConfig
from biacnet_jax.artifacts.model_directory import write_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import STREAM_SWITCHES
from biacnet_jax.config.backbone_args import BackboneArgs
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.models.weights import get_weight_shapes

IMAGE_SIZE, CLASSES = 64, ("a", "b")
SETTINGS = {f"model.{name}": False for name in STREAM_SWITCHES} | {
    "model.class_token": True,
    "model.image_size": IMAGE_SIZE,
    "train.trainable_blocks": 1,
    "train.views": 2,
    "train.epochs": 2,
    "train.precision": "float32",
    "explain.images": 0,
}


def write_inputs(directory: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    config = ModelConfig(
        backbone="vit_debug",
        backbone_args=BackboneArgs(embed_dim=192, depth=1, patch_size=4),
        image_size=IMAGE_SIZE,
        num_classes=len(CLASSES),
    ).resolve_defaults()
    shapes = get_weight_shapes(config)
    weights = {name: np.asarray(rng.normal(0, 0.1, x), np.float32) for name, x in shapes.items()}
    metadata = ModelMetadata(CLASSES, config, Preprocessing(IMAGE_SIZE), "random weights")
    write_model(directory / "backbone", metadata, weights)
    for index in range(image_count):
        path = directory / "images" / CLASSES[index % len(CLASSES)] / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)).save(path)


def measure_run(directory: Path) -> tuple[int, int]:
    """Returns the bytes of the feature cache, and those of the peak resident set."""
    settings = SETTINGS | {"model.backbone": directory / "backbone"}
    command = [sys.executable, "-m", "biacnet_jax", "train", "--quiet"]
    command += ["--data", str(directory / "images"), "--out", str(directory / "run")]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    environment = os.environ | {"BIACNET_CACHE": str(directory / "cache")}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The run failed with exit status {os.waitstatus_to_exitcode(status)}.")
    files = (directory / "cache/features").glob("*/*")
    return sum(path.stat().st_size for path in files), 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_counts", type=int, nargs="+")
    image_counts = parser.parse_args().image_counts
    print("| Images | Feature cache, MB | Peak resident set, MB |\n| --- | --- | --- |")
    for image_count in image_counts:
        with tempfile.TemporaryDirectory() as name:
            write_inputs(Path(name), image_count)
            cache_bytes, peak_bytes = measure_run(Path(name))
        print(f"| {image_count:,} | {cache_bytes / 1e6:,.0f} | {peak_bytes / 1e6:,.0f} |")


if __name__ == "__main__":
    main()

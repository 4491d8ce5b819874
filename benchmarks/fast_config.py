"""Times `biacnet train --config fast` against one forward pass of timm's DINOv2-S over its images.

The parts are `timm`, `cold` (a run from an empty cache directory) and `seed` (a second seed, with
the cache of `cold`). With one --out, parts that ran separately appear in the same table. Unknown
options, such as --labels and --set, go to `biacnet train`. The weights should be on disk already.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

_TIMM_MODEL, _IMAGE_SIZE, _TIMM_BATCH_SIZES = "vit_small_patch14_dinov2", 224, (4, 16, 32)
_TITLES = {
    "timm": f"timm's float32 `{_TIMM_MODEL}`, one forward pass",
    "cold": "`biacnet train`, from an empty cache",
    "seed": "`biacnet train`, a second seed",
}
Result = dict[str, Any]


def time_timm_forward_pass(data: Path) -> Result:
    """Times only the network, at its fastest batch size, on images that are decoded beforehand."""
    import numpy as np
    import timm
    import torch

    from biacnet_jax.data.decoding.images import read_image
    from biacnet_jax.data.listing import find_images
    from biacnet_jax.data.preprocessing import Preprocessing
    from biacnet_jax.utils.parallel import map_in_threads

    preprocessing = Preprocessing(_IMAGE_SIZE)
    decoded = map_in_threads(lambda x: preprocessing.resize_image(read_image(x)), find_images(data))
    pixels = np.stack(list(decoded))
    model = timm.create_model(_TIMM_MODEL, pretrained=True, img_size=_IMAGE_SIZE).eval()

    @torch.inference_mode()
    def time_network(images: Any, batch_size: int) -> float:
        seconds = 0.0
        for index in range(0, len(images), batch_size):
            batch = torch.from_numpy(preprocessing.normalise(images[index : index + batch_size]))
            batch, start = batch.permute(0, 3, 1, 2).contiguous(), time.perf_counter()
            model(batch)
            seconds += time.perf_counter() - start
        return seconds

    time_network(pixels[:4], 4)  # The warm-up.
    batch_size = min(_TIMM_BATCH_SIZES, key=lambda size: time_network(pixels[:32], size))
    seconds = time_network(pixels, batch_size)
    return {"seconds": seconds, "image_count": len(pixels), "batch_size": batch_size}


def time_training_run(part: str, data: Path, directory: Path, arguments: list[str]) -> Result:
    """Times the command from the start of its process to its exit."""
    run_directory, cache_directory = directory / part, directory / "cache"
    if run_directory.exists() or (part == "cold" and cache_directory.exists()):
        raise SystemExit(f"{directory} has files of the part {part}. Pass another --out.")
    if part == "seed" and not (directory / "cold/metrics.json").exists():
        raise SystemExit("The part seed needs the cache of the part cold, in the same --out.")
    command = [sys.executable, "-m", "biacnet_jax", "train", "--config", "fast", "--data", data]
    command += [*arguments, "--out", run_directory, "--set", f"train.seed={int(part == 'seed')}"]
    environment = {key: x for key, x in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    environment["BIACNET_CACHE"] = str(cache_directory)
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"The part {part} failed.")
    result = {"seconds": seconds, "peak_bytes": 1024 * usage.ru_maxrss}
    if test := json.loads((run_directory / "metrics.json").read_bytes()).get("test"):
        result |= {"accuracy": test["accuracy"], "interval": test["intervals"].get("accuracy")}
    return result


def print_table(results: dict[str, Result]) -> None:
    from biacnet_jax.metrics.formatting import format_estimate

    print("| Part | Seconds | Of timm's | Of the first run's | Peak GB | Test accuracy (95% CI) |")
    print("| --- " * 6 + "|")
    for part in filter(results.__contains__, _TITLES):
        result = results[part]
        ratios = (
            f"{result['seconds'] / results[x]['seconds']:.2f}×" if x in results else "-"
            for x in ("timm", "cold")
        )
        memory = f"{result['peak_bytes'] / 1e9:.1f}" if "peak_bytes" in result else "-"
        accuracy = format_estimate(result.get("accuracy"), result.get("interval"))
        cells = (_TITLES[part], f"{result['seconds']:.1f}", *ratios, memory, accuracy)
        print(f"| {' | '.join(cells)} |")
    if baseline := results.get("timm"):
        print(
            f"\ntimm's time is for the network only, on the CPU: {baseline['image_count']:,} "
            f"images at {_IMAGE_SIZE} px, decoded beforehand, in batches of "
            f"{baseline['batch_size']}. A run's time is for its whole process."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True, help="a directory or a zip archive")
    parser.add_argument("--parts", nargs="+", default=list(_TITLES), choices=list(_TITLES))
    parser.add_argument("--out", type=Path, help="keeps the runs, their cache and the results")
    options, train_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.out or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        results_path = directory / "results.json"
        results = json.loads(results_path.read_bytes()) if results_path.exists() else {}
        for part in filter(options.parts.__contains__, _TITLES):
            if part == "timm":
                # In another process: a child's peak memory is at least that of its parent.
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results[part] = pool.submit(time_timm_forward_pass, options.data).result()
            else:
                results[part] = time_training_run(part, options.data, directory, train_arguments)
            results_path.write_text(json.dumps(results, indent=2))
    print_table(results)


if __name__ == "__main__":
    main()

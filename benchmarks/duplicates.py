"""How well and how fast `biacnet check` finds duplicates planted among the ISIC 2018 images.

    python benchmarks/duplicates.py ISIC2018_Task3_Training_Input.zip HAM10000_metadata.csv

`--edit NAME ...` plants duplicates with further edits, 200 of each. `--crops 100000` instead times
that many crops of the originals, and `--tiles 10000` that many tiles of each kind, most blank.
"""

import argparse
import csv
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from biacnet_jax.data.duplicates import (
    FINGERPRINT_DTYPE,
    compute_duplicate_ids,
    compute_fingerprint,
)
from biacnet_jax.data.listing import filter_images, list_files

PLANTED_COUNT, TILE_SIZE = 200, 64
Rng = np.random.Generator


def crop_randomly(image: Image.Image, rng: Rng, fraction: float) -> Image.Image:
    """Removes `fraction` of the width and of the height."""
    left, top = rng.uniform(0, fraction, 2)
    box = np.array([left, top, left + 1 - fraction, top + 1 - fraction]) * (image.size * 2)
    return image.resize(image.size, box=tuple(box))


EDITS: dict[str, Callable[[Image.Image, Rng], Image.Image]] = {
    "none": lambda x, rng: x,
    "brightness": lambda x, rng: ImageEnhance.Brightness(x).enhance(rng.uniform(0.75, 1.25)),
    "contrast": lambda x, rng: ImageEnhance.Contrast(x).enhance(rng.uniform(0.75, 1.25)),
    "grayscale": lambda x, rng: x.convert("L"),
    "crop2": lambda x, rng: crop_randomly(x, rng, 0.02),
    "crop5": lambda x, rng: crop_randomly(x, rng, 0.05),
    "rotate2": lambda x, rng: x.rotate(2, Image.Resampling.BILINEAR),
}


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def run_check(title: str, files: Iterable[tuple[str, bytes]]) -> list[list[str]]:
    """Times `check` with a cold and a warm cache. Returns the sets of duplicates, as stems."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files:
            (path := Path(directory, "data", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        command = [sys.executable, "-m", "biacnet_jax", "check", "--data", f"{directory}/data"]
        for cache in ("cold", "warm"):
            process = subprocess.Popen(
                [*command, "--out", f"{directory}/{cache}"],
                env=os.environ | {"BIACNET_CACHE": f"{directory}/cache"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            usage = os.wait4(process.pid, 0)[2]
            findings = json.loads(Path(directory, cache, "check.json").read_text())
            print(
                f"{title}, {cache} cache: {findings['images']:,} images, the largest group of "
                f"{findings['largest_group']:,}; {usage.ru_utime + usage.ru_stime:.1f} CPU s, "
                f"{usage.ru_maxrss / 1e6:.2f} GB"
            )
    return [[Path(path).stem for path in paths] for paths in findings["duplicates"]]


def plant_duplicates(
    originals: Mapping[str, bytes], table: Path, edits: Sequence[str], rng: Rng
) -> None:
    with table.open(newline="") as file:
        rows = {row["image_id"]: row for row in csv.DictReader(file)}
    contents, planted = dict(originals), dict[str, list[tuple[str, str]]]()
    sources = iter(rng.permutation(sorted(originals)).tolist())
    for edit in edits:
        for _ in range(PLANTED_COUNT):
            source, name = next(sources), rng.bytes(16).hex()
            image = EDITS[edit](Image.open(io.BytesIO(originals[source])), rng)
            image = image.transpose(Image.Transpose(int(rng.integers(7))))
            scale = 2 ** rng.uniform(-1.3, 1)
            size = (round(scale * image.width), round(scale * image.height))
            image = image.resize(size, Image.Resampling(int(rng.integers(4))))
            contents[name], rows[name] = encode_jpeg(image, int(rng.integers(40, 96))), rows[source]
            planted.setdefault(edit, []).append((source, name))
    duplicate_sets = run_check(
        "Planted", ((f"{rows[x]['dx']}/{x}.jpg", y) for x, y in contents.items())
    )
    pairs = {frozenset(pair) for stems in duplicate_sets for pair in combinations(stems, 2)}
    for edit, expected in planted.items():
        print(
            f"Edit {edit}: found {sum(frozenset(x) in pairs for x in expected)} of {len(expected)}"
        )
    mixed_pairs = [sorted(pair) for pair in pairs if len({rows[x]["lesion_id"] for x in pair}) > 1]
    print(f"Pairs with different lesion IDs: {len(mixed_pairs)}", *mixed_pairs)


def generate_crops(originals: Sequence[bytes], count: int, rng: Rng) -> Iterator[Image.Image]:
    for index, content in enumerate(originals):
        image = Image.open(io.BytesIO(content)).resize((TILE_SIZE, TILE_SIZE))
        for _ in range(index, count, len(originals)):
            yield crop_randomly(image, rng, rng.uniform(0, 0.4))


def generate_tiles(
    kind: str, originals: Sequence[bytes], count: int, rng: Rng
) -> Iterator[Image.Image]:
    for index in range(count):
        pixels = np.full((TILE_SIZE, TILE_SIZE, 3), 240.0)
        if kind in ("distinct", "repeated"):
            content = originals[index % len(originals) if kind == "distinct" else 0]
            pixels[:] = Image.open(io.BytesIO(content)).resize((TILE_SIZE, TILE_SIZE))
        if kind == "flat":
            pixels[:] = rng.integers(0, 256, 3)
        if kind in ("noisy", "repeated"):
            pixels += rng.normal(0, 2, pixels.shape)
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def time_images(title: str, images: Iterable[Image.Image]) -> None:
    contents = [encode_jpeg(image, 85) for image in images]
    run_check(title, ((f"{'ab'[n % 2]}/{n}.jpg", x) for n, x in enumerate(contents)))
    fingerprints = np.array(
        [compute_fingerprint(Image.open(io.BytesIO(x))) for x in contents], FINGERPRINT_DTYPE
    )
    checksums, start = np.array(list(map(hash, contents))), time.process_time()
    compute_duplicate_ids(fingerprints, checksums)
    print(f"{title}, the search alone: {time.process_time() - start:.2f} CPU s")


def main(options: argparse.Namespace) -> None:
    originals = {Path(x.path).stem: x.read() for x in filter_images(list_files(options.images))}
    contents, rng = list(originals.values()), np.random.default_rng(options.seed)
    if options.crops:
        time_images("Crops", generate_crops(contents, options.crops, rng))
    elif options.tiles:
        for kind in ("distinct", "identical", "flat", "noisy", "repeated"):
            time_images(f"Tiles ({kind})", generate_tiles(kind, contents, options.tiles, rng))
    else:
        plant_duplicates(originals, options.table, options.edit, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--edit", nargs="+", choices=EDITS, default=["none"])
    parser.add_argument("--crops", type=int, default=0)
    parser.add_argument("--tiles", type=int, default=0)
    parser.add_argument("--seed", type=int, default=1)
    main(parser.parse_args())

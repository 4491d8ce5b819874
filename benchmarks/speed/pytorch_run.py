"""A whole run in PyTorch: epochs with validation, the best model, and its test predictions.

`eager` decodes and augments with Pillow in every epoch. `optimized` decodes once into a cache, and
keeps and augments the images on the device. The last epoch's seconds go to standard output.
"""

import csv
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from benchmarks.speed.pytorch_tasks import DEVICE, ImageDataset, compile_model, load_network
from benchmarks.speed.workload import BATCH_SIZE, Workload

Batches = Callable[[], Iterable[Any]]


def create_pillow_loader(images: ImageDataset, size: int, is_training: bool) -> Batches:
    if not is_training:
        steps = [transforms.Resize((size, size)), transforms.ToTensor()]
        images.augment = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.5] * 3)])
    worker_count = min(len(os.sched_getaffinity(0)), 4)
    return lambda: torch.utils.data.DataLoader(
        images,
        BATCH_SIZE,
        shuffle=is_training,
        num_workers=worker_count,
        pin_memory=DEVICE == "cuda",
    )


def create_device_loader(
    images: ImageDataset, size: int, is_training: bool, cache: Path
) -> Batches:
    stored_size = size * 8 // 7 if is_training else size

    def decode(path: Path) -> np.ndarray:
        return np.asarray(
            Image.open(path).convert("RGB").resize((stored_size,) * 2, reducing_gap=2)
        )

    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
            np.save(cache, np.stack(list(executor.map(decode, images.paths))))
    pixels = torch.from_numpy(np.load(cache)).to(DEVICE).permute(0, 3, 1, 2)
    labels = torch.tensor(images.labels, device=DEVICE)

    def iterate() -> Iterator[Any]:
        order = (torch.randperm if is_training else torch.arange)(len(labels), device=DEVICE)
        # Full batches only, since another shape would compile again.
        padded = order[
            torch.arange(-(-len(order) // BATCH_SIZE) * BATCH_SIZE, device=DEVICE) % len(order)
        ]
        for indices in padded.split(BATCH_SIZE):
            batch = pixels[indices] / 127.5 - 1
            yield augment_batch(batch, size) if is_training else batch, labels[indices]

    return iterate


def augment_batch(images: Any, size: int) -> Any:
    """Random crops, flips, brightness and contrast, with parameters for each image."""
    scale, shift, sign, jitter = 2 * torch.rand(4, len(images), 2, device=DEVICE) - 1
    scale = 0.92 + 0.08 * scale
    affine = torch.cat([(scale * sign.sign()).diag_embed(), (shift * (1 - scale))[..., None]], 2)
    grid = functional.affine_grid(affine, [len(images), 3, size, size], align_corners=False)
    contrast, brightness = 0.1 * jitter.T[..., None, None, None]
    return functional.grid_sample(images, grid, align_corners=False) * (1 + contrast) + brightness


def train_and_test(workload: Workload, data: Path, splits: Path, epochs: int) -> float:
    is_optimized = workload.implementation == "optimized"
    rows = list(csv.DictReader(splits.read_text("utf-8").splitlines()))
    classes, loaders = sorted({row["label"] for row in rows}), {}
    for split in ("train", "val", "test"):
        members = [row for row in rows if row["split"] == split]
        labels = [classes.index(row["label"]) for row in members]
        images = ImageDataset([data / row["path"] for row in members], labels, workload.image_size)
        cache = Path(workload.directory, "decoded", f"{split}.npy")
        loaders[split] = (
            create_device_loader(images, workload.image_size, split == "train", cache)
            if is_optimized
            else create_pillow_loader(images, workload.image_size, split == "train")
        )

    model = load_network(workload)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=is_optimized or None)
    forward = compile_model(model) if is_optimized else model
    autocast = torch.autocast(
        DEVICE, torch.bfloat16, enabled=is_optimized and workload.has_bfloat16
    )

    def compute_loss(network: Any, images: Any, labels: Any) -> Any:
        with autocast:
            logits = network(images.to(DEVICE, non_blocking=True))
            return functional.cross_entropy(logits, labels.to(DEVICE, non_blocking=True))

    @torch.no_grad()
    def evaluate(split: str) -> float:
        """In eager mode: so few batches would not repay their compilation."""
        model.eval()
        return torch.stack([compute_loss(model, *x) for x in loaders[split]()]).mean().item()

    best_loss, best_weights, model_path = float("inf"), {}, Path(workload.directory, "best.pth")
    for _ in range(epochs):
        start = time.perf_counter()
        model.train()
        for batch in loaders["train"]():
            optimizer.zero_grad()
            compute_loss(forward, *batch).backward()
            optimizer.step()
        improved = (loss := evaluate("val")) < best_loss
        seconds = time.perf_counter() - start
        if improved:
            best_loss, best_weights = loss, {k: x.clone() for k, x in model.state_dict().items()}
    torch.save(best_weights, model_path)
    model.load_state_dict(best_weights)
    evaluate("test")
    return seconds


if __name__ == "__main__":
    workload, data_directory, splits_path, epoch_count = sys.argv[1:]
    paths = Path(data_directory), Path(splits_path)
    print(train_and_test(Workload(**json.loads(workload)), *paths, int(epoch_count)))

"""The PyTorch baselines: `eager`, as in the reference implementation, and `optimized`."""

import json
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from benchmarks.speed.workload import BATCH_SIZE, CLASS_COUNT, Task, Workload, serve_tasks
from weights_conversion import torch_twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU, `reduce-overhead` replays CUDA graphs.
compile_model = partial(
    torch.compile, dynamic=False, mode="reduce-overhead" if DEVICE == "cuda" else None
)


class ImageDataset(torch.utils.data.Dataset):
    """Decodes and augments with Pillow in every epoch."""

    def __init__(self, paths: Sequence[Path], labels: Sequence[int], size: int) -> None:
        self.paths, self.labels = paths, labels
        self.augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(size, scale=(0.7, 1.0)),
                transforms.RandomHorizontalFlip(),
                transforms.RandomVerticalFlip(),
                transforms.RandomRotation(20),
                transforms.ColorJitter(0.2, 0.2, 0.2, 0.05),
                transforms.ToTensor(),
                transforms.Normalize([0.5] * 3, [0.5] * 3),
                transforms.RandomErasing(0.25, (0.02, 0.2), value="random"),
            ]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.augment(Image.open(self.paths[index]).convert("RGB")), self.labels[index]


def load_network(workload: Workload) -> Any:
    if workload.twin_arguments:
        model = torch_twin.TorchBIACNet(**json.loads(workload.twin_arguments)).eval().to(DEVICE)
    else:
        model = torch_twin.load(Path(workload.directory, "model.pth")).to(DEVICE)
    if workload.implementation == "eager":
        return model
    torch.backends.cudnn.benchmark = True
    return model.to(memory_format=torch.channels_last)


def create_training_tasks(workload: Workload) -> dict[str, Task]:
    is_optimized, model = workload.implementation == "optimized", load_network(workload).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=is_optimized or None)
    forward = compile_model(model) if is_optimized else model
    core_count = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        ImageDataset(
            workload.list_images(),
            [index % CLASS_COUNT for index in range(len(workload.list_images()))],
            workload.image_size,
        ),
        workload.batch_size,
        shuffle=True,
        num_workers=core_count if is_optimized else min(core_count, 4),
        persistent_workers=is_optimized,
        pin_memory=DEVICE == "cuda",
    )

    def train(batches: Iterable[Any]) -> None:
        for images, labels in batches:
            optimizer.zero_grad()
            with torch.autocast(
                DEVICE, torch.bfloat16, enabled=is_optimized and workload.has_bfloat16
            ):
                logits = forward(images.to(DEVICE, non_blocking=True))
                loss = functional.cross_entropy(logits, labels.to(DEVICE, non_blocking=True))
            loss.backward()
            optimizer.step()
        loss.item()

    first_batch = [tensor.to(DEVICE) for tensor in next(iter(loader))]
    if is_optimized and DEVICE == "cuda":
        train([first_batch] * 3)  # The graphs are recorded only after warm-up steps.
    return {
        "step": partial(train, [first_batch] * workload.step_count),
        "epoch": partial(train, loader),
    }


def create_inference_tasks(workload: Workload) -> dict[str, Task]:
    is_optimized, model = workload.implementation == "optimized", load_network(workload)
    dtype = torch.bfloat16 if is_optimized and workload.has_bfloat16 else torch.float32
    model, pixels = (
        model.to(dtype),
        torch.from_numpy(workload.generate_pixels(BATCH_SIZE)).permute(0, 3, 1, 2),
    )
    compute_fused_map = (
        compile_model(model.forward_features) if is_optimized else model.forward_features
    )

    def normalize(pixels: Any) -> Any:
        return (pixels.to(DEVICE).to(dtype) / 127.5 - 1).contiguous()

    @torch.no_grad()
    def predict(count: int) -> Any:
        return model.forward_head(compute_fused_map(normalize(pixels[:count]))).softmax(1).cpu()

    def compute_heatmaps(fused: Any) -> Any:
        fused.retain_grad()
        model.zero_grad()
        model.forward_head(fused).amax(1).sum().backward()
        cams = (fused.grad.mean((2, 3), keepdim=True) * fused).sum(1, keepdim=True).relu()
        return functional.interpolate(
            cams.detach().float(), workload.image_size, mode="bilinear"
        ).cpu()

    def explain() -> Any:
        """Eager: one image at a time, with a backward pass through the whole network."""
        if not is_optimized:
            return [compute_heatmaps(compute_fused_map(normalize(image[None]))) for image in pixels]
        with torch.no_grad():
            fused = compute_fused_map(normalize(pixels))
        return compute_heatmaps(fused.requires_grad_())

    return {
        "predict 1": partial(predict, 1),
        "predict 32": partial(predict, 32),
        "explain": explain,
    }


if __name__ == "__main__":
    serve_tasks(
        {"training": create_training_tasks, "inference": create_inference_tasks},
        lambda: torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0,
    )

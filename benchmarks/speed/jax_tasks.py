"""The biacnet-jax implementation, through the code that the commands run."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import biacnet_jax as biacnet
from benchmarks.speed.profile import print_profile
from benchmarks.speed.workload import BATCH_SIZE, CLASS_COUNT, Task, Workload, serve_tasks
from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.batches import Batch
from biacnet_jax.data.cache import cache_images
from biacnet_jax.data.listing import find_images
from biacnet_jax.data.loaders import BatchLoader
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.memory import has_device_capacity
from biacnet_jax.training.schedule import Phase, Schedule
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.utils.files import get_cache_directory


def create_training_tasks(workload: Workload) -> dict[str, Task]:
    metadata, weights = read_model(Path(workload.directory, "model"))
    # As in the baselines: the paper's augmentation, no stochastic depth, and the full image size.
    config = biacnet.Config(augment=biacnet.load_config("paper/kvasir").augment)
    config = config.override({"train.stochastic_depth": 0, "train.small_steps": 0})
    config = config.override({"train.batch_size": workload.batch_size})
    files = find_images(workload.list_images())
    resolved = resolve_config(config, precision=devices.resolve_precision("auto"))
    builder = TrainStepBuilder(resolved, metadata)
    phase, mesh = Phase(workload.image_size, is_frozen=False), builder.mesh
    state = mesh.replicate(builder.create_state(mesh.replicate(weights), phase))
    del weights
    run_steps = builder.bind_constants(builder.lower_steps(phase).compile())
    class_weights = mesh.replicate(np.ones(CLASS_COUNT, np.float32))
    stack_size = builder.steps_per_dispatch
    learning_rates = np.full(stack_size, 1e-5, np.float32)
    cache, _ = cache_images(files, "benchmark", metadata.preprocessing)
    indices = np.arange(len(files), dtype=np.int32)
    schedule = Schedule(resolved.train, workload.image_size, len(indices))
    dispatches = schedule.split_into_dispatches(0, stack_size)
    source = Batch(cache.train_images, cache.original_shapes, indices % CLASS_COUNT)
    loader = BatchLoader(
        source, indices, resolved.train, mesh, dispatches, stack_size, strata=source.labels
    )
    is_resident = has_device_capacity(loader.byte_count, [])
    stacks = zip(
        dispatches,
        loader.load_from_device() if is_resident else loader.stream_from_cache(),
        strict=True,
    )

    def run_dispatch(stack: Batch, step_count: int) -> None:
        nonlocal state
        state, losses = run_steps(state, stack, learning_rates, np.int32(step_count), class_weights)
        np.asarray(losses)

    def run_repeated_steps(stack: Batch) -> None:
        for start in range(0, workload.step_count, stack_size):
            run_dispatch(stack, min(stack_size, workload.step_count - start))

    def run_epoch() -> None:
        for steps, stack in stacks:
            run_dispatch(stack, len(steps))
            if steps.stop % schedule.steps_per_epoch == 0:
                return

    def decode_into_empty_cache() -> None:
        with (
            tempfile.TemporaryDirectory(dir=get_cache_directory("")) as directory,
            mock.patch.dict(os.environ, BIACNET_CACHE=directory),
        ):
            cache_images(files, "benchmark", metadata.preprocessing)

    run_step_task = partial(run_repeated_steps, next(loader.stream_from_cache()))
    return {
        "step": run_step_task,
        "profile": partial(
            print_profile, run_step_task, f"{workload.backbone}, step", workload.step_count
        ),
        "epoch": run_epoch,
        "decode": decode_into_empty_cache,
    }


def create_inference_tasks(workload: Workload) -> dict[str, Task]:
    classifier = biacnet.load(Path(workload.directory, "model"), workload.implementation)
    pixels = workload.generate_pixels(BATCH_SIZE)
    predict_batch = partial(classifier.predict, pixels)
    return {
        "predict 1": lambda: classifier.predict(pixels[:1]),
        "predict 32": predict_batch,
        "profile": partial(print_profile, predict_batch, f"{workload.backbone}, predict 32"),
        "explain": lambda: classifier.explain(pixels, layer="fused").heat_maps,
        "explain attention": lambda: classifier.explain(pixels).heat_maps,
    }


if __name__ == "__main__":
    biacnet.configure_runtime()
    serve_tasks(
        {"training": create_training_tasks, "inference": create_inference_tasks},
        lambda: (devices.get_device().memory_stats() or {}).get("peak_bytes_in_use", 0),
    )

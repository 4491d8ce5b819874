"""The overhead of the training loop, with the real state. It needs neither a GPU nor PyTorch.

`python -m benchmarks.speed.loop` runs it for ViT-B/16.
"""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import biacnet_jax as biacnet
from benchmarks.speed.workload import CLASS_COUNT, KVASIR_SIZES, write_class_directories
from biacnet_jax.inference import classifier
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.training.step_builder import RunSteps, TrainStepBuilder
from biacnet_jax.training.train_state import TrainingProgress, TrainState
from biacnet_jax.training.trainer import Trainer

SIMULATED_STEP_SECONDS = 0.012
EPOCHS = 20


@dataclass
class Timings:
    step_seconds: float = 0
    dispatch_starts: list[float] = field(default_factory=list)
    loop_end: float = 0
    write_end: float = 0

    def format_row(self, title: str) -> str:
        loop, total = (end - self.dispatch_starts[0] for end in (self.loop_end, self.write_end))
        cells = (
            f"{self.step_seconds / EPOCHS:.3f}",
            f"{loop / EPOCHS:.3f}",
            f"{loop / self.step_seconds:.2f}×",
            f"{1 - self.step_seconds / loop:.1%}",
            f"{total - loop:.1f}",
        )
        return " | ".join(("", title, *cells, ""))


def time_loop(backbone: str, image_size: int) -> None:
    """From the first step to the end of the last epoch, without compilation."""
    print(f"\nThe loop for {backbone}, in seconds, as the mean of {EPOCHS} epochs\n")
    print(" | Steps of an epoch | Steps | Epoch | Ratio | Outside the steps | Final writes |")
    print(" | ---" * 6, "|")
    with _simulate_accelerator():
        timings = _train(backbone, image_size, len(KVASIR_SIZES))
    print(timings.format_row("88 simulated, of 12 ms"), flush=True)
    print(_train(backbone, 32, image_count=88).format_row("2 real, at 32 px"), flush=True)


@contextmanager
def _simulate_accelerator() -> Iterator[None]:
    """Steps sleep, and validation returns zeros. Each epoch is the best so far: the worst case."""

    def sleep(state: TrainState, _: Any, rates: np.ndarray, step_count: int, __: Any) -> Any:
        time.sleep(SIMULATED_STEP_SECONDS * step_count)
        return state._replace(step=jax.device_put(np.asarray(state.step) + step_count)), 0 * rates

    def return_zeros(_: Any, pixels: jax.Array, *__: Any) -> np.ndarray:
        return np.zeros((len(pixels), CLASS_COUNT), np.float32)

    compiled = Future[None]()
    compiled.set_result(None)
    with ExitStack() as stack:
        for owner, name, value in (
            (BackgroundCompiler, "compile", lambda *_: compiled),
            (TrainStepBuilder, "bind_constants", lambda *_: sleep),
            (TrainStepBuilder, "steps_per_dispatch", 16),
            (classifier, "compute_batch_logits", return_zeros),
            (TrainingProgress, "best_epoch", property(lambda progress: len(progress.history))),
        ):
            stack.enter_context(patch.object(owner, name, value))
        yield


def _train(backbone: str, image_size: int, image_count: int) -> Timings:
    timings, bind, run = Timings(), TrainStepBuilder.bind_constants, Trainer.run_training

    def bind_timed(builder: TrainStepBuilder, program: jax.stages.Compiled) -> RunSteps:
        run_steps = bind(builder, program)

        def run_timed(*arguments: Any) -> Any:
            timings.dispatch_starts.append(time.perf_counter())
            result = jax.block_until_ready(run_steps(*arguments))
            timings.step_seconds += time.perf_counter() - timings.dispatch_starts[-1]
            return result

        return run_timed

    def run_timed(loop: Trainer) -> Any:
        loop.programs.wait_for_test()
        best_weights = run(loop)
        timings.loop_end = time.perf_counter()
        loop.writer.wait_for_all()
        timings.write_end = time.perf_counter()
        return best_weights

    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", BIACNET_CACHE=f"{directory}/cache"))
        stack.enter_context(patch.object(TrainStepBuilder, "bind_constants", bind_timed))
        stack.enter_context(patch.object(Trainer, "run_training", run_timed))
        write_class_directories(Path(directory, "data"), [(80, 64)] * image_count)
        settings = {"model.backbone": backbone, "model.image_size": image_size}
        settings |= {"model.pretrained": False, "data.path": f"{directory}/data"}
        config = biacnet.Config().override(settings | {"train.epochs": EPOCHS, "explain.images": 0})
        biacnet.train(config, Path(directory, "run"))
    return timings


if __name__ == "__main__":
    biacnet.configure_runtime()
    print(devices.get_device_name())
    time_loop("vit_base_patch16_224", 224)

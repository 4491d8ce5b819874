"""The compiled programs of a run, and the order in which they compile."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from jax.stages import Compiled

from biacnet_jax.config import ExplainConfig
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.inference.programs import lower_logits, lower_saliency_maps
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.frozen_features import lower_feature_logits
from biacnet_jax.training.schedule import Phase
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.validation import get_max_validation_batch_size

logger = logging.getLogger(__name__)

_Request = tuple[Any, ...]
"""The arguments of `BackgroundCompiler.compile`."""


class RunPrograms:
    """Starts compiling the first step on construction.

    On an accelerator, the other programs compile during training. On a CPU that would only slow the
    steps and distort `images_per_second`, so they compile together when one is first needed.
    """

    def __init__(
        self,
        compiler: BackgroundCompiler,
        dataset: SplitDataset,
        step_builder: TrainStepBuilder,
        phases: Sequence[Phase],
        explain: ExplainConfig,
    ) -> None:
        metadata, precision = step_builder.metadata, step_builder.config.train.precision
        self._compiler = compiler
        self._steps: dict[Phase, _Request] = {
            phase: (TrainStepBuilder.lower_steps, step_builder, phase) for phase in phases
        }
        self._validation: _Request
        self._final: list[_Request]
        if (trainable_blocks := step_builder.config.train.trainable_blocks) is None:
            max_size = get_max_validation_batch_size(dataset, metadata)
            self._validation = (lower_logits, metadata, precision, max_size)
            self._final = [(lower_logits, metadata, "float32", None)]
        else:  # The frozen layers compile on their first use, which a full cache never makes.
            request = (lower_feature_logits, metadata.architecture, trainable_blocks)
            self._validation, self._final = (*request, precision), [(*request, "float32")]
        if explain.images:
            method = SaliencyMethod.from_config(explain, metadata.architecture)
            self._final.append((lower_saliency_maps, metadata, method))
        self._requests = [*self._steps.values(), self._validation, *self._final]
        self._compiler.compile(*self._requests[0])

    def start_prefetching(self) -> None:
        """Starts the other programs. Call it after decoding, since tracing holds the GIL."""
        if not devices.is_cpu():
            self._compile_all()

    def get_step(self, phase: Phase) -> Compiled:
        """Blocks until the step of `phase` is compiled."""
        if not self._compiler.compile(*self._steps[phase]).done():
            logger.info(
                f"Compiling the training step for {phase.image_size} px; "
                "the first time, this can take a minute"
            )
        start_time = time.monotonic()
        program = self._wait_for_program(self._steps[phase])
        logger.debug(f"Waited {time.monotonic() - start_time:.1f} s for the step of {phase}")
        return program

    def wait_for_validation(self) -> None:
        """Blocks until a `Classifier` finds the validation program in JAX's cache."""
        self._wait_for_program(self._validation)

    def wait_for_test(self) -> None:
        """Blocks until the programs for the test predictions and the heatmaps are cached."""
        for request in self._final:
            self._wait_for_program(request)

    def _wait_for_program(self, request: _Request) -> Compiled:
        if devices.is_cpu() and request != self._requests[0]:
            wait(self._compile_all())
        return self._compiler.compile(*request).result()

    def _compile_all(self) -> list[Future[Compiled]]:
        return [self._compiler.compile(*request) for request in self._requests]

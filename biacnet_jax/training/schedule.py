"""The learning rate, image size and frozen layers of each step.

They are computed on the host, so that no compiled program depends on the length of the run.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from biacnet_jax.config.resolved import ResolvedTrainConfig


class Phase(NamedTuple):
    """The steps of a phase share one compiled program."""

    image_size: int
    is_frozen: bool
    """Whether no layer of the backbone trains."""


@dataclass(frozen=True)
class Schedule:
    config: ResolvedTrainConfig
    image_size: int
    image_count: int
    """The size of the training split."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.image_count // self.config.batch_size)

    @property
    def step_count(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def resize_step(self) -> int:
        """The step at which progressive resizing switches to the full image size."""
        return round(self.config.small_steps * self.config.epochs * self.steps_per_epoch)

    def get_learning_rates(self, steps: Int[np.ndarray, " S"]) -> Float[np.ndarray, " S"]:
        """Returns the rates of linear warmup, followed by cosine or step decay."""
        config = self.config
        warmup_steps = int(config.warmup * self.step_count)
        if config.schedule == "cosine":
            fraction = np.clip((steps - warmup_steps) / (self.step_count - warmup_steps), 0, 1)
            decay = (1 + np.cos(np.pi * fraction)) / 2
        else:
            decay = config.step_factor ** (steps // (config.step_epochs * self.steps_per_epoch))
        rates = config.learning_rate * decay * np.minimum((steps + 1) / (warmup_steps + 1), 1)
        return rates.astype(np.float32)

    def get_phase(self, step: int) -> Phase:
        initial_size = self.config.initial_image_size or self.image_size
        return Phase(
            initial_size if step < self.resize_step else self.image_size,
            is_frozen=self.config.trainable_blocks == 0
            or step < self.config.freeze_epochs * self.steps_per_epoch,
        )

    def get_phases(self, first_step: int) -> list[Phase]:
        """Returns the distinct phases from `first_step` to the end, in order."""
        return list(dict.fromkeys(map(self.get_phase, self._get_boundaries(first_step)[:-1])))

    def split_into_dispatches(self, first_step: int, max_length: int) -> list[range]:
        """Returns the remaining steps, in ranges that lie within one epoch and one phase."""
        return [
            range(start, min(start + max_length, stop))
            for first, stop in pairwise(self._get_boundaries(first_step))
            for start in range(first, stop, max_length)
        ]

    def _get_boundaries(self, first_step: int) -> list[int]:
        boundaries = {self.resize_step, *range(0, self.step_count + 1, self.steps_per_epoch)}
        return [first_step, *sorted(step for step in boundaries if step > first_step)]

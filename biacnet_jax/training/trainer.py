"""The training loop: dispatches of several steps, validation, and the decisions to save."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NoReturn

import numpy as np

from biacnet_jax.data.batches import Batch, FeatureBatch
from biacnet_jax.data.loaders import BatchLoader
from biacnet_jax.errors import Interrupted, UserError
from biacnet_jax.models.weights import Weights, copy_to_device
from biacnet_jax.runtime import distributed
from biacnet_jax.runtime.memory import has_device_capacity, trim_heap
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.frozen_features import create_frozen_features
from biacnet_jax.training.frozen_summary import log_frozen_layers
from biacnet_jax.training.programs import RunPrograms
from biacnet_jax.training.schedule import Phase, Schedule
from biacnet_jax.training.signals import allow_interrupt, get_pending_signal
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.train_state import Checkpoint, TrainingProgress
from biacnet_jax.training.validation import Validator
from biacnet_jax.training.writer import RunWriter
from biacnet_jax.utils.console import create_progress_bar, exclude_elapsed_time

logger = logging.getLogger(__name__)

_Batches = Iterator[Batch | FeatureBatch]


class Trainer:
    """Continues a run from `checkpoint`, which may be the initial state, to its last epoch."""

    def __init__(
        self,
        dataset: SplitDataset,
        step_builder: TrainStepBuilder,
        schedule: Schedule,
        checkpoint: Checkpoint,
        programs: RunPrograms,
        writer: RunWriter,
    ) -> None:
        self.dataset, self.step_builder, self.schedule = dataset, step_builder, schedule
        self.programs, self.writer, self.mesh = programs, writer, step_builder.mesh
        self.config, self.task = step_builder.config.train, step_builder.metadata.task
        state, self.progress, best_weights = checkpoint
        self.state, self.best_weights = self.mesh.replicate((state, best_weights))
        self.features = create_frozen_features(
            dataset, step_builder.metadata, step_builder.config, self.state.frozen_weights
        )
        self.step = self.checkpoint_step = int(state.step)
        self.phase: Phase | None = None
        self.is_model_stale = self.best_weights is not None
        self.last_check_time, self.max_check_interval = time.monotonic(), 0.0

    def run_training(self) -> Weights:
        """Trains until the last epoch, and returns the best weights. Writes may be pending."""
        if self.progress.history:  # A killed run may have files that are newer than its checkpoint.
            self.writer.write_history(self.progress.history)
            self._write_model()
        try:
            if self.step < self.schedule.step_count:
                self._train_epochs()
        finally:  # Also after an error, so that the best model is not lost.
            self._write_model()
        self._write_checkpoint(is_final=True)
        assert self.best_weights is not None
        return self.best_weights

    def _train_epochs(self) -> None:
        builder, schedule = self.step_builder, self.schedule
        dispatches = schedule.split_into_dispatches(self.step, builder.steps_per_dispatch)
        loader = self._create_loader(dispatches)
        self._prepare_frozen_features(loader)
        is_resident = not builder.config.view_count and self._can_keep_images_on_device(loader)
        batches = self._load_batches(loader, is_resident)
        logger.debug(
            f"The inputs are {'resident on the device' if is_resident else 'streamed from disk'}, "
            f"and a dispatch has up to {builder.steps_per_dispatch} steps"
        )
        validator = Validator(
            self.dataset, builder.metadata, self.config.precision, is_resident, self.features
        )
        train_targets = self.dataset.targets[loader.train_indices]
        self.class_weights = self.mesh.replicate(
            self.task.compute_class_weights(train_targets, self.config.class_weight_power)
        )

        self._enter_phase()
        self.last_check_time = time.monotonic()
        for _, ranges in groupby(dispatches, lambda steps: steps.start // schedule.steps_per_epoch):
            self._train_epoch(list(ranges), batches)
            self._validate_epoch(validator)
            self._save_if_due(is_epoch_end=True)

    def _create_loader(self, dispatches: list[range]) -> BatchLoader:
        builder, cache, targets = self.step_builder, self.dataset.cache, self.dataset.targets
        pixels = cache.train_images if builder.config.augment.enabled else cache.eval_images
        return BatchLoader(
            source=Batch(pixels, cache.original_shapes, targets),
            strata=self.task.get_strata(targets),
            train_indices=self.dataset.get_indices("train"),
            config=self.config,
            mesh=self.mesh,
            dispatches=dispatches,
            stack_size=builder.steps_per_dispatch,
        )

    def _prepare_frozen_features(self, loader: BatchLoader) -> None:
        if self.features:
            log_frozen_layers(self.step_builder)
            view_count = self.step_builder.config.view_count
            with allow_interrupt():
                self.features.fill_cache(loader.list_views(view_count) if view_count else ())

    def _load_batches(self, loader: BatchLoader, is_resident: bool) -> _Batches:
        if self.features and (view_count := self.step_builder.config.view_count):
            return loader.stream_features(view_count, self.features.train_source.read_features)
        return loader.load_from_device() if is_resident else loader.stream_from_cache()

    def _can_keep_images_on_device(self, loader: BatchLoader) -> bool:
        """Returns whether the training and validation images fit beside every step, everywhere."""
        programs = map(self.programs.get_step, self.schedule.get_phases(self.step))
        image_bytes = self.dataset.cache.eval_images[0].nbytes
        byte_count = loader.byte_count + len(self.dataset.get_indices("val")) * image_bytes
        with allow_interrupt():  # It may wait for every step to compile.
            has_capacity = has_device_capacity(byte_count, programs)
        return not distributed.all_reduce_any(not has_capacity)[0]

    def _enter_phase(self) -> None:
        """Waits for the next step's program, if the image size or the trained layers change."""
        if (phase := self.schedule.get_phase(self.step)) == self.phase:
            return
        try:
            with allow_interrupt():
                self.run_steps = self.step_builder.bind_constants(self.programs.get_step(phase))
        except Interrupted as interrupt:
            self._save_and_stop(interrupt.signal_number)
        self.phase = phase
        self.state = self.step_builder.unfreeze_backbone_if_due(self.state, phase)
        self.state = self.mesh.replicate(self.state)
        trim_heap()

    def _train_epoch(self, dispatches: list[range], batches: _Batches) -> None:
        batch_size, losses = self.config.batch_size, self.progress.epoch_losses
        title = f"Epoch {len(self.progress.history) + 1}/{self.config.epochs}"
        total = self.schedule.steps_per_epoch * batch_size
        with create_progress_bar(title, total=total, initial=len(losses) * batch_size) as bar:
            for steps in dispatches:
                pause_start = time.monotonic()
                self._enter_phase()
                exclude_elapsed_time(bar, time.monotonic() - pause_start)
                self._dispatch_steps(steps, batches)
                bar.set_postfix_str(f"loss {np.mean(losses):.3f}", refresh=False)
                bar.update(len(steps) * batch_size)
                if steps is not dispatches[-1]:
                    self._save_if_due(is_epoch_end=False)

    def _dispatch_steps(self, steps: range, batches: _Batches) -> None:
        start_time = time.monotonic()
        padded_steps = steps.start + np.arange(self.step_builder.steps_per_dispatch)
        learning_rates = self.schedule.get_learning_rates(padded_steps)
        self.state, losses = self.run_steps(
            self.state, next(batches), learning_rates, np.int32(len(steps)), self.class_weights
        )
        for loss in np.asarray(losses)[: len(steps)].tolist():
            self._check_loss_finite(loss, "training")
            self.progress.epoch_losses.append(loss)
        self.progress.epoch_seconds += time.monotonic() - start_time
        self.step = steps.stop

    def _validate_epoch(self, validator: Validator) -> None:
        """Appends a row to the history, and keeps the weights if they are the best so far."""
        self.programs.wait_for_validation()
        progress, metrics = self.progress, validator.compute_metrics(self.state.weights)
        self._check_loss_finite(metrics["val_loss"], "validation")
        image_count = len(progress.epoch_losses) * self.config.batch_size
        row = {
            "epoch": len(progress.history) + 1,
            "train_loss": float(np.mean(progress.epoch_losses)),
            **metrics,
            "images_per_second": image_count / progress.epoch_seconds,
        }
        self.progress = TrainingProgress(progress.selection_metric, [*progress.history, row])
        if self.progress.is_at_best_epoch():
            self.best_weights = None  # Frees the old copy. The next step overwrites the state.
            state, sharding = self.state, self.mesh.replicated_sharding
            trained_weights = copy_to_device(state.trained_weights, sharding)
            self.best_weights = state.frozen_weights | trained_weights
            self.is_model_stale = True
        self.writer.write_history(self.progress.history)
        self._log_epoch(row)

    def _log_epoch(self, row: dict[str, Any]) -> None:
        value = row[f"val_{self.task.selection_metric}"]
        logger.info(
            f"Epoch {row['epoch']}/{self.config.epochs}: loss {row['train_loss']:.3f}, "
            f"val accuracy {row['val_accuracy']:.3f}, {self.task.selection_metric_title} "
            f"{'undefined' if value is None else f'{value:.3f}'}"
            f"{' (best)' if self.progress.is_at_best_epoch() else ''}, "
            f"{row['images_per_second']:.1f} images/s"
        )

    def _save_if_due(self, is_epoch_end: bool) -> None:
        """Saves by `checkpoint_minutes`, on a signal, and between epochs if the budget allows."""
        writer, now = self.writer, time.monotonic()
        writer.raise_failures()
        self.max_check_interval = max(self.max_check_interval, now - self.last_check_time)
        budget, is_idle = writer.checkpoint_budget, writer.is_idle()
        # The next check may be too late for its checkpoint to be on disk within the limit. The
        # margin is bounded, or one long pause would cause a checkpoint after every dispatch.
        limit = 60 * self.config.checkpoint_minutes
        margin = min(self.max_check_interval + budget.duration, limit / 2)
        is_due = budget.elapsed + margin >= limit
        is_due |= is_epoch_end and is_idle and budget.is_available()
        is_due, is_stopping = distributed.all_reduce_any(
            is_due and distributed.is_primary_process(), bool(get_pending_signal())
        )
        if is_stopping:
            self._save_and_stop(get_pending_signal() or signal.SIGTERM)
        if is_due and self.step < self.schedule.step_count:
            self._save_state()
        elif is_idle and writer.model_budget.is_available():
            self._write_model()
        self.last_check_time = time.monotonic()

    def _save_and_stop(self, signal_number: int) -> NoReturn:
        self._save_state()
        self.writer.wait_for_all()
        message = f"Stopped after step {self.step}. The same command resumes."
        raise Interrupted(message, signal_number)

    def _save_state(self) -> None:
        self.writer.wait_for_all()  # At most one snapshot is in memory.
        self._write_model()
        self._write_checkpoint()

    def _write_model(self) -> None:
        if self.is_model_stale and self.best_weights is not None:
            self.writer.write_model(self.best_weights)
            self.is_model_stale = False

    def _write_checkpoint(self, is_final: bool = False) -> None:
        if self.step > self.checkpoint_step:
            progress = replace(self.progress, epoch_losses=list(self.progress.epoch_losses))
            checkpoint = Checkpoint(self.state, progress, self.best_weights)
            self.writer.write_checkpoint(checkpoint, is_final)
            self.checkpoint_step = self.step

    def _check_loss_finite(self, loss: float | None, split_name: str) -> None:
        if loss is None or not math.isfinite(loss):
            raise UserError(
                f"The {split_name} loss is not finite in epoch {len(self.progress.history) + 1}. "
                "The last good checkpoint and the best model so far, if any, are intact. Lower "
                "train.learning_rate or set train.precision=float32, and pass a new --out."
            )

"""Prepares a new or a resumed run: its dataset, its resolved config, its programs and its state."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_config import StoredSettings
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config
from biacnet_jax.config.resolved import ResolvedConfig, resolve_config
from biacnet_jax.data.decoding.images import try_read_image
from biacnet_jax.data.examples import Example
from biacnet_jax.data.image_metadata import (
    DecodedImage,
    is_radiograph_data,
    read_image_with_metadata,
)
from biacnet_jax.data.sources import load_examples
from biacnet_jax.data.summary import log_dataset_summary
from biacnet_jax.inference.evaluation_data import load_run_examples
from biacnet_jax.interop.convert import Arrays
from biacnet_jax.interop.pretrained import load_pretrained_weights, validate_backbone
from biacnet_jax.models.flops import count_parameters
from biacnet_jax.models.freezing import validate_trainable_blocks
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import get_abstract_state, initialize_weights
from biacnet_jax.runtime import distributed
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.tasks import create_task
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.programs import RunPrograms
from biacnet_jax.training.recorded_splits import restore_split, split_by_reference_groups
from biacnet_jax.training.schedule import Schedule
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.train_state import Checkpoint, TrainingProgress
from biacnet_jax.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

_PROBE_IMAGE_COUNT = 5
_NEUTRAL_LAYERS = {"classifier", "local_stream"}


class RunSetup(NamedTuple):
    dataset: SplitDataset
    step_builder: TrainStepBuilder
    schedule: Schedule
    checkpoint: Checkpoint
    programs: RunPrograms


def start_run(
    run: RunDirectory,
    config: Config,
    precision: str,
    compiler: BackgroundCompiler,
    split_reference: RunDirectory | None = None,
) -> RunSetup:
    """Prepares a new run, and writes its initial files."""
    validate_backbone(config.model)
    examples = load_examples(config.data)
    classes, metadata = create_task(example.label for example in examples).classes, None
    if len(classes) > 1:  # Splitting raises the error for a single class.
        metadata, pretrained = load_pretrained_weights(config, classes)
        validate_trainable_blocks(metadata.architecture, config.train.trainable_blocks)
        _compile_before_decoding(compiler, config, metadata, precision, examples)

    dataset = _decode_dataset(config, examples)
    if split_reference:
        dataset = split_by_reference_groups(dataset, split_reference)
    else:
        inherited_ranges = metadata.preprocessing.intensity_ranges if metadata else None
        dataset = dataset.split_and_scale(inherited_ranges or ())
    log_dataset_summary(dataset)
    if metadata is None or dataset.task.classes != classes:  # A class had no readable image.
        metadata, pretrained = load_pretrained_weights(config, dataset.task.classes)
    metadata = _fit_preprocessing(metadata, config, dataset)

    resolved = _resolve_defaults(config, metadata, precision, dataset.cache.metadata)
    builder, schedule = _create_step_builder(config, resolved, metadata, dataset)
    programs = RunPrograms(compiler, dataset, builder, schedule.get_phases(0), config.explain)

    new_layers = _find_new_layers(metadata, pretrained)
    settings = _to_stored_settings(resolved, schedule, dataset, new_layers, bool(split_reference))
    if distributed.is_primary_process():
        fingerprints = dataset.cache.metadata["fingerprint"]
        run.write_initial_files(config, metadata, settings, dataset.to_records(), fingerprints)
    if pretrained:
        logger.info(f"New layers: {', '.join(sorted(new_layers)) or 'none'}")
    if size := settings.initial_image_size:
        fraction = config.train.small_steps
        logger.info(f"Progressive resizing: the first {fraction:.0%} of the steps use {size} px")
    logger.info(f"Training in {run.path}")
    checkpoint = _create_initial_checkpoint(builder, schedule, pretrained)
    return RunSetup(dataset, builder, schedule, checkpoint, programs)


def resume_run(run: RunDirectory, config: Config, compiler: BackgroundCompiler) -> RunSetup | None:
    """Prepares a run that has progress. Returns None if it is finished."""
    metadata, dataset = run.read_model_metadata(), load_recorded_dataset(run, config)
    if run.is_finished():
        _report_finished_run(run)
        return None
    resolved = run.read_resolved_config(config)
    builder, schedule = _create_step_builder(config, resolved, metadata, dataset)
    if run.no_checkpoint_marker.exists() and not run.has_checkpoint():
        logger.info("No checkpoint had been written yet, so training restarts from epoch 1")
        _, pretrained = load_pretrained_weights(config, metadata.classes)
        checkpoint = _create_initial_checkpoint(builder, schedule, pretrained)
    else:
        from biacnet_jax.training.checkpoint_conversion import (
            restore_checkpoint,  # It imports Orbax.
        )

        checkpoint = restore_checkpoint(
            run,
            lambda step_count: builder.get_abstract_state(schedule.get_phase(step_count - 1)),
            metadata.task.selection_metric,
        )
    step = int(checkpoint.state.step)
    logger.info(f"Resuming {run.path} after step {step}")
    programs = RunPrograms(compiler, dataset, builder, schedule.get_phases(step), config.explain)
    return RunSetup(dataset, builder, schedule, checkpoint, programs)


def load_recorded_dataset(run: RunDirectory, config: Config) -> SplitDataset:
    """Returns the dataset with the split of `run`, and records its current path."""
    dataset = restore_split(_decode_dataset(config, load_run_examples(run, config.data)), run)
    if distributed.is_primary_process():
        run.update_data_paths(config.data)
    log_dataset_summary(dataset)
    return dataset


def _compile_before_decoding(
    compiler: BackgroundCompiler,
    config: Config,
    metadata: ModelMetadata,
    precision: str,
    examples: Sequence[Example],
) -> None:
    """Starts compiling the first step, assuming that a few files represent the dataset.

    If they do not, the run later requests another program, and this one is unused.
    """
    if config.data.statistics:
        return
    files = [example.file for example in examples[:: len(examples) // _PROBE_IMAGE_COUNT + 1]]
    read = partial(read_image_with_metadata, scaling=metadata.preprocessing.scaling, warn=False)
    results = map_in_threads(partial(try_read_image, read), files)
    image_metadata = np.array([x.metadata for x in results if isinstance(x, DecodedImage)])
    if not len(image_metadata) or (image_metadata["encoding"] != b"").any():
        return  # The step depends on intensity ranges, which are not fitted yet.
    resolved = _resolve_defaults(config, metadata, precision, image_metadata)
    phase = Schedule(resolved.train, metadata.architecture.image_size, len(examples)).get_phase(0)
    compiler.compile(TrainStepBuilder.lower_steps, TrainStepBuilder(resolved, metadata), phase)


def _decode_dataset(config: Config, examples: list[Example]) -> SplitDataset:
    dataset = SplitDataset.from_examples(config.data, examples, config.model.image_size)
    dataset.check_readable()
    return dataset


def _fit_preprocessing(
    metadata: ModelMetadata, config: Config, dataset: SplitDataset
) -> ModelMetadata:
    """Returns `metadata` with the intensity ranges and statistics of the training split."""
    ranges = dataset.preprocessing.intensity_ranges
    preprocessing = replace(metadata.preprocessing, intensity_ranges=ranges)
    if config.data.statistics:
        mean, std = dataset.compute_mean_and_std(config.data.statistics_images, config.train.seed)
        preprocessing = replace(preprocessing, mean=mean, std=std)
    return replace(metadata, preprocessing=preprocessing)


def _resolve_defaults(
    config: Config, metadata: ModelMetadata, precision: str, image_metadata: np.ndarray
) -> ResolvedConfig:
    backbone = get_backbone_config(metadata.architecture)
    return resolve_config(
        config,
        precision=precision,
        is_radiograph=is_radiograph_data(image_metadata),
        supports_drop_path=backbone.supports_drop_path,
        default_drop_path_rate=backbone.default_drop_path_rate,
        round_image_size=backbone.round_image_size,
    )


def _create_step_builder(
    config: Config, resolved: ResolvedConfig, metadata: ModelMetadata, dataset: SplitDataset
) -> tuple[TrainStepBuilder, Schedule]:
    if resolved.augment.preset == "radiograph" != config.augment.preset:
        logger.info("The images are DICOM or grayscale, so augment.preset is radiograph: no flips")
    architecture, train = metadata.architecture, resolved.train
    name = "backbone only" if architecture.is_backbone_only else f"{architecture.variant} variant"
    logger.info(
        f"Model: {name}, {architecture.image_size} px, "
        f"{count_parameters(architecture) / 1e6:.1f} M parameters, from {metadata.origin}"
    )
    logger.debug(
        f"Resolved augment.preset={resolved.augment.preset}, train.balance={train.balance:g} "
        f"and train.stochastic_depth={train.stochastic_depth:g}"
    )
    schedule = Schedule(train, architecture.image_size, len(dataset.get_indices("train")))
    return TrainStepBuilder(resolved, metadata), schedule


def _find_new_layers(metadata: ModelMetadata, pretrained: Arrays) -> set[str]:
    """Returns the top-level modules of the model that have no pretrained weights."""
    layers = {name.partition(".")[0] for name in get_abstract_state(metadata.architecture)}
    return layers - {name.partition(".")[0] for name in pretrained}


def _to_stored_settings(
    resolved: ResolvedConfig,
    schedule: Schedule,
    dataset: SplitDataset,
    new_layers: set[str],
    is_split_inherited: bool,
) -> StoredSettings:
    train = resolved.train
    neutral_layers = new_layers & _NEUTRAL_LAYERS if train.new_layers == "neutral" else set()
    return StoredSettings(
        precision=train.precision,
        augment_preset=resolved.augment.preset,
        balance_power=train.balance,
        drop_path_rate=train.stochastic_depth,
        # In a very short run, `train.small_steps` may round to no step.
        initial_image_size=train.initial_image_size if schedule.resize_step else None,
        neutral_layers=tuple(sorted(neutral_layers)),
        group_pattern=dataset.group_pattern,
        is_split_inherited=is_split_inherited,
    )


def _create_initial_checkpoint(
    builder: TrainStepBuilder, schedule: Schedule, pretrained: Arrays
) -> Checkpoint:
    config, metadata = builder.config.train, builder.metadata
    is_neutral = config.new_layers == "neutral"
    weights = initialize_weights(metadata.architecture, config.seed, pretrained, is_neutral)
    state = builder.create_state(weights, schedule.get_phase(0))
    return Checkpoint(state, TrainingProgress(metadata.task.selection_metric), best_weights=None)


def _report_finished_run(run: RunDirectory) -> None:
    if run.model_directory.exists():
        read_model(run.model_directory)  # Raises if the weights are corrupt.
    if run.is_before_format_5():
        logger.warning(
            "An earlier release computed these metrics. For the current confidence intervals and "
            f"test_unseen, run: biacnet evaluate {run.path} --out DIR"
        )
    logger.info(
        f"The run in {run.path} is finished, and is not changed. Pass another --out for a new run."
    )

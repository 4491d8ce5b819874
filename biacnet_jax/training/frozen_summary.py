"""Logs what `train.trainable_blocks` trains, and which augmentations remain."""

import logging

from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.errors import format_count
from biacnet_jax.reporting.methods_section.augmentation import list_augmentations
from biacnet_jax.reporting.methods_section.training import describe_trained_blocks
from biacnet_jax.training.step_builder import TrainStepBuilder

logger = logging.getLogger(__name__)


def log_frozen_layers(builder: TrainStepBuilder) -> None:
    trainable_blocks, blocks = builder.config.train.trainable_blocks, ""
    if trainable_blocks:
        blocks = f"{describe_trained_blocks(builder.metadata.architecture, trainable_blocks)} and "
    logger.info(
        f"Partial fine-tuning: only {blocks}the layers after the backbone train, "
        f"{format_count(builder.trained_parameter_count, 'parameter')}"
    )
    logger.info(f"Image augmentation: {_describe_views(builder.config)}")
    if rate := builder.config.train.patch_dropout:
        logger.info(f"Patch dropout: every step removes a random {rate:.0%} of the patch tokens")


def _describe_views(config: ResolvedConfig) -> str:
    augmentations = ", ".join(list_augmentations(config.augment))
    if config.view_count == 1 or not augmentations:
        return "none"
    if config.view_count is None:
        return f"sampled anew in every step, with {augmentations}"
    return (
        f"up to {config.view_count} fixed views of each image, one unaugmented and the others with "
        f"{augmentations}. No mixup, CutMix or progressive resizing"
    )

"""Describes a run's data augmentation."""

from collections.abc import Iterator

from biacnet_jax.config.resolved import ResolvedAugmentConfig, ResolvedConfig
from biacnet_jax.reporting.methods_section.formatting import format_percentage, join_phrases


def describe_augmentation(config: ResolvedConfig) -> Iterator[str]:
    augmentations = join_phrases(list_augmentations(config.augment))
    if not augmentations or config.view_count == 1:
        is_other_used = config.train.patch_dropout  # It is described with the regularization.
        yield f"No {'other ' if is_other_used else ''}data augmentation was used."
        return
    if config.view_count:
        yield (
            f"Training cycled through up to {config.view_count} fixed views of each image: the "
            f"unaugmented image, and {config.view_count - 1} augmented once and independently of "
            "the random seed."
        )
        if config.train.epochs < config.view_count:
            yield "An image that was sampled n times used no more than the first n of them."
    yield f"Data augmentation comprised {augmentations}."


def list_augmentations(augment: ResolvedAugmentConfig) -> Iterator[str]:
    """Yields the active augmentations, in the order in which they are applied."""
    if not augment.enabled:
        return
    if augment.crop_area[0] < 1:
        low, high = augment.crop_area
        yield (
            f"random resized cropping ({100 * low:g}–{format_percentage(high)} of the area, aspect "
            f"ratio {augment.crop_ratio[0]:.3g}–{augment.crop_ratio[1]:.3g})"
        )
    for direction, probability in zip(
        ("horizontal", "vertical"), augment.flip_probabilities, strict=True
    ):
        if probability:
            yield f"{direction} flipping (p = {probability:g})"
    if augment.rotation:
        yield f"rotation (up to ±{augment.rotation:g}°)"
    jitter = {x: getattr(augment, x) for x in ("brightness", "contrast", "saturation", "hue")}
    if strengths := [f"{name} {value:g}" for name, value in jitter.items() if value]:
        yield f"color jitter ({', '.join(strengths)})"
    if augment.grey:
        yield f"grayscale conversion (p = {augment.grey:g})"
    if augment.blur:
        low, high = augment.blur_sigma
        yield f"Gaussian blur (kernel size {augment.blur_kernel}, σ = {low:g}–{high:g})"
    if augment.erase:
        yield f"random erasing (p = {augment.erase:g})"
    for name, fraction, alpha in (
        ("mixup", augment.mixup, augment.mixup_alpha),
        ("CutMix", augment.cutmix, augment.cutmix_alpha),
    ):
        if fraction and alpha:
            yield f"{name} ({format_percentage(fraction)} of batches, Beta({alpha:g}, {alpha:g}))"

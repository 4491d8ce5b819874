"""Samples the example indices and the fixed views of each training step."""

import math
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Int, Shaped, UInt8

from biacnet_jax.config.resolved import ResolvedTrainConfig
from biacnet_jax.data.examples import compute_class_weights


class Batch(NamedTuple):
    pixels: UInt8[np.ndarray, "B H W 3"]
    original_shapes: Int[np.ndarray, "B 2"]
    """The height and width of each image before resizing. Crop boxes are sampled in these."""
    labels: Shaped[np.ndarray, "B ..."]
    """The targets, as the task encodes them."""


class FeatureBatch(NamedTuple):
    hidden: Shaped[np.ndarray, "B ..."]
    """The output of the frozen layers for one fixed view of each image."""
    labels: Shaped[np.ndarray, "B ..."]


def create_batch_sampler(
    strata: np.ndarray, config: ResolvedTrainConfig, step_count: int
) -> grain.MapDataset:
    """Returns a dataset that maps each step to `config.batch_size` indices into `strata`.

    `strata` has the class index of each training example, for class-balanced sampling.
    The sampler is stateless, so a resumed run gets the same batches. Shuffled passes over the data
    are concatenated, so every batch is full.
    """
    sample_count = step_count * config.batch_size
    if config.balance:
        indices = _sample_class_balanced_indices(strata, config, sample_count)
        return grain.MapDataset.source(indices.reshape(step_count, -1))
    if config.sampler_power is None:
        pass_count = -(-sample_count // len(strata))
        shuffled = grain.MapDataset.range(len(strata)).shuffle(config.seed).repeat(pass_count)
        return shuffled.batch(config.batch_size, batch_fn=np.array)[:step_count]

    weights = compute_class_weights(strata, config.sampler_power)[strata]
    cumulative_weights = np.cumsum(weights, dtype=np.float64)

    def sample_with_replacement(_: int, rng: np.random.Generator) -> np.ndarray:
        thresholds = cumulative_weights[-1] * rng.random(config.batch_size)
        return cumulative_weights.searchsorted(thresholds)

    return grain.MapDataset.range(step_count).random_map(sample_with_replacement, seed=config.seed)


def assign_views(
    indices: Int[np.ndarray, "S B"], view_count: int, seed: int
) -> Int[np.ndarray, "S B"]:
    """Returns the view for each sampled image of a whole run. An image cycles through its views.

    Their order depends on `seed`, but their set does not: an image that is sampled n times uses the
    first n views, so that runs with other seeds find them in the feature cache.
    """
    samples = indices.ravel()
    sample_counts = np.bincount(samples)
    occurrences = np.empty_like(samples)  # The number of earlier samples of the same image.
    first_positions = np.repeat(sample_counts.cumsum() - sample_counts, sample_counts)
    occurrences[samples.argsort(kind="stable")] = np.arange(len(samples)) - first_positions

    cycle_length = min(view_count, int(sample_counts.max()))
    # The second number separates this random stream from the sampler's.
    sort_keys = np.random.default_rng([seed, 1]).random((len(sample_counts), cycle_length))
    sort_keys[np.arange(cycle_length) >= sample_counts[:, None]] = np.inf
    return sort_keys.argsort(1)[samples, occurrences % cycle_length].reshape(indices.shape)


def _sample_class_balanced_indices(
    strata: np.ndarray, config: ResolvedTrainConfig, sample_count: int
) -> np.ndarray:
    """Interleaves shuffled passes over each class, at a rate set by `config.balance`.

    No image repeats before the rest of its class, and all batches have nearly the same class
    distribution.
    """
    rng = np.random.default_rng(config.seed)
    class_weights = compute_class_weights(strata, config.balance).astype(float)
    class_masses = np.bincount(strata) * class_weights
    indices, sort_keys = [], []
    for stratum, expected_count in enumerate(sample_count * class_masses / class_masses.sum()):
        members = np.flatnonzero(strata == stratum).astype(np.int32)
        draw_count = math.ceil(expected_count)
        passes = np.tile(members, (-(-draw_count // len(members)), 1))
        indices.append(rng.permuted(passes, axis=1).ravel()[:draw_count])
        sort_keys.append((np.arange(draw_count) + rng.random(draw_count)) / expected_count)
    return np.concatenate(indices)[np.concatenate(sort_keys).argsort()[:sample_count]]

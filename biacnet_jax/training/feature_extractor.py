"""Runs the frozen layers on fixed views, and derives the cache keys of their output."""

import functools
import hashlib
import threading
from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import ModelConfig
from biacnet_jax.config.resolved import ResolvedAugmentConfig
from biacnet_jax.data.augment.views import augment_views, to_key_data
from biacnet_jax.data.cache import get_decoder_settings, read_rows
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.inference.batching import DeviceBatch, get_batch_size, map_batches
from biacnet_jax.inference.programs import cast_backbone_kernels
from biacnet_jax.models.freezing import forward_frozen, trace_frozen_layers
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.layers import Images
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import Weights, build_model, get_abstract_state
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh
from biacnet_jax.runtime.tuning import COMPILER_OPTIONS
from biacnet_jax.utils.files import compute_cache_key

# Part of the cache key: increase it whenever a change to a built-in backbone, to the augmentation
# or to the file format changes the stored features by more than rounding.
FEATURE_VERSION = 1

ViewIndex = tuple[int, int]
"""An image's index in the dataset, and the number of one of its views."""


class FrozenLayers(NamedTuple):
    """The part of a model whose output is cached."""

    architecture: ModelConfig
    trainable_blocks: int
    hidden_shape: tuple[int, ...]
    weight_names: tuple[str, ...]


def get_frozen_layers(architecture: ModelConfig, trainable_blocks: int) -> FrozenLayers:
    """For a built-in backbone the result is the same for every head, so that ablations share it."""
    if _is_built_in(architecture):
        architecture = ModelConfig(
            backbone=architecture.backbone,
            backbone_args=architecture.backbone_args,
            image_size=architecture.image_size,
            num_classes=2,
        ).resolve_defaults()
    return _trace_layers(architecture, trainable_blocks, get_backbone_config(architecture))


class FeatureExtractor:
    """Computes hidden states in `precision`, on this process's devices.

    Every view goes through one program with one batch size, so that its result does not depend on
    when it is computed, or with which other views.
    """

    def __init__(
        self,
        dataset: DatasetIndex,
        metadata: ModelMetadata,
        layers: FrozenLayers,
        weights: Weights,
        augment: ResolvedAugmentConfig,
        precision: str,
    ) -> None:
        self._dataset, self._preprocessing, self._augment = dataset, metadata.preprocessing, augment
        self._layers, self._options = layers, select_compute_options(layers.architecture, precision)
        self._mesh = DataParallelMesh(devices.get_devices())
        self._weights = self._mesh.replicate({name: weights[name] for name in layers.weight_names})
        self._batch_size = get_batch_size(self._preprocessing.image_size, self._mesh, None)
        self._default_device, self._lock = jax.config.jax_default_device, threading.Lock()
        self._platform = devices.get_device().platform

    def get_cache_key(self, is_augmented: bool) -> str:
        """Identifies everything but the image and the view's number that a result depends on."""
        # The preset only selects the flip probabilities.
        augment = replace(self._augment, preset="paper") if is_augmented else None
        return compute_cache_key(self._unaugmented_key, augment)

    def compute_features(self, view_indices: Iterable[ViewIndex]) -> Generator[np.ndarray]:
        """Yields the hidden state of each view. A lock serializes the calls of several threads."""
        remaining = iter(view_indices)
        chunks = iter(lambda: list(islice(remaining, self._batch_size)), [])

        def run_frozen_layers(images: Images) -> tuple[Array]:
            return (_compute_hidden(self._cast_weights, images, self._layers, self._options),)

        with self._lock, jax.default_device(self._default_device):  # The setting is thread-local.
            for [rows] in map_batches(run_frozen_layers, map(self._load_views, chunks), self._mesh):
                yield from rows

    @cached_property
    def _cast_weights(self) -> Weights:
        return cast_backbone_kernels(self._weights, self._options.dtype)

    @cached_property
    def _unaugmented_key(self) -> str:
        layers, digest = self._layers, hashlib.sha256()
        for name, array in self._weights.items():
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        is_built_in = _is_built_in(layers.architecture)
        if not is_built_in:  # No version number tracks the code of a custom backbone.
            size = self._preprocessing.image_size
            image = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
            weights = {x: jax.ShapeDtypeStruct(y.shape, y.dtype) for x, y in self._weights.items()}
            lowered = _compute_hidden.lower(weights, image, layers, self._options)
            digest.update(lowered.as_text().encode())
        backbone = replace(get_backbone_config(layers.architecture), pretrained_tag=None)
        return compute_cache_key(
            FEATURE_VERSION,
            (digest.hexdigest(), backbone if is_built_in else None, layers.trainable_blocks),
            (self._platform, self._options.dtype, self._options.attention),
            (self._preprocessing, self._dataset.preprocessing),
            get_decoder_settings(self._dataset.preprocessing.scaling),
        )

    def _load_views(self, chunk: list[ViewIndex]) -> DeviceBatch:
        """Returns the normalized images of `chunk`, padded to the batch size."""
        indices, views = np.resize(np.array(chunk, np.int32), (self._batch_size, 2)).T
        cache, shard_batch = self._dataset.cache, self._mesh.shard_batch
        pixels = shard_batch(read_rows(cache.eval_images, indices))
        images = _normalize_pixels(pixels, self._preprocessing)
        if views.any():
            inputs = (
                read_rows(cache.train_images, indices),
                np.array(cache.original_shapes[indices]),
                to_key_data(cache.metadata["sha256"][indices]),
                views,
            )
            images = augment_views(images, *shard_batch(inputs), self._augment, self._preprocessing)
        return DeviceBatch(shard_batch(images), len(chunk))


_normalize_pixels = jax.jit(
    lambda pixels, preprocessing: Preprocessing.normalise(preprocessing, pixels), static_argnums=1
)


@partial(jax.jit, static_argnums=(2, 3), compiler_options=COMPILER_OPTIONS)
def _compute_hidden(
    weights: Weights, images: Images, layers: FrozenLayers, options: ComputeOptions
) -> Array:
    architecture = layers.architecture
    model = build_model(architecture, get_abstract_state(architecture) | weights, options)
    return forward_frozen(model, images, layers.trainable_blocks).astype(options.dtype)


@functools.cache
def _trace_layers(architecture: ModelConfig, trainable_blocks: int, _: object) -> FrozenLayers:
    """The last argument is the backbone's config, since a name can be registered again."""
    hidden_shape, names = trace_frozen_layers(architecture, trainable_blocks)
    return FrozenLayers(architecture, trainable_blocks, hidden_shape, tuple(names))


def _is_built_in(architecture: ModelConfig) -> bool:
    return type(get_backbone_config(architecture)).__module__.startswith("biacnet_jax.")

"""A trained network with its classes and preprocessing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import ExplainConfig
from biacnet_jax.data.arguments import record_paths, to_image_iterable
from biacnet_jax.data.decoding.images import ImageLike, read_image
from biacnet_jax.errors import UserError, suggest_name
from biacnet_jax.explainability.explanations import Explanations
from biacnet_jax.explainability.gradcam import PREDICTED_CLASS
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.inference.batching import DeviceBatch, create_batches, get_batch_size, map_batches
from biacnet_jax.inference.predictor import Explainer, Pixels, Predictor
from biacnet_jax.inference.programs import (
    NetworkSpec,
    cast_backbone_kernels,
    compute_batch_embeddings,
    compute_batch_logits,
    compute_saliency_maps,
)
from biacnet_jax.models import BIACNet
from biacnet_jax.models.weights import Weights, build_model
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, check_directory_empty
from biacnet_jax.utils.parallel import map_in_threads

_FLIP_AXES = (1, 2, (1, 2))  # Vertical, horizontal and both, in a batch of shape (B, S, S, 3).


class Classifier(Predictor):
    """One trained network, which runs data-parallel on the local devices. `load` returns one.

    Args:
        description: The classes, architecture, preprocessing, calibration and decision rule.
        weights: The parameters and batch statistics, by their dotted attribute paths.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        flips: Whether `predict` and `embed` average over each image and its three flips (test-time
            augmentation).
        model_paths: The directory that the weights were read from, for the leakage checks.

    Raises:
        UserError: If `precision` is invalid.
    """

    def __init__(
        self,
        description: ModelMetadata,
        weights: Mapping[str, Any],
        precision: str = "float32",
        flips: bool = False,
        *,
        model_paths: Sequence[PathLike] = (),
    ) -> None:
        super().__init__(description, model_paths=model_paths)
        self.precision, self.flips = devices.resolve_precision(precision), flips
        self._mesh = DataParallelMesh(devices.get_devices())
        self.weights: Weights = self._mesh.replicate(dict(weights))

    @property
    def model(self) -> BIACNet:
        """A new Flax module with these weights, in evaluation mode. It takes normalized images."""
        return build_model(self.description.architecture, self.weights, self._spec.options)

    @with_default_logging
    def embed(self, images: ImageLike | Iterable[ImageLike]) -> Float[np.ndarray, "N C"]:
        """Computes the pooled features that the linear classifier reads.

        Args:
            images: One or more images, in any form that `predict` takes.

        Returns:
            A float32 array with one row for each image, in the order of `predict`'s rows.

        Raises:
            UserError: If an image cannot be read, or if a directory contains no image.
        """
        no_rows = np.empty((0, len(self.weights["classifier.kernel"])), np.float32)
        return np.concatenate([no_rows, *self.compute_embeddings(*self._read_images(images, []))])

    @with_default_logging
    def explain(
        self,
        images: ImageLike | Iterable[ImageLike],
        percentile: float = ExplainConfig.percentile,
        *,
        layer: str = "auto",
        method: str = "auto",
        target: str | None = None,
    ) -> Explanations:
        """Classifies images without test-time augmentation, and computes a heatmap for each.

        Args:
            images: One or more images, in any form that `predict` takes.
            percentile: The percentile of a heatmap at which its region of interest starts.
            layer: `attention`, `fused`, `global`, `local`, `backbone`, or `auto` for the model's
                default.
            method: `gradcam`, `gradcam++`, or `auto` for the model's default.
            target: The name of the class to explain. By default, each image's predicted class.

        Returns:
            The predictions and the heatmaps.

        Raises:
            UserError: If there is no image or one cannot be read, if `target` is not a class, or
                if the model does not support `layer` or `method`.
        """
        settings: dict[str, Any] = {"percentile": percentile, "layer": layer, "method": method}
        config = ExplainConfig(**settings)

        def read_input(image: ImageLike) -> tuple[Pixels, tuple[int, int]]:
            decoded = read_image(image, self.preprocessing.scaling)
            return self.preprocessing.resize_image(decoded), decoded.size

        paths: list[str | None] = []
        inputs = list(map_in_threads(read_input, record_paths(to_image_iterable(images), paths)))
        if not inputs:
            raise UserError("There is no image to explain. Pass at least one.")
        pixels, original_sizes = zip(*inputs, strict=True)
        return replace(self.explain_pixels(pixels, original_sizes, config, target), paths=paths)

    def save(self, folder: PathLike) -> None:
        """Writes a model directory, which `load` and every command accept.

        Args:
            folder: A new or empty directory.

        Raises:
            UserError: If `folder` is not empty.
        """
        write_model(check_directory_empty(Path(folder)), self.description, self.weights)

    def compute_logits(
        self, pixels: Iterable[Pixels], image_count: int | None = None
    ) -> Iterator[Float[np.ndarray, "B K"]]:
        """Computes uncalibrated logits, averaged over the flips if `flips` is set.

        Args:
            pixels: Images that `read_pixels` returned.
            image_count: The number of images, if it is known. A single image is not padded.

        Yields:
            The logits of each batch, in order.
        """
        batches = self.to_batches(pixels, _get_max_size(image_count))
        return self._run_with_tta(compute_batch_logits, batches)

    def compute_embeddings(
        self, pixels: Iterable[Pixels], image_count: int | None = None
    ) -> Iterator[Float[np.ndarray, "B C"]]:
        """Computes the result of `embed` in constant memory.

        Args:
            pixels: Images that `read_pixels` returned.
            image_count: The number of images, if it is known. A single image is not padded.

        Yields:
            The embeddings of each batch, in order.
        """
        batches = self.to_batches(pixels, _get_max_size(image_count))
        return self._run_with_tta(compute_batch_embeddings, batches)

    def to_batches(
        self, pixels: Iterable[Pixels], max_size: int | None = None
    ) -> Iterator[DeviceBatch]:
        """Transfers images to the devices.

        Args:
            pixels: Images that `read_pixels` returned.
            max_size: The maximum batch size per device. Each batch size compiles its own program.

        Returns:
            Padded batches of one size, which any `Classifier` of this image size can reuse.
        """
        batch_size = get_batch_size(self.preprocessing.image_size, self._mesh, max_size)
        return create_batches(pixels, batch_size, self._mesh)

    def predict_batches(self, batches: Iterable[DeviceBatch]) -> Predictions:
        """Classifies images that are on the devices.

        Args:
            batches: A result of `to_batches`.

        Returns:
            One row for each image, without `.paths`.
        """
        return self._to_predictions(self._run_with_tta(compute_batch_logits, batches))

    def get_explainer(self, config: ExplainConfig) -> Explainer:
        """Provides the heatmaps of a report.

        Args:
            config: The requested layer and method.

        Returns:
            `explain_pixels`.

        Raises:
            UserError: If the model does not support `config`.
        """
        SaliencyMethod.from_config(config, self.description.architecture)  # Validates `config`.
        return self.explain_pixels

    def explain_pixels(
        self,
        pixels: Sequence[Pixels],
        original_sizes: Sequence[tuple[int, int]],
        config: ExplainConfig,
        target: str | None = None,
        image_count: int | None = None,
    ) -> Explanations:
        """Computes heatmaps for images that `read_pixels` returned.

        Args:
            pixels: The images.
            original_sizes: The width and height of each image before it was resized.
            config: The layer, the method and the percentile.
            target: The name of the class to explain. By default, each image's predicted class.
            image_count: The total number of images, if `pixels` is one chunk of several.

        Returns:
            The predictions and the heatmaps, without `.paths`.

        Raises:
            UserError: If `target` is not a class, or if the model does not support `config`.
        """
        architecture = self.description.architecture
        method = SaliencyMethod.from_config(config, architecture)
        target_index = np.int32(self.get_target_index(target))
        weights, spec = self._cast_weights, self._spec

        def explain_batch(batch: Array) -> tuple[Array, ...]:
            return compute_saliency_maps(weights, batch, target_index, method, spec)

        batches = self.to_batches(pixels, _get_max_size(image_count or len(pixels)))
        outputs = map_batches(explain_batch, batches, self._mesh)
        raw_maps, logits, gates = map(np.concatenate, zip(*outputs, strict=True))
        return Explanations(
            self.task,
            logits,
            calibration=self.description.calibration,
            decision_rule=self.description.decision_rule,
            saliency_method=method,
            targets=[target or label for label in self._to_predictions([logits]).labels],
            percentile=config.percentile,
            inputs=np.stack(pixels),
            original_sizes=list(original_sizes),
            crop_boxes=list(map(self.preprocessing.get_crop_box, original_sizes)),
            raw_maps=raw_maps,
            gates=gates if architecture.gate else None,
        )

    def get_target_index(self, name: str | None) -> int:
        """Looks up the class to explain.

        Args:
            name: One of `classes`, or None for each image's predicted class.

        Returns:
            The index of the class, or `PREDICTED_CLASS` for None.

        Raises:
            UserError: If the model has no such class.
        """
        if name is None:
            return PREDICTED_CLASS
        if name not in self.classes:
            suggestion = suggest_name(str(name), self.classes)
            raise UserError(f"The model has no class {name}. {suggestion}")
        return self.classes.index(name)

    @cached_property
    def _cast_weights(self) -> Weights:
        """The weights in `precision`, cached so that they are not cast for every batch."""
        return cast_backbone_kernels(self.weights, self.precision)

    @property
    def _spec(self) -> NetworkSpec:
        return NetworkSpec.from_metadata(self.description, self.precision)

    def _run_with_tta(
        self, program: Callable[..., Array], batches: Iterable[DeviceBatch]
    ) -> Iterator[np.ndarray]:
        weights, spec = self._cast_weights, self._spec

        def run_batch(batch: Array) -> tuple[Array]:
            if not self.flips:
                return (program(weights, batch, spec),)
            flipped = [self._mesh.shard_batch(np.flip(np.asarray(batch), x)) for x in _FLIP_AXES]
            outputs = [program(weights, view, spec) for view in (batch, *flipped)]
            return (jnp.mean(jnp.stack(outputs), 0),)

        return (output for [output] in map_batches(run_batch, batches, self._mesh))


@with_default_logging
def load(model: PathLike, precision: str = "float32", flips: bool = False) -> Classifier:
    """Loads a trained or converted model.

    Args:
        model: A run directory or a model directory.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        flips: Whether `predict` and `embed` average over each image and its three flips (test-time
            augmentation).

    Returns:
        The classifier, with its weights on the devices.

    Raises:
        UserError: If `model` contains no model, if its files are corrupt or of a newer format, or
            if `precision` is invalid.
    """
    metadata, weights = read_model(model)
    return Classifier(metadata, weights, precision, flips, model_paths=[model])


def _get_max_size(image_count: int | None) -> int | None:
    """A single image is not padded. All other counts share one batch size, and so one program."""
    return 1 if image_count == 1 else None

"""The interface that `predict`, `evaluate` and the leakage checks are written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, UInt8

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import ExplainConfig
from biacnet_jax.data.arguments import record_paths, to_image_iterable
from biacnet_jax.data.decoding.images import ImageLike, read_image
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.explanations import Explanations
from biacnet_jax.tasks import Task
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike
from biacnet_jax.utils.parallel import map_in_threads

if TYPE_CHECKING:
    from biacnet_jax.artifacts.run_directory import RunDirectory

Pixels = UInt8[np.ndarray, "S S 3"]
"""An image that is resized to the model's image size, and not normalized."""
Explainer = Callable[[Sequence[Pixels], Sequence[tuple[int, int]], ExplainConfig], Explanations]
"""Computes heatmaps from images, their original (width, height), and the settings."""


class Predictor(ABC):
    """Maps images to logits, with one model or several. A subclass implements `compute_logits`.

    Args:
        description: The classes, preprocessing, calibration and decision rule.
        model_paths: The run directory or model directory of each stored model that it consists of.
            They determine `runs`, and so the images that it has seen.

    Attributes:
        precision: The dtype that `compute_logits` uses, which logs and reports state.
        flips: Whether `compute_logits` applies test-time augmentation, which reports state. A
            subclass that implements it sets this.
    """

    precision: str = "float32"
    flips: bool = False

    def __init__(self, description: ModelMetadata, *, model_paths: Sequence[PathLike] = ()) -> None:
        self.description = description
        self.model_paths = tuple(Path(path).expanduser().absolute() for path in model_paths)

    @abstractmethod
    def compute_logits(
        self, pixels: Iterable[Pixels], image_count: int | None = None
    ) -> Iterator[Float[np.ndarray, "B K"]]:
        """Computes uncalibrated logits, batch by batch.

        Args:
            pixels: The images. They may not fit in memory together, so consume them lazily.
            image_count: The number of images if it is known, as a hint for the batch size.

        Yields:
            Arrays with one row for each image, in order, and one column for each of `classes`.
        """

    @property
    def task(self) -> Task:
        """The task that interprets the logits."""
        return self.description.task

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self.description.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """The intensity scaling, resizing and normalization of the inputs."""
        return self.description.preprocessing

    @cached_property
    def runs(self) -> tuple["RunDirectory", ...]:
        """The runs that contain `model_paths`.

        The predictor has seen their training and validation images, and those of the runs that they
        were fine-tuned from.
        """
        # It imports SciPy, which `predict` does not need.
        from biacnet_jax.artifacts.run_directory import RunDirectory

        return tuple(filter(None, map(RunDirectory.from_model_path, self.model_paths)))

    @property
    def run(self) -> "RunDirectory | None":
        """The run whose test split is the predictor's own. Only a single model has one."""
        return self.runs[0] if len(self.runs) == len(self.model_paths) == 1 else None

    @property
    def name(self) -> str:
        """Identifies the predictor in messages and in the report's title."""
        paths = [self.run.path] if self.run else self.model_paths
        return " + ".join(path.resolve().name for path in paths) or type(self).__name__

    @with_default_logging
    def predict(self, images: ImageLike | Iterable[ImageLike]) -> Predictions:
        """Classifies images.

        Args:
            images: The path of a file or directory, a Pillow image, an array of shape (H, W) or
                (H, W, C), or an iterable of these. Arrays hold raw pixels, not normalized ones.

        Returns:
            One row for each image. Figures that biacnet generated are skipped, so match rows to
            files by `.paths`.

        Raises:
            UserError: If an image cannot be read, or if a directory contains no image.
        """
        paths: list[str | None] = []
        return replace(self.predict_pixels(*self._read_images(images, paths)), paths=paths)

    def read_pixels(self, image: ImageLike) -> Pixels:
        """Decodes one image, and resizes it to the model's image size.

        Args:
            image: The path of a file, a Pillow image or an array.

        Returns:
            A uint8 array of shape (S, S, 3).

        Raises:
            UserError: If the image cannot be read.
        """
        return self.preprocessing.resize_image(read_image(image, self.preprocessing.scaling))

    def predict_pixels(
        self, pixels: Iterable[Pixels], image_count: int | None = None
    ) -> Predictions:
        """Classifies images that `read_pixels` returned.

        Args:
            pixels: The images.
            image_count: The number of images, if it is known.

        Returns:
            One row for each image, without `.paths`.
        """
        return self._to_predictions(self.compute_logits(pixels, image_count))

    def stream_predictions(
        self, pixels: Iterable[Pixels], image_count: int | None = None
    ) -> Iterator[Predictions]:
        """Classifies images that `read_pixels` returned, in constant memory.

        Args:
            pixels: The images.
            image_count: The number of images, if it is known.

        Yields:
            The predictions of each batch, without `.paths`.
        """
        for logits in self.compute_logits(pixels, image_count):
            yield self._to_predictions([logits])

    def get_explainer(self, config: ExplainConfig) -> Explainer | None:
        """Provides the heatmaps of a report.

        Args:
            config: The requested layer and method.

        Returns:
            The function that computes heatmaps, or None if the predictor has none, as by default.

        Raises:
            UserError: If the predictor has heatmaps, but not those that `config` requests.
        """
        return None

    def _read_images(
        self, images: ImageLike | Iterable[ImageLike], paths: list[str | None]
    ) -> tuple[Iterator[Pixels], int | None]:
        """Returns lazily decoded pixels, which fill `paths`, and their count if it is known."""
        images = to_image_iterable(images)
        image_count = len(images) if isinstance(images, Sized) else None
        return map_in_threads(self.read_pixels, record_paths(images, paths)), image_count

    def _to_predictions(self, batch_logits: Iterable[np.ndarray]) -> Predictions:
        no_rows = np.empty((0, len(self.classes)), np.float32)
        return Predictions(
            self.task,
            np.concatenate([no_rows, *batch_logits]),
            calibration=self.description.calibration,
            decision_rule=self.description.decision_rule,
        )

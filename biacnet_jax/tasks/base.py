"""The Task interface. In shapes, N counts images, B is the batch size and K counts classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

if TYPE_CHECKING:
    from jaxtyping import Array

    from biacnet_jax.config.resolved import ResolvedConfig
    from biacnet_jax.metrics.significance import MetricDistribution
    from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
    from biacnet_jax.tasks.predictions import Calibration, Predictions

Targets = Shaped[np.ndarray, "N ..."]
"""Labels in a task's own encoding, true or predicted."""


class BatchMixup(Protocol):
    """The mixup or CutMix that augmentation applied to the images of a batch."""

    @property
    def is_active(self) -> Bool[Array, ""]:
        """Whether the batch was mixed."""

    def blend_batch(self, batch: Float[Array, "B ..."], /) -> Float[Array, "B ..."]:
        """Returns the rows of `batch`, mixed in the same proportions as the images."""


@dataclass(frozen=True)
class Task(ABC):
    """Defines how a model's logits relate to the labels, in training and in evaluation.

    A task is immutable and hashable, so it can be a static argument of `jax.jit`. Fitted values
    belong to the model, and reach the task through `Predictions`. Methods that take JAX arrays
    import JAX themselves, so that scoring stored predictions does not require loading it.

    Attributes:
        classes: The class names, in the order of the logits.
        selection_metric: The key of `compute_validation_metrics` that the best epoch maximizes.
        selection_metric_title: The name of that metric in a sentence.
    """

    classes: tuple[str, ...]
    selection_metric: ClassVar[str]
    selection_metric_title: ClassVar[str]

    # Labels

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: Iterable[str]) -> Self:
        """Returns the task with the classes in `labels`, whose order must not affect the result."""

    @abstractmethod
    def find_unknown_labels(self, labels: Iterable[str]) -> list[str]:
        """Returns the distinct values of `labels` that `encode_labels` cannot encode, sorted."""

    @abstractmethod
    def encode_labels(self, labels: Sequence[str]) -> Targets:
        """Encodes labels as targets.

        Args:
            labels: The label of each image. It may be empty.

        Returns:
            One row per label.

        Raises:
            KeyError: A label has a class that is not in `classes`.
        """

    @abstractmethod
    def decode_targets(self, targets: Targets) -> list[str]:
        """Returns the label of each row of `targets`: the inverse of `encode_labels`."""

    @property
    def target_spec(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and dtype of one image's target."""
        targets = self.encode_labels([])
        return targets.shape[1:], targets.dtype

    # Training

    @abstractmethod
    def get_strata(self, targets: Targets) -> Int[np.ndarray, " N"]:
        """Returns the stratum of each row of `targets` for class-balanced sampling, from 0."""

    @abstractmethod
    def compute_class_weights(self, targets: Targets, power: float) -> Float[np.ndarray, " K"]:
        """Computes the class weights of the loss.

        Args:
            targets: The targets of the training split, in which every class occurs.
            power: `train.class_weight_power`.

        Returns:
            One float32 weight per class. All are 1 if `power` is 0.
        """

    @abstractmethod
    def compute_loss_targets(
        self, targets: Shaped[Array, "B ..."], class_weights: Float[Array, " K"], mixup: BatchMixup
    ) -> Float[Array, "B ..."]:
        """Applies class weights, mixup and the batch's normalizer to the targets.

        Args:
            targets: The targets of one whole batch.
            class_weights: The result of `compute_class_weights`.
            mixup: How the batch's images were mixed.

        Returns:
            The second argument of `compute_loss`, with one row per image.
        """

    @abstractmethod
    def compute_loss(
        self, logits: Float[Array, "B K"], loss_targets: Float[Array, "B ..."]
    ) -> Float[Array, ""]:
        """Computes the training loss.

        Args:
            logits: The logits of a batch or a micro-batch.
            loss_targets: The corresponding rows of `compute_loss_targets`.

        Returns:
            A sum over the rows. Gradient accumulation relies on the losses of the micro-batches
            adding up to the loss of the batch.
        """

    # Prediction

    @abstractmethod
    def apply_activation(self, logits: Float[Array, "B K"]) -> Float[Array, "B K"]:
        """Returns the probabilities for calibrated `logits`, in JAX, for an exported model."""

    @abstractmethod
    def compute_log_probabilities(
        self, logits: Float[np.ndarray, "N K"]
    ) -> Float[np.ndarray, "N K"]:
        """Returns the logarithm of `apply_activation(logits)`, in NumPy and without overflow."""

    @abstractmethod
    def apply_decision_rule(self, predictions: Predictions) -> Targets:
        """Returns the predicted target of each row of `predictions`."""

    @abstractmethod
    def aggregate_predictions(
        self, predictions: Predictions, group_indices: Int[np.ndarray, " N"]
    ) -> Predictions:
        """Combines the predictions for the images of each group.

        Args:
            predictions: One row per image.
            group_indices: The group of each image. Every index up to the largest occurs.

        Returns:
            One row per group, with the mean probabilities of its images.
        """

    @abstractmethod
    def fit_calibration(
        self, validation: LabeledPredictions, train_targets: Targets, config: ResolvedConfig
    ) -> Calibration:
        """Fits the calibration of a trained model.

        Args:
            validation: The model's predictions for the validation split. Only the raw logits count.
            train_targets: The targets of the training split.
            config: The run's config, whose sampling and class weights shifted the class prior.

        Returns:
            The calibration to store with the model.
        """

    # Metrics. An undefined value is None.

    @abstractmethod
    def compute_validation_metrics(self, labeled: LabeledPredictions) -> dict[str, float | None]:
        """Returns the metrics of `history.csv`, including loss, accuracy and `selection_metric`."""

    @abstractmethod
    def compute_metrics(self, labeled: LabeledPredictions) -> dict[str, Any]:
        """Computes the metrics of `metrics.json`, with their confidence intervals.

        Args:
            labeled: The predictions for a split or a subgroup. It may be empty.

        Returns:
            The image count `n` and each metric. Unless `n` is 0, also `groups`, `intervals` and
            `per_class`.
        """

    @abstractmethod
    def compute_baseline_metrics(self, labeled: LabeledPredictions) -> dict[str, Any]:
        """Returns the metrics of the best constant prediction for the labels of `labeled`."""

    @abstractmethod
    def compute_calibration_metrics(self, labeled: LabeledPredictions) -> dict[str, float]:
        """Returns the point estimates that measure the calibration of `labeled`."""

    @abstractmethod
    def compute_metric_distributions(
        self, seeds: Sequence[LabeledPredictions]
    ) -> dict[str, MetricDistribution]:
        """Bootstraps the metrics by which models are compared.

        Args:
            seeds: The predictions of one or more training seeds, for the same images.

        Returns:
            The distribution of each metric that is defined for every seed.
        """

"""The validation after each epoch, which gives most of a row of `history.csv`."""

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.inference.batching import DeviceBatch
from biacnet_jax.inference.classifier import Classifier
from biacnet_jax.models.communication import get_communication_coefficients
from biacnet_jax.models.weights import Weights
from biacnet_jax.runtime import devices
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.frozen_features import FrozenFeatures


def get_max_validation_batch_size(dataset: SplitDataset, metadata: ModelMetadata) -> int | None:
    """Returns the size of the validation split if a default batch would be mostly padding."""
    image_count = len(dataset.get_indices("val"))
    default_size = devices.get_default_micro_batch_size(metadata.preprocessing.image_size)
    return image_count if 2 * image_count < default_size else None


class Validator:
    """Reads `features` if the run has them, and otherwise the images.

    With `is_resident`, the images are transferred to the devices once and stay there.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        metadata: ModelMetadata,
        precision: str,
        is_resident: bool,
        features: FrozenFeatures | None,
    ) -> None:
        self._dataset, self._metadata, self._precision = dataset, metadata, precision
        self._is_resident, self._features = is_resident, features
        self._max_batch_size = get_max_validation_batch_size(dataset, metadata)
        self._batches: list[DeviceBatch] = []

    def compute_metrics(self, weights: Weights) -> dict[str, float | None]:
        """Returns the task's metrics with the prefix `val_`, and the coefficients α and β."""
        metadata = self._metadata
        labeled = self._predict_split(Classifier(metadata, weights, self._precision))
        metrics = metadata.task.compute_validation_metrics(labeled)
        alpha, beta = get_communication_coefficients(metadata.architecture, weights) or (None, None)
        return {f"val_{name}": x for name, x in metrics.items()} | {"alpha": alpha, "beta": beta}

    def _predict_split(self, classifier: Classifier) -> LabeledPredictions:
        if self._features:
            return self._features.predict_split(classifier, "val")
        dataset = self._dataset
        batches = self._batches or dataset.load_batches(classifier, "val", self._max_batch_size)
        if self._is_resident:
            batches = self._batches = list(batches)
        return dataset.predict_split(classifier, "val", batches)

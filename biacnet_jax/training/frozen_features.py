"""The frozen features of a run with `train.trainable_blocks`, and predictions from them."""

from collections.abc import Iterable, Iterator
from functools import partial

import jax
import numpy as np
from jaxtyping import Array

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import ModelConfig
from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.data.examples import Split
from biacnet_jax.inference.batching import DeviceBatch, get_batch_size, map_batches
from biacnet_jax.inference.classifier import Classifier
from biacnet_jax.models.biacnet import Logits
from biacnet_jax.models.freezing import forward_trainable
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.weights import Weights, build_model, get_abstract_state
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh, get_process_shard
from biacnet_jax.runtime.memory import trim_heap
from biacnet_jax.runtime.tuning import COMPILER_OPTIONS
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.feature_extractor import FeatureExtractor, ViewIndex, get_frozen_layers
from biacnet_jax.training.feature_source import FeatureSource, fill_feature_caches
from biacnet_jax.utils.console import create_progress_bar


class FrozenFeatures:
    """Evaluation reads float32 features, as `predict` computes them, in a run of any precision.

    Attributes:
        train_source: The features in the run's precision.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        metadata: ModelMetadata,
        config: ResolvedConfig,
        weights: Weights,
    ) -> None:
        train = config.train
        assert train.trainable_blocks is not None
        self._dataset, self._config, self._trainable_blocks = dataset, train, train.trainable_blocks
        layers = get_frozen_layers(metadata.architecture, train.trainable_blocks)
        sources = {
            precision: FeatureSource(
                FeatureExtractor(dataset, metadata, layers, weights, config.augment, precision),
                dataset.cache.checksums,
                jax.ShapeDtypeStruct(layers.hidden_shape, precision),
                train.feature_cache,
            )
            for precision in {train.precision, "float32"}
        }
        self.train_source, self._evaluation_source = sources[train.precision], sources["float32"]

    def fill_cache(self, train_views: Iterable[ViewIndex] = ()) -> None:
        """Stores `train_views`, and view 0 of this process's shard of each evaluated split."""
        if not self._config.feature_cache:
            return
        requests = {self.train_source: list(train_views)}
        splits: list[Split] = ["val", "test"] if self._config.evaluate_test else ["val"]
        for split in splits:
            views = [(index, 0) for index in self._get_shard(split).tolist()]
            requests.setdefault(self._evaluation_source, []).extend(views)
        fill_feature_caches(requests)
        trim_heap()

    def predict_split(self, classifier: Classifier, split: Split) -> LabeledPredictions:
        """Like `SplitDataset.predict_split`, but runs only the layers after the frozen ones."""
        metadata, mesh = classifier.description, DataParallelMesh(devices.get_devices())
        architecture, shard = metadata.architecture, self._get_shard(split)
        options = select_compute_options(architecture, classifier.precision)
        batch_size = get_batch_size(architecture.image_size, mesh, None)

        def load_batches() -> Iterator[DeviceBatch]:
            with create_progress_bar(f"Evaluating {split}", total=len(shard)) as progress_bar:
                for indices in np.split(shard, range(batch_size, len(shard), batch_size)):
                    padded = np.resize(indices, batch_size)
                    hidden = self._evaluation_source.read_features(padded, np.zeros_like(padded))
                    yield DeviceBatch(mesh.shard_batch(hidden), len(indices))
                    progress_bar.update(len(indices))

        def predict_batch(hidden: Array) -> tuple[Array]:
            arguments = (architecture, self._trainable_blocks, options)
            return (_compute_logits(classifier.weights, hidden, *arguments),)

        logits = np.concatenate([x for [x] in map_batches(predict_batch, load_batches(), mesh)])
        predictions = Predictions(
            metadata.task,
            logits,
            calibration=metadata.calibration,
            decision_rule=metadata.decision_rule,
        )
        return self._dataset.gather_predictions(predictions, split)

    def _get_shard(self, split: Split) -> np.ndarray:
        return get_process_shard(self._dataset.get_indices(split))


def create_frozen_features(
    dataset: SplitDataset, metadata: ModelMetadata, config: ResolvedConfig, weights: Weights
) -> FrozenFeatures | None:
    """Returns None if no layer is frozen. `weights` must never be donated."""
    if config.train.trainable_blocks is None:
        return None
    return FrozenFeatures(dataset, metadata, config, weights)


def lower_feature_logits(
    architecture: ModelConfig, trainable_blocks: int, precision: str
) -> jax.stages.Lowered:
    """Lowers the program of `FrozenFeatures.predict_split`, for a classifier in `precision`."""
    mesh = DataParallelMesh(devices.get_devices())
    hidden_shape = get_frozen_layers(architecture, trainable_blocks).hidden_shape
    shape = (get_batch_size(architecture.image_size, mesh, None), *hidden_shape)
    return _compute_logits.lower(
        mesh.to_abstract(get_abstract_state(architecture)),
        jax.ShapeDtypeStruct(shape, np.float32, sharding=mesh.batch_sharding),
        architecture,
        trainable_blocks,
        select_compute_options(architecture, precision),
    )


@partial(jax.jit, static_argnums=(2, 3, 4), compiler_options=COMPILER_OPTIONS)
def _compute_logits(
    weights: Weights,
    hidden: Array,
    architecture: ModelConfig,
    trainable_blocks: int,
    options: ComputeOptions,
) -> Logits:
    return forward_trainable(build_model(architecture, weights, options), hidden, trainable_blocks)

"""The jitted functions of a `Classifier`, and their ahead-of-time lowering.

Once a lowered program is compiled, JAX's cache serves it to any `Classifier` of the same
architecture, preprocessing and precision.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import ModelConfig
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.gradcam import PREDICTED_CLASS, TargetIndex
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.inference.batching import get_batch_size
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.weights import Weights, build_model, get_abstract_state, is_kernel
from biacnet_jax.runtime import devices
from biacnet_jax.runtime.distributed import DataParallelMesh
from biacnet_jax.runtime.tuning import COMPILER_OPTIONS


class NetworkSpec(NamedTuple):
    """The static argument of the programs.

    It omits the calibration and the decision rule, so that changing them causes no recompilation.
    """

    architecture: ModelConfig
    preprocessing: Preprocessing
    options: ComputeOptions

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata, precision: str) -> Self:
        options = select_compute_options(metadata.architecture, precision)
        return cls(metadata.architecture, metadata.preprocessing, options)


@partial(jax.jit, static_argnames="spec", compiler_options=COMPILER_OPTIONS)
def compute_batch_logits(
    weights: Weights, pixels: UInt8[Array, "B S S 3"], spec: NetworkSpec
) -> Float[Array, "B K"]:
    model = build_model(spec.architecture, weights, spec.options)
    return model(spec.preprocessing.normalise(pixels))


@partial(jax.jit, static_argnames="spec", compiler_options=COMPILER_OPTIONS)
def compute_batch_embeddings(
    weights: Weights, pixels: UInt8[Array, "B S S 3"], spec: NetworkSpec
) -> Float[Array, "B C"]:
    model = build_model(spec.architecture, weights, spec.options)
    return model.pool_features(model.feature_maps(spec.preprocessing.normalise(pixels)).fused)


@partial(jax.jit, static_argnames=("method", "spec"), compiler_options=COMPILER_OPTIONS)
def compute_saliency_maps(
    weights: Weights,
    pixels: UInt8[Array, "B S S 3"],
    target: TargetIndex,
    method: SaliencyMethod,
    spec: NetworkSpec,
) -> tuple[Array, Array, Array]:
    """Returns the raw maps, the logits, and the gate's mean over the channels."""
    model = build_model(spec.architecture, weights, spec.options)
    return method.compute_maps(model, spec.preprocessing.normalise(pixels), target)


def cast_backbone_kernels(weights: Weights, precision: str) -> Weights:
    return {
        name: x.astype(precision) if name.startswith(BACKBONE_PREFIX) and is_kernel(name) else x
        for name, x in weights.items()
    }


def lower_logits(
    metadata: ModelMetadata, precision: str, max_size: int | None = None
) -> jax.stages.Lowered:
    """Lowers `compute_batch_logits` for the batches of `Classifier.to_batches(..., max_size)`."""
    weights, pixels = _get_abstract_inputs(metadata, precision, max_size)
    spec = NetworkSpec.from_metadata(metadata, precision)
    return compute_batch_logits.lower(weights, pixels, spec)


def lower_saliency_maps(metadata: ModelMetadata, method: SaliencyMethod) -> jax.stages.Lowered:
    """Lowers `compute_saliency_maps` for float32 and the default batch size."""
    weights, pixels = _get_abstract_inputs(metadata, "float32")
    spec = NetworkSpec.from_metadata(metadata, "float32")
    return compute_saliency_maps.lower(weights, pixels, np.int32(PREDICTED_CLASS), method, spec)


def _get_abstract_inputs(
    metadata: ModelMetadata, precision: str, max_size: int | None = None
) -> tuple[Any, jax.ShapeDtypeStruct]:
    mesh, image_size = DataParallelMesh(devices.get_devices()), metadata.preprocessing.image_size
    cast_kernels = partial(cast_backbone_kernels, precision=precision)
    weights = jax.eval_shape(cast_kernels, get_abstract_state(metadata.architecture))
    shape = (get_batch_size(image_size, mesh, max_size), image_size, image_size, 3)
    pixels = jax.ShapeDtypeStruct(shape, np.uint8, sharding=mesh.batch_sharding)
    return mesh.to_abstract(weights), pixels

"""A model's parameters and batch statistics as a flat state dict, keyed by attribute path."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX, BackboneConfig
from biacnet_jax.models.biacnet import BIACNet
from biacnet_jax.models.options import PORTABLE_OPTIONS, ComputeOptions
from biacnet_jax.models.registry import get_backbone_config

Weights = dict[str, jax.Array]

_BATCH_STATISTIC_SUFFIXES = (".mean", ".var", ".num_batches_tracked")


def is_batch_statistic(name: str) -> bool:
    """Returns whether BatchNorm updates the weight `name`, rather than the optimizer."""
    return name.endswith(_BATCH_STATISTIC_SUFFIXES)


def is_kernel(name: str) -> bool:
    """Returns whether the weight `name` is the matrix of a linear layer or a convolution."""
    return name.endswith("kernel")


def get_state_dict(model: BIACNet) -> Weights:
    return {name: variable.get_value() for name, variable in _get_variables(model).items()}


def get_abstract_state(config: ModelConfig) -> Weights:
    """Returns the state dict with a `jax.ShapeDtypeStruct` for each array."""
    return get_state_dict(_get_abstract_model(config, PORTABLE_OPTIONS))


def get_weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in get_abstract_state(config).items()}


def build_model(
    config: ModelConfig, weights: Mapping[str, Any], options: ComputeOptions = PORTABLE_OPTIONS
) -> BIACNet:
    """Returns a module in evaluation mode that holds `weights`, which may be tracers."""
    model = nnx.clone(_get_abstract_model(config, options))
    for name, variable in _get_variables(model).items():
        variable.set_value(weights[name])
    model.dropout = nnx.Dropout(config.dropout, rngs=nnx.Rngs(0))
    model.eval()
    return model


def resample_weights(config: ModelConfig, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `weights` with the size-dependent ones resampled for `config.image_size`."""
    resample = get_backbone_config(config).resample_weight
    return dict(weights) | {
        name: resample(name.removeprefix(BACKBONE_PREFIX), array, config.image_size)
        for name, array in weights.items()
        if name.startswith(BACKBONE_PREFIX)
    }


def copy_to_device(tree: Any, sharding: jax.sharding.Sharding | None = None) -> Any:
    """Returns a copy that aliases no buffer, so either side can be donated. Compiles nothing."""
    return jax.device_put(tree, sharding, may_alias=False)


def initialize_weights(
    config: ModelConfig, seed: int, pretrained: Mapping[str, Any], neutral: bool = False
) -> Weights:
    """Returns the `pretrained` weights, and newly initialized ones for the other layers.

    If `neutral` is set, `BIACNet.initialize_new_layers` is applied to the latter.
    """

    # XLA eliminates the random numbers that pretrained weights replace. The program runs once, so
    # full optimization would cost more time than it saves.
    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
    def initialize_missing_weights() -> Weights:
        model = BIACNet(config, rngs=nnx.Rngs(seed))
        if neutral:
            model.initialize_new_layers()
        return {name: x for name, x in get_state_dict(model).items() if name not in pretrained}

    return initialize_missing_weights() | copy_to_device(dict(pretrained))


def _get_variables(model: BIACNet) -> dict[str, nnx.Variable]:
    """Returns every variable but the random stream of the head's dropout."""
    return {
        ".".join(map(str, path)): variable
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Variable))
        if path[0] != "dropout"
    }


def _get_abstract_model(config: ModelConfig, options: ComputeOptions) -> BIACNet:
    """Returns a cached module whose variables hold only shapes and dtypes."""
    return _create_abstract_model(config, get_backbone_config(config), options)


@functools.cache
def _create_abstract_model(
    config: ModelConfig, backbone_config: BackboneConfig, options: ComputeOptions
) -> BIACNet:
    model = nnx.eval_shape(lambda: BIACNet(config, options=options, rngs=nnx.Rngs(0)))
    _validate_variables(_get_variables(model), config.backbone, backbone_config)
    return model


def _validate_variables(
    variables: Mapping[str, nnx.Variable], backbone: str, backbone_config: BackboneConfig
) -> None:
    """Rejects a custom backbone whose state would be trained or saved incorrectly."""
    for name, variable in variables.items():
        if not isinstance(variable, nnx.BatchStat if is_batch_statistic(name) else nnx.Param):
            raise UserError(
                f"In {backbone}, {name} is a {type(variable).__name__}. A backbone's variables "
                f"must be nnx.BatchStat if their name ends in "
                f"{', '.join(_BATCH_STATISTIC_SUFFIXES)}, and nnx.Param otherwise. For random "
                "regularization, implement sample_drop_path_mask in place of nnx.Dropout."
            )
    has_batch_statistics = any(map(is_batch_statistic, variables))
    if backbone_config.has_batch_statistics != has_batch_statistics:
        raise UserError(
            f"{backbone} has {'' if has_batch_statistics else 'no '}batch statistics. "
            f"Set has_batch_statistics = {has_batch_statistics} in its BackboneConfig."
        )

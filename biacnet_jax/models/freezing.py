"""Splits a model into frozen and trained layers, for `train.trainable_blocks`.

The two parts meet at the hidden state before the first trained block. If no block trains, that is
the input of `forward_output` or, for a backbone without stages, its feature map.
"""

import jax
from jaxtyping import Array, PRNGKeyArray

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError, format_truncated_list
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.biacnet import BIACNet, Logits, validate_feature_shape
from biacnet_jax.models.layers import Images, with_full_precision
from biacnet_jax.models.registry import get_backbone_config, get_layer_decay_exponent
from biacnet_jax.models.weights import Weights, build_model, get_abstract_state


def validate_trainable_blocks(config: ModelConfig, trainable_blocks: int | None) -> None:
    """Raises `UserError` if the backbone has fewer blocks."""
    block_count = get_backbone_config(config).block_count
    if trainable_blocks is None or trainable_blocks <= block_count:
        return
    if not block_count:
        raise UserError(
            f"train.trainable_blocks cannot be {trainable_blocks}: {config.backbone} is not a "
            "StagedBackbone, so it is frozen or trained as a whole. Set it to 0 or none."
        )
    raise UserError(
        f"train.trainable_blocks cannot be {trainable_blocks}: {config.backbone} has {block_count} "
        f"blocks or stages. Set it to at most {block_count}, or to none to train every layer."
    )


def split_frozen_weights(
    config: ModelConfig, weights: Weights, trainable_blocks: int | None
) -> tuple[Weights, Weights]:
    """Returns the frozen weights of a state dict, and the others."""

    def is_frozen(name: str) -> bool:
        if trainable_blocks is None or not name.startswith(BACKBONE_PREFIX):
            return False
        return trainable_blocks == 0 or get_layer_decay_exponent(name, config) > trainable_blocks

    frozen = {name: value for name, value in weights.items() if is_frozen(name)}
    return frozen, {name: value for name, value in weights.items() if name not in frozen}


@with_full_precision
def forward_frozen(model: BIACNet, images: Images, trainable_blocks: int) -> Array:
    """Returns the hidden state at the split. `model` must be in evaluation mode."""
    backbone = model.backbone
    if not isinstance(backbone, StagedBackbone):
        return backbone(images)
    indices = range(backbone.config.block_count - trainable_blocks)
    return backbone.forward_blocks(backbone.forward_stem(images), indices)


@with_full_precision
def forward_trainable(
    model: BIACNet,
    hidden: Array,
    trainable_blocks: int,
    dropout_keys: PRNGKeyArray | None = None,
    drop_path_rate: float = 0,
    patch_dropout_rate: float = 0,
) -> Logits:
    """Continues `forward_frozen` to the logits. A positive rate needs `dropout_keys`."""
    backbone, features = model.backbone, hidden.astype("float32")
    if isinstance(backbone, StagedBackbone):
        block_count = backbone.config.block_count
        indices = range(block_count - trainable_blocks, block_count)
        inputs = model.sample_backbone_inputs(dropout_keys, drop_path_rate)
        if patch_dropout_rate:
            assert dropout_keys is not None
            features = backbone.drop_patches(features, dropout_keys, patch_dropout_rate)
        features = backbone.forward_output(backbone.forward_blocks(features, indices, **inputs))
    validate_feature_shape(model.config, features.shape)
    return model.forward_head(model.refine_features(features).fused, dropout_keys)


def trace_frozen_layers(
    config: ModelConfig, trainable_blocks: int
) -> tuple[tuple[int, ...], list[str]]:
    """Returns the shape of one image's hidden state, and the weights that `forward_frozen` reads.

    Raises `UserError` if one of those would be trained, since its gradient would be lost.
    """
    weights = dict(sorted(get_abstract_state(config).items()))  # The order of JAX's flattening.
    image = jax.ShapeDtypeStruct((1, config.image_size, config.image_size, 3), "float32")
    traced = jax.make_jaxpr(
        lambda weights, image: forward_frozen(build_model(config, weights), image, trainable_blocks)
    )(weights, image)
    read_ids = {id(variable) for equation in traced.eqns for variable in equation.invars}
    variables = zip(weights, traced.jaxpr.invars[:-1], strict=True)
    names = [name for name, variable in variables if id(variable) in read_ids]
    _, trained = split_frozen_weights(config, weights, trainable_blocks)
    if misplaced := [name for name in names if name in trained]:
        raise UserError(
            f"With train.trainable_blocks={trainable_blocks}, the frozen layers of "
            f"{config.backbone} read {format_truncated_list(misplaced, 3)}. Its "
            f"get_layer_decay_exponent must be above {trainable_blocks} for these weights."
        )
    return traced.out_avals[0].shape[1:], names

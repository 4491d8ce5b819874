"""The forward and backward pass over one batch, with gradient accumulation."""

from collections.abc import Collection
from dataclasses import replace

import jax
import optax
from einops import rearrange
from jaxtyping import Array, Float, PRNGKeyArray

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.models.freezing import forward_frozen, forward_trainable, split_frozen_weights
from biacnet_jax.models.options import PORTABLE_OPTIONS, ComputeOptions
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.models.weights import Weights, build_model, get_state_dict, resample_weights
from biacnet_jax.training.optimizer import BACKBONE, HEAD, select_parameter_groups
from biacnet_jax.training.train_state import split_weights

_MicroBatch = tuple[Array, ...]
"""The inputs, the loss targets and one dropout key per image."""


def compute_loss_and_gradients(
    metadata: ModelMetadata,
    weights: Weights,
    inputs: Array,
    loss_targets: Float[Array, "B ..."],
    dropout_key: PRNGKeyArray,
    *,
    options: ComputeOptions = PORTABLE_OPTIONS,
    groups: Collection[str] = (BACKBONE, HEAD),
    accumulation_steps: int = 1,
    drop_path_rate: float = 0,
    patch_dropout_rate: float = 0,
    trainable_blocks: int | None = None,
    is_hidden_state: bool = False,
    unroll: bool = False,
) -> tuple[Array, Weights, Weights]:
    """Returns the loss, the gradients of the parameters in `groups`, and the new batch statistics.

    `inputs` holds images, whose size may differ from the model's, or, with `is_hidden_state`, the
    output of the layers that `trainable_blocks` freezes. Frozen weights are in no result.

    `accumulation_steps` must divide the batch size. It does not change the result, and must be 1 if
    batch statistics are updated. With `unroll`, the program has a copy of the model per
    micro-batch in place of a loop.
    """
    architecture = metadata.architecture
    if not is_hidden_state:
        architecture = replace(architecture, image_size=inputs.shape[1])
    params, batch_stats = split_weights(
        split_frozen_weights(architecture, weights, trainable_blocks)[1]
    )

    if patch_dropout_rate and trainable_blocks is None:
        # Split after the stem, which is in `params` and so still gets its gradient.
        trainable_blocks = get_backbone_config(architecture).block_count

    def compute_loss(params: Weights, micro_batch: _MicroBatch) -> tuple[Array, Weights]:
        inputs, loss_targets, keys = micro_batch
        model = build_model(architecture, resample_weights(architecture, weights | params), options)
        if trainable_blocks is None:
            model.train()
            logits = model(inputs, keys, drop_path_rate)
        else:
            hidden = inputs if is_hidden_state else forward_frozen(model, inputs, trainable_blocks)
            model.train()
            if trainable_blocks == 0:  # The layers after the last block are frozen too.
                model.backbone.eval()
            logits = forward_trainable(
                model, hidden, trainable_blocks, keys, drop_path_rate, patch_dropout_rate
            )
        updated = get_state_dict(model)
        loss = metadata.task.compute_loss(logits, loss_targets)
        return loss, {name: updated[name] for name in batch_stats}

    value_and_grad = jax.value_and_grad(compute_loss, has_aux=True)
    params = select_parameter_groups(params, groups)
    batch = (inputs, loss_targets, jax.random.split(dropout_key, len(inputs)))
    if accumulation_steps == 1:
        (loss, new_batch_stats), gradients = value_and_grad(params, batch)
        return loss, gradients, new_batch_stats

    def accumulate_gradients(total: Weights, micro_batch: _MicroBatch) -> tuple[Weights, Array]:
        if unroll:  # Otherwise XLA may interleave the micro-batches, which saves no memory.
            total, micro_batch = jax.lax.optimization_barrier((total, micro_batch))
        (loss, _), gradients = value_and_grad(params, micro_batch)
        return optax.tree.add(total, gradients), loss

    # Micro-batch i holds the examples i, i + P, i + 2P, ... (P = accumulation_steps). With this
    # strided layout, every micro-batch stays sharded across all devices along the batch axis.
    stacked = tuple(rearrange(x, "(b P) ... -> P b ...", P=accumulation_steps) for x in batch)
    gradients, losses = jax.lax.scan(
        accumulate_gradients, optax.tree.zeros_like(params), stacked, unroll=unroll
    )
    # `loss_targets` is normalized over the whole batch, so the micro-batches are summed.
    return losses.sum(), gradients, {}

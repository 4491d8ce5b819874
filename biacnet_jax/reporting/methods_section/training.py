"""Describes a run's training recipe and model selection."""

from collections.abc import Iterator, Mapping, Sequence

from biacnet_jax import __version__
from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import ModelConfig
from biacnet_jax.config.resolved import ResolvedConfig, ResolvedTrainConfig
from biacnet_jax.errors import format_count
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.reporting.methods_section.augmentation import describe_augmentation
from biacnet_jax.reporting.methods_section.formatting import (
    format_image_size,
    format_number,
    format_percentage,
    join_phrases,
)
from biacnet_jax.tasks import Task

_INITIALIZATIONS = {
    "local_stream": "the local stream was initialized with identity kernels",
    "classifier": "the classification layer was initialized to zero",
}
_PRECISION_NAMES = {"float32": "float32 precision", "bfloat16": "bfloat16 mixed precision"}


def describe_training(run: RunDirectory, metadata: ModelMetadata) -> Iterator[str]:
    """Yields the sentences on the training of `run`, with its defaults as they were resolved."""
    config, history = run.read_resolved_config(), run.read_history()
    yield from _describe_optimization(config.train, metadata.architecture, len(history))
    yield from _describe_learning_rate(config.train, metadata.architecture, len(history))
    neutral_layers = run.read_stored_settings().neutral_layers
    if phrases := [text for name, text in _INITIALIZATIONS.items() if name in neutral_layers]:
        yield f"{join_phrases(phrases).capitalize()}."
    yield from _describe_sampling_and_loss(config)
    yield from _describe_regularization(config.train, metadata.architecture.dropout)
    yield from describe_augmentation(config)
    yield from _describe_progressive_resizing(config.train, len(history))
    yield _describe_model_selection(history, config.train.epochs, metadata.task)
    yield _describe_software(run.read_versions())


def _describe_optimization(
    train: ResolvedTrainConfig, model: ModelConfig, epoch_count: int
) -> Iterator[str]:
    duration = format_count(epoch_count, "epoch")
    if epoch_count < train.epochs:
        duration = f"{epoch_count} of {train.epochs} scheduled epochs"
    action = "fine-tuned" if model.pretrained else "trained from scratch"
    if train.trainable_blocks == 0:
        action = "trained"
    yield (
        f"The model was {action} for {duration} with a batch size of {train.batch_size}, in "
        f"{_PRECISION_NAMES[train.precision]} and with random seed {train.seed}."
    )
    yield from _describe_freezing(train, model, epoch_count)
    parameters = "all parameters" if train.trainable_blocks is None else "all trained parameters"
    scope = parameters if train.weight_decay_on == "all" else "weight matrices and kernels"
    decay = f"a weight decay of {format_number(train.weight_decay)} on {scope}"
    text = f"The optimizer was AdamW with {decay if train.weight_decay else 'no weight decay'}"
    if train.clip_norm:
        text += f", and gradients were clipped to a global norm of {train.clip_norm:g}"
    yield f"{text}."


def _describe_freezing(
    train: ResolvedTrainConfig, model: ModelConfig, epoch_count: int
) -> Iterator[str]:
    if not _is_backbone_trained(train, epoch_count):
        yield "The backbone's parameters were frozen throughout."
    else:
        if train.trainable_blocks:
            yield (
                f"Only {describe_trained_blocks(model, train.trainable_blocks)} and all later "
                "layers were trained; the earlier layers were frozen."
            )
        if train.freeze_epochs:
            epochs = "epoch" if train.freeze_epochs == 1 else f"{train.freeze_epochs} epochs"
            yield f"The backbone's parameters were frozen for the first {epochs}."
    if train.trainable_blocks is not None and get_backbone_config(model).has_batch_statistics:
        scope = "backbone"
        if train.trainable_blocks:
            scope = f"layers before {describe_trained_blocks(model, train.trainable_blocks)}"
        yield f"Batch normalization in the {scope} used and kept its pretrained running statistics."


def describe_trained_blocks(model: ModelConfig, trainable_blocks: int) -> str:
    """Returns a phrase such as "the last 2 of the backbone's 12 transformer blocks"."""
    blocks = format_count(get_backbone_config(model).block_count, _get_block_noun(model))
    return f"the last {f'{trainable_blocks} ' * (trainable_blocks > 1)}of the backbone's {blocks}"


def _get_block_noun(model: ModelConfig) -> str:
    return "transformer block" if get_backbone_config(model).has_attention else "stage"


def _is_backbone_trained(train: ResolvedTrainConfig, epoch_count: int) -> bool:
    return train.trainable_blocks != 0 and train.freeze_epochs < epoch_count


def _describe_learning_rate(
    train: ResolvedTrainConfig, model: ModelConfig, epoch_count: int
) -> Iterator[str]:
    learning_rate = format_number(train.learning_rate)
    warmup = f"linear warm-up over the first {format_percentage(train.warmup)} of the steps"
    if train.schedule == "cosine" and train.warmup:
        yield (
            f"The learning rate followed a cosine schedule with {warmup} and a peak of "
            f"{learning_rate}."
        )
    elif train.schedule == "cosine":
        yield f"The learning rate followed a cosine schedule that started at {learning_rate}."
    else:
        text = f"The learning rate was {learning_rate}"
        if train.step_factor != 1 and train.step_epochs < train.epochs:
            period = "epoch" if train.step_epochs == 1 else f"{train.step_epochs} epochs"
            text += f" and was multiplied by {train.step_factor:g} every {period}"
        yield f"{text}, with {warmup}." if train.warmup else f"{text}."
    if model.pretrained and train.layer_decay != 1 and _is_backbone_trained(train, epoch_count):
        yield (
            "Layer-wise learning-rate decay was applied to the backbone, with a factor of "
            f"{train.layer_decay:g} per {_get_block_noun(model)}."
        )


def _describe_sampling_and_loss(config: ResolvedConfig) -> Iterator[str]:
    train, augment = config.train, config.augment
    if train.balance:
        yield (
            "Class-balanced sampling drew each image at a rate proportional to "
            f"{_describe_class_weight(train.balance)}, cycling through each class without "
            "replacement."
        )
    elif train.sampler_power:
        yield (
            "Images were sampled with replacement, with probabilities proportional to "
            f"{_describe_class_weight(train.sampler_power)}."
        )
    elif train.sampler_power is not None:
        yield "Images were sampled uniformly with replacement."
    if not train.class_weight_power:
        yield "The loss function was cross-entropy."
        return
    is_mixing = augment.enabled and (augment.mixup or augment.cutmix)
    yield (
        "The loss function was weighted cross-entropy, with each image weighted by "
        f"{_describe_class_weight(train.class_weight_power)}"
        f"{'; mixed batches were unweighted' if is_mixing else ''}."
    )


def _describe_class_weight(power: float) -> str:
    if power == 0.5:
        return "the inverse square root of its class frequency"
    exponent = "" if power == 1 else f" raised to the power of {power:g}"
    return f"its inverse class frequency{exponent}"


def _describe_regularization(train: ResolvedTrainConfig, dropout_rate: float) -> Iterator[str]:
    if dropout_rate:
        yield f"Dropout with a rate of {dropout_rate:g} preceded the classification layer."
    if train.patch_dropout:
        block = "first block" if train.trainable_blocks is None else "first trained block"
        yield (
            "During training, patch dropout removed a random "
            f"{format_percentage(train.patch_dropout)} of each image's patch tokens before the "
            f"{block}."
        )
    if train.stochastic_depth:
        yield (
            "Stochastic depth was applied with a drop rate that increased linearly from 0 in the "
            f"first block to {train.stochastic_depth:.3g} in the last"
            f"{'; frozen blocks were never dropped' if train.trainable_blocks else ''}."
        )


def _describe_progressive_resizing(train: ResolvedTrainConfig, epoch_count: int) -> Iterator[str]:
    if not train.initial_image_size:
        return
    steps = f"the first {format_percentage(train.small_steps)} of the training steps"
    image_size = format_image_size(train.initial_image_size)
    if epoch_count < train.epochs:  # The run may never have reached the full resolution.
        yield f"Progressive resizing was scheduled, with {image_size} in {steps}."
    else:
        yield (
            f"With progressive resizing, {steps} used {image_size}, and the remaining steps the "
            "full resolution."
        )


def _describe_model_selection(
    history: Sequence[Mapping[str, str]], scheduled_epochs: int, task: Task
) -> str:
    if not history[-1][f"val_{task.selection_metric}"]:
        return (
            "The validation set contained a single class, so the checkpoint of the last epoch was "
            "used."
        )
    criterion = f"The checkpoint with the highest validation {task.selection_metric_title}"
    if len(history) < scheduled_epochs:  # The history may be newer than the stored model.
        return f"{criterion} at the time of the last save was selected."
    epoch = find_best_epoch(history, task.selection_metric)["epoch"]
    return f"{criterion} (epoch {epoch}) was selected."


def _describe_software(versions: Mapping[str, str]) -> str:
    software = f"biacnet-jax {versions['biacnet-jax']} and JAX {versions['jax']}"
    if versions["biacnet-jax"] == __version__:
        return f"Training was performed with {software}."
    # A later release may have resumed the run, which its files do not record.
    return f"Training was started with {software}; the evaluation used biacnet-jax {__version__}."

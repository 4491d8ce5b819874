"""The `train` section of the config."""

from typing import Literal

from biacnet_jax.config.validation import (
    DeviceName,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    ProperFraction,
    Seed,
    config_section,
)
from biacnet_jax.errors import UserError

Precision = Literal["auto", "float32", "bfloat16"]


@config_section("train.")
class TrainConfig:
    """The optimization, the sampling of examples, and the hardware.

    Raises:
        UserError: A key is unknown, a value is invalid, or two settings conflict.
    """

    epochs: PositiveInt = 20
    """Number of epochs. Each samples as many images as the training split holds."""
    batch_size: PositiveInt = 32
    """Batch size, in total over all devices. Every batch is full, including an epoch's last."""
    micro_batch_size: PositiveInt | None = None
    """Gradient accumulation: the maximum number of images per device and micro-batch. It [saves
    memory](performance.md#memory) and does not change the result. If unset, it is small on a CPU.
    Not available while BatchNorm layers train, as in a ResNet or a DenseNet."""
    rematerialise: bool = False
    """Gradient checkpointing (rematerialization): recompute each block in the backward pass, which
    saves memory and costs time."""
    learning_rate: PositiveFloat = 5e-4
    """Peak learning rate of AdamW, for the layers after the backbone."""
    layer_decay: PositiveFraction = 0.8
    """Layer-wise learning-rate decay: the factor for each block of a ViT, or stage of another
    backbone, toward the input. It is ignored without pretrained weights."""
    schedule: Literal["cosine", "step"] = "cosine"
    """Learning-rate schedule: `cosine` or `step` decay."""
    warmup: ProperFraction = 0.1
    """Linear warmup of the learning rate, as a fraction of all steps."""
    step_epochs: PositiveInt = 5
    """Step decay: the number of epochs between two reductions of the learning rate."""
    step_factor: PositiveFraction = 0.9
    """Step decay: the factor of each reduction of the learning rate."""
    weight_decay: NonNegativeFloat = 0.05
    """Weight decay of AdamW."""
    weight_decay_on: Literal["matrices", "all"] = "matrices"
    """Weight decay mask: `matrices` for the kernels of linear and convolution layers, or `all`
    parameters."""
    clip_norm: PositiveFloat | None = 1.0
    """Gradient clipping: the maximum global norm, or `none` for no clipping."""
    stochastic_depth: ProperFraction | None = None
    """Stochastic depth (drop path): the probability that an image skips a residual branch of the
    backbone's last block or layer. It falls linearly to 0 in the first block, and frozen
    blocks are never skipped. If unset, it depends on `epochs`: 0 for up to 5, the backbone's
    `default_drop_path_rate` (0.2, or 0 for a DenseNet) for 20 or more, and linear in between. Not
    available for a ResNet."""
    patch_dropout: ProperFraction = 0.0
    """Patch dropout: the fraction of each image's patch tokens that a training step removes at
    random before the first trained block. It also applies to fixed `views`, and shortens the step.
    It needs `model.class_token`, a ViT without rotary positions, and a trained block."""
    balance: Fraction | None = None
    """Class-balanced sampling: an image in a class of n_k images is sampled with the weight
    (N / n_k) to this power, from 0 (no balancing) to 1 (equal classes). If unset, it is 0.5, or 0
    if `class_weight_power` or `sampler_power` is used. It can be combined with
    `class_weight_power`, but not with `sampler_power`."""
    class_weight_power: NonNegativeFloat = 0.0
    """Class weights in the loss: the exponent γ of (N / n_k)^γ, with the counts of the training
    split. 0 disables them."""
    sampler_power: NonNegativeFloat | None = None
    """Weighted random sampling with replacement, as in the reference implementation: the exponent
    of the weights (N / n_k)."""
    small_steps: ProperFraction = 0.7
    """Progressive resizing: the fraction of steps, at the start of the run, that use smaller images
    and so take less time. It is below 1, and 0 disables it. Fixed `views` disable it too."""
    small_size: PositiveFraction = 0.7
    """Progressive resizing: the initial image size as a fraction of `model.image_size`. The size is
    rounded to one that suits the backbone, such as a multiple of a ViT's patch size, and is at
    least 64 pixels."""
    new_layers: Literal["neutral", "random"] = "neutral"
    """Initialization of the new layers: `neutral` starts the local stream as the identity and the
    classifier at zero, and `random` is PyTorch's default."""
    freeze_epochs: NonNegativeInt = 0
    """Backbone freezing: the number of initial epochs that train only the layers after the
    backbone. BatchNorm statistics are still updated, as in PyTorch, except in the layers that
    `trainable_blocks` freezes."""
    trainable_blocks: NonNegativeInt | None = None
    """[Partial fine-tuning](training.md#frozen-blocks): only the last N blocks of a ViT, or stages
    of another backbone, are trained. 0 freezes the whole backbone. If unset, all of it trains."""
    views: PositiveInt | None = 4
    """With `trainable_blocks`: the number of [fixed views](training.md#fixed-views) of each
    training image, of which the first is not augmented. With `none`, every step augments anew and
    runs the frozen layers."""
    feature_cache: bool = True
    """With `trainable_blocks`: store the output of the frozen layers in the [feature
    cache](images.md#the-feature-cache). If false, it is recomputed for every use, with the same
    result."""
    seed: Seed = 0
    """Random seed for initialization, sampling order, augmentation and dropout."""
    evaluate_test: bool = True
    """Test-set evaluation. If false, the run ends with its validation metrics, and predicts no test
    image."""
    device: DeviceName = "auto"
    """Device: `auto` and `cuda` use every GPU, `cuda:N` one, and `cpu` none. Without a GPU, `cuda`
    falls back to the CPU with a warning."""
    workers: NonNegativeInt = 2
    """Number of data-loading threads that prefetch batches."""
    precision: Precision = "auto"
    """Mixed precision: `bfloat16` or `float32`. `auto` selects `bfloat16` if the hardware has
    instructions for it. The weights are always float32."""
    checkpoint_minutes: NonNegativeFloat = 10.0
    """Checkpoint interval: the maximum training time, in minutes, that a killed run loses.
    [Checkpoints](training.md#stopping-and-resuming) are more frequent if they cost little."""

    def __post_init__(self) -> None:
        if self.balance and self.sampler_power is not None:
            raise UserError(
                "train.balance and train.sampler_power both control the sampling. Set one to none."
            )
        if self.patch_dropout and self.trainable_blocks == 0:
            raise UserError(
                "train.patch_dropout precedes the first trained block, and "
                "train.trainable_blocks=0 leaves none. Set train.patch_dropout=0."
            )

    @property
    def has_fixed_views(self) -> bool:
        """Whether the steps read the frozen features of fixed views, in place of images."""
        return self.trainable_blocks is not None and self.views is not None

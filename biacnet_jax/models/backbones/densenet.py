"""The DenseNet backbones, as defined by torchvision and timm."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BackboneConfig
from biacnet_jax.models.backbones.drop_path import DropPathMask, sample_drop_path_mask
from biacnet_jax.models.backbones.resnet import ConvNorm
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.batch_norm import BatchNorm, Statistics, apply_relu, compute_statistics
from biacnet_jax.models.convolution import convolve
from biacnet_jax.models.layers import FeatureMap, Images
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.pooling import apply_average_pool, apply_max_pool
from weights_conversion.densenet import DenseNetKeyMapping

_STEM_STRIDE = 4
_he_normal = nnx.initializers.variance_scaling(2, "fan_in", "normal")


@dataclass(frozen=True)
class DenseNetConfig(BackboneConfig):
    """A DenseNet-BC. A stage is a dense block and, except for the last, the transition after it."""

    growth_rate: int
    """The number of channels that each dense layer appends. The stem has twice as many."""
    block_config: tuple[int, ...]
    """The number of dense layers in each stage."""
    bn_size: int = 4
    """The width of a dense layer's bottleneck, as a multiple of `growth_rate`."""

    has_batch_statistics = True
    supports_drop_path = True
    default_drop_path_rate = 0.0

    def __post_init__(self) -> None:
        for name in ("growth_rate", "block_config", "bn_size"):
            value = getattr(self, name)
            if min(value if isinstance(value, tuple) else (value,), default=0) < 1:
                raise UserError(f"A DenseNet's {name} must be positive, but is {value}.")

    @property
    def num_features(self) -> int:
        channels = 2 * self.growth_rate
        for depth in self.block_config[:-1]:
            channels = (channels + depth * self.growth_rate) // 2
        return channels + self.block_config[-1] * self.growth_rate

    @property
    def output_stride(self) -> int:
        return _STEM_STRIDE << (self.block_count - 1)

    @property
    def block_count(self) -> int:
        return len(self.block_config)

    @property
    def key_mapping(self) -> DenseNetKeyMapping:
        return DenseNetKeyMapping(self.growth_rate, self.block_config, self.bn_size)

    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> "DenseNet":
        return DenseNet(self, options=options, rngs=rngs)

    def get_grid_size(self, image_size: int) -> int:
        # The stem rounds an odd size up, and each transition rounds it down.
        grid_size = math.ceil(image_size / _STEM_STRIDE) >> (self.block_count - 1)
        if not grid_size:
            raise UserError(
                f"model.image_size={image_size} is too small for this DenseNet. "
                f"Use {self.output_stride} or more."
            )
        return grid_size

    def get_layer_decay_exponent(self, weight_name: str) -> int:
        match weight_name.split("."):
            case ["stages" | "transitions", stage_index, *_]:
                return self.block_count - int(stage_index)
            case ["norm", _]:
                return 0
        return self.block_count + 1


DENSENET_CONFIGS = {
    "densenet121": DenseNetConfig(32, (6, 12, 24, 16), pretrained_tag="ra_in1k"),
    "densenet161": DenseNetConfig(48, (6, 12, 36, 24), pretrained_tag="tv_in1k"),
    "densenet169": DenseNetConfig(32, (6, 12, 32, 32), pretrained_tag="tv_in1k"),
    "densenet201": DenseNetConfig(32, (6, 12, 48, 32), pretrained_tag="tv_in1k"),
}


class NormConv(nnx.Module):
    """BatchNorm and ReLU, then a convolution without bias that preserves the size."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.options = options
        self.norm = BatchNorm(in_channels, options=options, rngs=rngs)
        kernel_shape = (kernel_size, kernel_size, in_channels, out_channels)
        self.kernel = nnx.Param(_he_normal(rngs.params(), kernel_shape))

    def __call__(self, x: FeatureMap, statistics: Statistics | None = None) -> FeatureMap:
        return self.convolve(apply_relu(self.norm(x, statistics), self.options))

    def convolve(self, x: FeatureMap) -> FeatureMap:
        return convolve(x, self.kernel[...], 1, len(self.kernel) // 2, self.options)


class Transition(NormConv):
    def __call__(self, x: FeatureMap, statistics: Statistics | None = None) -> FeatureMap:
        if self.options.convolution == "native":  # The published order, whose FLOPs are reported.
            return apply_average_pool(super().__call__(x, statistics))
        # Average pooling commutes with the 1×1 convolution, and leaves it a quarter of the work.
        return self.convolve(apply_average_pool(apply_relu(self.norm(x, statistics), self.options)))


class DenseLayer(nnx.Module):
    def __init__(
        self, in_channels: int, config: DenseNetConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> None:
        create_layer = partial(NormConv, options=options, rngs=rngs)
        mid_channels = config.bn_size * config.growth_rate
        self.bottleneck = create_layer(in_channels, mid_channels, kernel_size=1)
        self.spatial = create_layer(mid_channels, config.growth_rate, kernel_size=3)

    def __call__(
        self,
        features: list[FeatureMap],
        statistics: Statistics | None,
        drop_path_scale: Float[Array, " B"] | None,
    ) -> FeatureMap:
        """Returns the new features, given all earlier ones of the stage and their statistics."""
        apply = _apply_bottleneck_with_remat if statistics else DenseLayer.apply_bottleneck
        x = self.spatial(apply(self, features, statistics))
        return (
            x
            if drop_path_scale is None
            else (x * drop_path_scale[:, None, None, None]).astype(x.dtype)
        )

    def apply_bottleneck(
        self, features: list[FeatureMap], statistics: Statistics | None
    ) -> FeatureMap:
        return self.bottleneck(jnp.concatenate(features, -1), statistics)


# Training recomputes the concatenation and its normalization, which would otherwise take memory
# quadratic in the depth. It repeats no matmul.
_apply_bottleneck_with_remat = nnx.remat(DenseLayer.apply_bottleneck)
_call_layer_with_remat = nnx.remat(DenseLayer.__call__)


class DenseNet(StagedBackbone):
    config: DenseNetConfig

    def __init__(self, config: DenseNetConfig, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.config, self.options = config, options
        channels = 2 * config.growth_rate
        self.stem = ConvNorm(3, channels, kernel_size=7, stride=2, options=options, rngs=rngs)
        self.stages = nnx.List[nnx.List[DenseLayer]]()
        self.transitions = nnx.List[Transition]()
        for stage_index, depth in enumerate(config.block_config):
            layers = []
            for _ in range(depth):
                layers.append(DenseLayer(channels, config, options=options, rngs=rngs))
                channels += config.growth_rate
            self.stages.append(nnx.List(layers))
            if stage_index < config.block_count - 1:
                self.transitions.append(
                    Transition(channels, channels // 2, kernel_size=1, options=options, rngs=rngs)
                )
                channels //= 2
        self.norm = BatchNorm(channels, options=options, rngs=rngs)

    def sample_drop_path_mask(self, keys: PRNGKeyArray, rate: float) -> DropPathMask:
        return sample_drop_path_mask(keys, rate, sum(self.config.block_config), branch_count=1)

    def forward_stem(self, images: Images) -> FeatureMap:
        return apply_relu(apply_max_pool(self.stem(images), self.options), self.options)

    def forward_blocks(
        self, x: FeatureMap, indices: range, drop_path_mask: DropPathMask | None = None
    ) -> FeatureMap:
        for index in indices:
            x = self._forward_stage(x.astype(self.options.dtype), index, drop_path_mask)
        return x

    def _forward_stage(self, x: FeatureMap, index: int, mask: DropPathMask | None) -> FeatureMap:
        call_layer = _call_layer_with_remat if self.options.remat else DenseLayer.__call__
        # Every later layer normalizes the same features, so their statistics are computed once.
        is_training = not self.stages[index][0].bottleneck.norm.use_running_average
        statistics = compute_statistics(x, self.options) if is_training else None
        features = [x]
        first_layer_index = sum(self.config.block_config[:index])
        for layer_index, layer in enumerate(self.stages[index], first_layer_index):
            drop_path_scale = None if mask is None else mask[layer_index, 0]
            x = call_layer(layer, features, statistics, drop_path_scale)
            features.append(x)
            if statistics:
                new_statistics = compute_statistics(x, self.options)
                statistics = jax.tree.map(jnp.append, statistics, new_statistics)
        x = jnp.concatenate(features, -1)
        return self.transitions[index](x, statistics) if index < len(self.transitions) else x

    def forward_output(self, x: FeatureMap) -> FeatureMap:
        return nnx.relu(self.norm(x))

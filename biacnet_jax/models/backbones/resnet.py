"""The ResNet backbones, as defined by torchvision and timm."""

from dataclasses import dataclass
from functools import partial

from flax import nnx

from biacnet_jax.config import ModelConfig
from biacnet_jax.models.backbones.base import BackboneConfig
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.batch_norm import BatchNorm, apply_relu
from biacnet_jax.models.convolution import convolve
from biacnet_jax.models.layers import FeatureMap, Images
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.pooling import apply_max_pool
from weights_conversion.resnet import ResNetKeyMapping

_he_normal = nnx.initializers.variance_scaling(2, "fan_out", "normal")


@dataclass(frozen=True)
class ResNetConfig(BackboneConfig):
    depths: tuple[int, ...]
    """The number of residual blocks in each of the four stages."""
    bottleneck: bool

    has_batch_statistics = True

    @property
    def num_features(self) -> int:
        return 2048 if self.bottleneck else 512

    @property
    def output_stride(self) -> int:
        # The stem has stride 4, and each stage after the first has stride 2.
        return 4 * 2 ** sum(depth > 0 for depth in self.depths[1:])

    @property
    def block_count(self) -> int:
        return len(self.depths)

    @property
    def key_mapping(self) -> ResNetKeyMapping:
        return ResNetKeyMapping(self.depths, self.bottleneck)

    def create_module(
        self, model_config: ModelConfig, *, options: ComputeOptions, rngs: nnx.Rngs
    ) -> "ResNet":
        return ResNet(self, options=options, rngs=rngs)

    def get_layer_decay_exponent(self, weight_name: str) -> int:
        match weight_name.split("."):
            case ["stages", stage_index, *_]:
                return len(self.depths) - int(stage_index)
        return len(self.depths) + 1


RESNET_CONFIGS = {
    "resnet18": ResNetConfig((2, 2, 2, 2), bottleneck=False, pretrained_tag="a1_in1k"),
    "resnet34": ResNetConfig((3, 4, 6, 3), bottleneck=False, pretrained_tag="a1_in1k"),
    "resnet50": ResNetConfig((3, 4, 6, 3), bottleneck=True, pretrained_tag="a1_in1k"),
    # tv2_in1k is timm's copy of the torchvision weights that the reference implementation uses.
    "resnet101": ResNetConfig((3, 4, 23, 3), bottleneck=True, pretrained_tag="tv2_in1k"),
    "resnet152": ResNetConfig((3, 8, 36, 3), bottleneck=True, pretrained_tag="a1h_in1k"),
}


class ConvNorm(nnx.Module):
    """A convolution without bias in `options.dtype`, then BatchNorm in float32."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        *,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride, self.options = stride, options
        kernel_shape = (kernel_size, kernel_size, in_channels, out_channels)
        self.kernel = nnx.Param(_he_normal(rngs.params(), kernel_shape))
        self.norm = BatchNorm(out_channels, options=options, rngs=rngs)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        padding = len(self.kernel) // 2
        return self.norm(convolve(x, self.kernel[...], self.stride, padding, self.options))


class ResidualBlock(nnx.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        bottleneck: bool,
        options: ComputeOptions,
        rngs: nnx.Rngs,
    ) -> None:
        self.options = options
        create_layer = partial(ConvNorm, options=options, rngs=rngs)
        if bottleneck:
            mid_channels = out_channels // 4
            layers = [
                create_layer(in_channels, mid_channels, kernel_size=1, stride=1),
                create_layer(mid_channels, mid_channels, kernel_size=3, stride=stride),
                create_layer(mid_channels, out_channels, kernel_size=1, stride=1),
            ]
        else:
            layers = [
                create_layer(in_channels, out_channels, kernel_size=3, stride=stride),
                create_layer(out_channels, out_channels, kernel_size=3, stride=1),
            ]
        self.layers = nnx.List(layers)
        self.shortcut = (
            None
            if in_channels == out_channels
            else create_layer(in_channels, out_channels, kernel_size=1, stride=stride)
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        first_layer, *other_layers = self.layers
        residual = first_layer(x)
        for layer in other_layers:
            residual = layer(apply_relu(residual, self.options))
        return apply_relu(residual + (self.shortcut(x) if self.shortcut else x), self.options)


_call_block_with_remat = nnx.remat(ResidualBlock.__call__)


class ResNet(StagedBackbone):
    def __init__(self, config: ResNetConfig, *, options: ComputeOptions, rngs: nnx.Rngs) -> None:
        self.config, self.options = config, options
        in_channels = 64
        self.stem = ConvNorm(3, in_channels, kernel_size=7, stride=2, options=options, rngs=rngs)
        self.stages = nnx.List[nnx.List[ResidualBlock]]()
        create_block = partial(
            ResidualBlock, bottleneck=config.bottleneck, options=options, rngs=rngs
        )
        for stage_index, depth in enumerate(config.depths):
            out_channels, blocks = config.num_features * 2**stage_index // 8, []
            for block_index in range(depth):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                blocks.append(create_block(in_channels, out_channels, stride))
                in_channels = out_channels
            self.stages.append(nnx.List(blocks))

    def forward_stem(self, images: Images) -> FeatureMap:
        return apply_relu(apply_max_pool(self.stem(images), self.options), self.options)

    def forward_blocks(self, x: FeatureMap, indices: range) -> FeatureMap:
        call_block = _call_block_with_remat if self.options.remat else ResidualBlock.__call__
        for index in indices:
            for block in self.stages[index]:
                x = call_block(block, x)
        return x

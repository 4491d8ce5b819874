"""What ConvNeXt and Swin share: stages of residual blocks, each at half the previous resolution."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from einops import rearrange
from flax import nnx
from jaxtyping import PRNGKeyArray

from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BackboneConfig
from biacnet_jax.models.backbones.blocks import call_block
from biacnet_jax.models.backbones.drop_path import DropPathMask, sample_drop_path_mask
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.layers import FeatureMap
from biacnet_jax.models.options import ComputeOptions

STEM_STRIDE = 4


@dataclass(frozen=True)
class HierarchicalConfig(BackboneConfig):
    depths: tuple[int, ...]
    """The number of residual blocks in each of the four stages."""

    supports_drop_path = True
    has_convolutions = False  # On a CPU, no layer uses XLA's convolution.

    def __post_init__(self) -> None:
        self._validate_stage_values("depths")

    @property
    def output_stride(self) -> int:
        return STEM_STRIDE * 2 ** (len(self.depths) - 1)

    @property
    def block_count(self) -> int:
        return len(self.depths)

    def get_layer_decay_exponent(self, weight_name: str) -> int:
        match weight_name.split("."):
            case ["norm", *_]:
                return 0
            case ["stages", stage_index, *_]:
                return self.block_count - int(stage_index)
        return self.block_count + 1

    def _validate_stage_values(self, name: str) -> None:
        values = getattr(self, name)
        if len(values) != 4 or min(values) < 1:
            raise UserError(
                f"A {self.family_name} has four stages: {name} in model.backbone_args must be "
                f"four positive integers, but is {list(values)}."
            )

    def _validate_image_size(self, image_size: int) -> None:
        if image_size < self.output_stride:
            raise UserError(
                f"model.image_size={image_size} is too small for a {self.family_name}. "
                f"Use {self.output_stride} or more."
            )


class Stage(nnx.Module):
    def __init__(
        self, downsample: Callable[[FeatureMap], FeatureMap] | None, blocks: Iterable[nnx.Module]
    ) -> None:
        self.downsample = downsample
        self.blocks = nnx.List(blocks)


class HierarchicalBackbone(StagedBackbone):
    """Matmuls run in `options.dtype`; the residual stream and the norms stay in float32.

    A block is called with a feature map and its drop-path factors, of shape (branch_count, B).
    """

    config: HierarchicalConfig
    options: ComputeOptions
    stages: nnx.List[Stage]
    branch_count: ClassVar[int]

    def forward_blocks(
        self, x: FeatureMap, indices: range, drop_path_mask: DropPathMask | None = None
    ) -> FeatureMap:
        for stage_index in indices:
            stage = self.stages[stage_index]
            if stage.downsample:
                x = stage.downsample(x).astype("float32")
            for index, block in enumerate(stage.blocks, sum(self.config.depths[:stage_index])):
                block_mask = None if drop_path_mask is None else drop_path_mask[index]
                x = call_block(block, self.options, x, block_mask)
        return x

    def sample_drop_path_mask(self, keys: PRNGKeyArray, rate: float) -> DropPathMask:
        return sample_drop_path_mask(keys, rate, sum(self.config.depths), self.branch_count)


def extract_patches(x: FeatureMap, patch_size: int) -> FeatureMap:
    """Moves each patch into the channels. Like a strided convolution, it drops partial patches."""
    size = x.shape[1] // patch_size * patch_size
    pattern = "B (h p) (w q) C -> B h w (p q C)"
    return rearrange(x[:, :size, :size], pattern, p=patch_size, q=patch_size)

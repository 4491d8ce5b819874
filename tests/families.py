"""A tiny model of each backbone family, for tests of what every family must support."""

from tests.helpers import NO_STREAMS, make_model_config

_VIT = "embed_dim=32,depth=2,num_heads=2,patch_size=14"
FAMILIES = {
    "dinov2": ("vit_small_patch14_reg4_dinov2", _VIT, 56),
    "dinov3": ("vit_small_patch16_dinov3", _VIT, 56),
    "convnext": ("convnext_tiny", "depths=[1,1,2,1],dims=[8,12,16,32]", 96),
    "swin": (
        "swin_tiny_patch4_window7_224",
        "depths=[1,2,1,1],embed_dim=4,num_heads=[1,2,2,4],window_size=3",
        96,
    ),
    "densenet": ("densenet121", "growth_rate=8,block_config=[1,3],bn_size=1", 40),
}
"""The backbone, its arguments and the image size."""


def get_family_settings(family):
    return dict(zip(("backbone", "backbone_args", "image_size"), FAMILIES[family], strict=True))


def make_family_config(family, has_streams=True, **changes):
    streams = {"steps": 1} if has_streams else NO_STREAMS
    return make_model_config(**get_family_settings(family) | streams | changes)

"""BIAC-Net and its backbones. Equation numbers are the paper's; feature maps are (B, h, w, C)."""

from biacnet_jax.models.backbones.base import Backbone, BackboneConfig
from biacnet_jax.models.backbones.staged import StagedBackbone
from biacnet_jax.models.biacnet import BIACNet, FeatureMaps
from biacnet_jax.models.options import ComputeOptions
from biacnet_jax.models.registry import list_backbones, register_backbone, unregister_backbone

__all__ = [
    "BIACNet",
    "Backbone",
    "BackboneConfig",
    "ComputeOptions",
    "FeatureMaps",
    "StagedBackbone",
    "list_backbones",
    "register_backbone",
    "unregister_backbone",
]

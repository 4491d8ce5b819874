"""The registry of backbones, by timm's architecture names."""

import difflib
import functools
import re

import jax

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX, BackboneConfig
from biacnet_jax.models.backbones.convnext import CONVNEXT_CONFIGS
from biacnet_jax.models.backbones.densenet import DENSENET_CONFIGS
from biacnet_jax.models.backbones.resnet import RESNET_CONFIGS
from biacnet_jax.models.backbones.swin import SWIN_CONFIGS
from biacnet_jax.models.backbones.vit_presets import VIT_CONFIGS

_BUILT_IN_BACKBONES: dict[str, BackboneConfig] = {
    **VIT_CONFIGS,
    **RESNET_CONFIGS,
    **DENSENET_CONFIGS,
    **CONVNEXT_CONFIGS,
    **SWIN_CONFIGS,
}
BACKBONES = dict(_BUILT_IN_BACKBONES)
# The last config of each name, even if it has been unregistered.
_previous_configs: dict[str, BackboneConfig] = {}


def register_backbone(name: str, config: BackboneConfig) -> None:
    """Makes a backbone available as `model.backbone=name` in this process.

    A model directory stores only the name, so a process that loads it must register it too.
    Registering a name again replaces its backbone, as when a notebook cell is rerun.

    Args:
        name: The architecture's name, of letters, digits, underscores and hyphens.
        config: The backbone's hyperparameters and capabilities.

    Raises:
        UserError: If `name` is invalid or belongs to a built-in backbone, or if `config` is not
            a `BackboneConfig` instance.
    """
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(
            f"The backbone name {name!r} is invalid. Use letters, digits, underscores and hyphens."
        )
    if not isinstance(config, BackboneConfig):
        raise UserError(f"config must be an instance of BackboneConfig, but is {config!r}.")
    if _BUILT_IN_BACKBONES.get(name, config) != config:
        raise UserError(f"{name} is a built-in backbone. Register yours under a different name.")
    if _previous_configs.get(name, config) != config:
        jax.clear_caches()  # Jitted functions are cached by a ModelConfig, which has only the name.
    BACKBONES[name] = _previous_configs[name] = config


def unregister_backbone(name: str) -> None:
    """Removes a backbone from the registry.

    Args:
        name: The name under which it is registered.

    Raises:
        UserError: If no backbone has that name.
    """
    del BACKBONES[parse_backbone_name(name)]


def list_backbones() -> list[str]:
    """Lists the registered backbones.

    Returns:
        Their names, in the order of registration.
    """
    return list(BACKBONES)


def parse_backbone_name(backbone: str, problem: str = "is not a registered backbone") -> str:
    """Returns the registered architecture in a name of the form `[OWNER/]ARCHITECTURE[.TAG]`."""
    name = backbone.split("/")[-1].split(".")[0]
    if name not in BACKBONES:
        nearest = difflib.get_close_matches(name, BACKBONES, n=1)
        suggestion = "".join(f"Did you mean {x}? " for x in nearest)
        raise UserError(
            f"{backbone} {problem}. {suggestion}biacnet_jax.list_backbones() lists the names. For "
            f"a custom backbone, call biacnet_jax.register_backbone({name!r}, config) first, or "
            "pass the file that does so with --import."
        )
    return name


def get_registered_backbone(name: str) -> BackboneConfig:
    """Returns the config that is registered as `[OWNER/]ARCHITECTURE[.TAG]`."""
    return BACKBONES[parse_backbone_name(name)]


def get_backbone_config(config: ModelConfig) -> BackboneConfig:
    """Returns the config of `config.backbone`, with `config.backbone_args` applied."""
    return _replace_arguments(get_registered_backbone(config.backbone), config.backbone_args)


def get_layer_decay_exponent(weight_name: str, config: ModelConfig) -> int:
    """Returns the power of `train.layer_decay` for a weight, which is 0 after the backbone."""
    if not weight_name.startswith(BACKBONE_PREFIX):
        return 0
    backbone_config = get_backbone_config(config)
    return backbone_config.get_layer_decay_exponent(weight_name.removeprefix(BACKBONE_PREFIX))


_replace_arguments = functools.cache(BackboneConfig.replace_arguments)

"""Reads what the keys and shapes of a PyTorch state dict show of its architecture."""

from typing import NamedTuple

import numpy as np

from biacnet_jax.config import ModelConfig
from biacnet_jax.errors import UserError
from biacnet_jax.models.backbones.base import BACKBONE_PREFIX, BackboneConfig
from biacnet_jax.models.registry import BACKBONES, get_backbone_config
from weights_conversion import ConversionError, KeyMapping, Naming
from weights_conversion.key_mapping import Match, StateDict, find_tensors, rename_keys
from weights_conversion.vit_layouts import Origin, to_timm_layout


class DetectedArchitecture(NamedTuple):
    tensors: StateDict
    """The state dict under the keys of `naming`, without buffers and pretraining heads."""
    naming: Naming
    origin: Origin | None
    family: dict[str, BackboneConfig]
    """The registered backbones of the tensors' family, by name."""
    match: Match


def detect_architecture(state_dict: StateDict) -> DetectedArchitecture:
    """Finds the family of a BIAC-Net checkpoint or of a published backbone."""
    head, backbone = _split_reference_checkpoint(state_dict)
    backbone, origin = (backbone, None) if head else to_timm_layout(backbone)
    families = _group_families()
    for key_mapping, family in families:
        tensors = key_mapping.normalize_state_dict(backbone)
        if match := _match_family(key_mapping, tensors, family):
            if not head:
                return DetectedArchitecture(tensors, match.library, origin, family, match)
            tensors = head | {BACKBONE_PREFIX + key: x for key, x in tensors.items()}
            return DetectedArchitecture(tensors, "reference", None, family, match)
    family_names = ", ".join(_get_family_name(family) for _, family in families)
    raise ConversionError(
        f"It is neither a BIAC-Net nor a supported backbone ({family_names}; in transformers' "
        f"format, only ViTs). Its first keys are: {', '.join(list(state_dict)[:5])}. "
        "Check the file."
    )


def get_key_mapping(config: ModelConfig) -> KeyMapping:
    """Returns the key mapping of a registered backbone, or raises `UserError` if it has none."""
    if (key_mapping := get_backbone_config(config).key_mapping) is None:
        raise UserError(
            f"The backbone {config.backbone} has no PyTorch key mapping, which .pth files and "
            "pretrained weights need. Define key_mapping in its BackboneConfig, or export "
            "with --format stablehlo."
        )
    return key_mapping


def _split_reference_checkpoint(state_dict: StateDict) -> tuple[dict[str, np.ndarray], StateDict]:
    """Returns the layers that a BIAC-Net adds, if it is one, and the rest without its prefix."""
    head = {}
    if all(find_tensors(state_dict, x) for x in (r"^backbone\.", r"^(bice|classifier)\.")):
        head = {key: x for key, x in state_dict.items() if not key.startswith(BACKBONE_PREFIX)}
    backbone = {key: x for key, x in state_dict.items() if key not in head}
    return head, rename_keys(backbone, {r"^backbone\.": ""})


def _group_families() -> list[tuple[KeyMapping, dict[str, BackboneConfig]]]:
    """Groups the registered backbones by the class of their key mapping."""
    families: dict[type, tuple[KeyMapping, dict[str, BackboneConfig]]] = {}
    for name, config in BACKBONES.items():
        if key_mapping := config.key_mapping:
            families.setdefault(type(key_mapping), (key_mapping, {}))[1][name] = config
    return list(families.values())


def _match_family(
    key_mapping: KeyMapping, tensors: StateDict, family: dict[str, BackboneConfig]
) -> Match | None:
    try:
        return key_mapping.match_state_dict(tensors)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        problem = f"lacks {error.args[0]}" if isinstance(error, KeyError) else "has invalid shapes"
        raise ConversionError(
            f"It resembles a {_get_family_name(family)}, but {problem}. Check the file."
        ) from error


def _get_family_name(family: dict[str, BackboneConfig]) -> str:
    return next(iter(family.values())).family_name

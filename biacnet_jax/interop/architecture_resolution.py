"""Combines the tensors, the published config and the user's arguments into one architecture.

The user's arguments take precedence. What neither the tensors nor a config state is taken from the
registered architectures that have exactly these tensors, or else is requested from the user.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from biacnet_jax.config.backbone_args import BackboneArgs
from biacnet_jax.errors import UserError
from biacnet_jax.interop.architecture_detection import DetectedArchitecture
from biacnet_jax.models.backbones.base import BackboneConfig
from weights_conversion import ConversionError
from weights_conversion.config_files import CONFIG_FILE, make_field_error
from weights_conversion.timm_config import TimmConfig
from weights_conversion.transformers_config import TransformersConfig

PublishedConfig = TimmConfig | TransformersConfig
Arguments = Mapping[str, Any]

_GENERIC_VIT = "vit"
# In timm, the ViTs with such a name differ only in their sizes.
_PLAIN_VIT_PATTERN = r"vit_[a-z]+_patch\d+_\d+"
_POOLING_FIELDS = ("fc_norm", "global_pool")
_PLACEHOLDERS = {"num_heads": "N", "act_layer": "gelu|quick_gelu"}
# MAE itself starts at ViT-B. Its narrower derivatives have 3, 6 or 12 heads at one width.
_MIN_STANDARD_MAE_WIDTH = 768


class ResolvedBackbone(NamedTuple):
    name: str
    arguments: BackboneArgs
    """The differences from the registered architecture `name`."""
    reason: str


class _PartialArchitecture(NamedTuple):
    """An architecture before the user's arguments are applied."""

    base_name: str
    """The registered architecture that provides every field that `arguments` lacks."""
    arguments: Arguments
    unknown_fields: Collection[str]
    """The fields that the user must give."""
    reason: str


def resolve_backbone(
    detected: DetectedArchitecture, published: PublishedConfig | None, requested: Arguments
) -> ResolvedBackbone:
    """Returns the architecture, under a registered name that equals it if there is one."""
    family = detected.family
    if isinstance(published, TimmConfig):
        architecture = _read_timm_architecture(detected, published, requested)
    elif published:
        architecture = _read_transformers_architecture(detected, published)
    else:
        architecture = _infer_architecture(detected)
    if missing := [name for name in architecture.unknown_fields if name not in requested]:
        raise _make_missing_arguments_error(missing, published)
    try:
        config = family[architecture.base_name].replace_arguments(
            {**architecture.arguments, **requested}
        )
    except UserError as error:
        source = f"from {published.file_name}" if published else "from the tensors"
        source += " and model.backbone_args" * bool(requested)
        raise ConversionError(f"Its architecture, {source}, is unsupported: {error}") from None

    is_declared = isinstance(published, TimmConfig)
    fallback = (
        _GENERIC_VIT if _GENERIC_VIT in family and not is_declared else architecture.base_name
    )
    names = [name for name in (architecture.base_name, *family) if name != _GENERIC_VIT]
    name = next((x for x in names if _is_same_architecture(config, family[x])), fallback)
    arguments = BackboneArgs.parse(_find_differences(_get_fields(config), family[name]))
    return ResolvedBackbone(
        name, arguments, architecture.reason + ", and as given" * bool(requested)
    )


def _read_timm_architecture(
    detected: DetectedArchitecture, config: TimmConfig, requested: Arguments
) -> _PartialArchitecture:
    name, inferred = config.architecture_name, detected.match.arguments
    if name not in detected.family and re.fullmatch(_PLAIN_VIT_PATTERN, name):
        name = _GENERIC_VIT
    if (base := detected.family.get(name)) is None or base.key_mapping is None:
        raise ConversionError(
            f"In {config.file_name}, architecture is {config.architecture}, which is not "
            f"implemented for these tensors. Use other weights or, if that {config.file_name} "
            "belongs to another model, replace it."
        )
    declared = config.get_arguments(base.key_mapping, _get_fields(base))
    declared = {
        x: tuple(value) if isinstance(value, list) else value for x, value in declared.items()
    }
    _check_declared_arguments(declared, inferred, config.file_name, "model_args.")
    differences = _find_differences(inferred, base).keys() - declared.keys()
    arguments, unknown_fields = {**declared, **inferred}, []
    if _GENERIC_VIT in detected.family:
        # UNI's and Virchow's configs omit arguments that their users pass to timm by hand.
        if (name == _GENERIC_VIT or "embed_dim" in differences) and "num_heads" not in declared:
            unknown_fields.append("num_heads")
        if "pos_embed" in differences or "pre_norm" in differences:
            raise _make_contradiction_error(config, inferred, differences)
        if inferred["fc_norm"]:
            arguments.setdefault("global_pool", config.global_pool or "avg")
    elif differences:
        raise _make_contradiction_error(config, inferred, differences)
    if config.global_pool is not None and "global_pool" not in requested:
        _check_pooling(config, arguments.get("global_pool"), base)
    return _PartialArchitecture(
        name, arguments, unknown_fields, f"from {config.file_name} and the tensors"
    )


def _check_pooling(config: TimmConfig, pooling: str | None, base: BackboneConfig) -> None:
    """Checks the top-level `global_pool`, which describes the model although timm ignores it."""
    pooling = pooling or _get_fields(base).get("global_pool")
    if pooling is None and base.key_mapping:
        config.check_argument("global_pool", config.global_pool, base.key_mapping)
    elif config.global_pool != pooling:
        reason = f"architecture, model_args and the tensors give {pooling}"
        raise make_field_error(config.file_name, "global_pool", config.global_pool, reason)


def _read_transformers_architecture(
    detected: DetectedArchitecture, config: TransformersConfig
) -> _PartialArchitecture:
    declared, inferred = config.get_vit_arguments(), detected.match.arguments
    _check_declared_arguments(declared, inferred, CONFIG_FILE, "the value for ")
    return _PartialArchitecture(
        _GENERIC_VIT, {**declared, **inferred}, (), f"from {CONFIG_FILE} and the tensors"
    )


def _infer_architecture(detected: DetectedArchitecture) -> _PartialArchitecture:
    """Completes the tensors' arguments with those of the registered architectures that fit."""
    inferred, origin = dict(detected.match.arguments), detected.origin
    trunk = {name: value for name, value in inferred.items() if name not in _POOLING_FIELDS}
    candidates = {
        name: config
        for name, config in detected.family.items()
        if name != _GENERIC_VIT and (config.pretrained_tag or not origin)
        if not _find_differences(trunk, config)
    }
    is_vit = _GENERIC_VIT in detected.family
    base_name = next(iter(candidates or ([_GENERIC_VIT] if is_vit else detected.family)))
    base_fields = _get_fields(detected.family[base_name])
    unknown = {name for x in candidates.values() for name in _find_differences(base_fields, x)}
    if is_vit:
        unknown |= _find_ambiguous_vit_fields(detected, bool(candidates))
        if inferred["fc_norm"]:
            inferred.setdefault("global_pool", "avg")
        if origin in ("mae", "dino") and not inferred["reg_tokens"]:
            # Their code does not antialias either.
            inferred["pos_embed_resampling"] = "transformers"
    hidden_names = [x for x in ("num_heads", "act_layer", "norm_eps") if x in base_fields]
    assumed = [f"{x}={base_fields[x]}" for x in hidden_names if x not in {*inferred, *unknown}]
    assumed += ["global_pool=avg"] * bool(inferred.get("fc_norm"))
    reason = "from the tensors"
    if assumed and detected.match.library == "timm":  # torchvision has no such variants.
        reason += f"; assumed unless backbone_args differ: {','.join(assumed)}"
    return _PartialArchitecture(
        base_name, inferred, sorted(unknown - detected.match.arguments.keys()), reason
    )


def _find_ambiguous_vit_fields(detected: DetectedArchitecture, is_registered: bool) -> set[str]:
    inferred, names = detected.match.arguments, set()
    is_narrow_mae = detected.origin == "mae" and inferred["embed_dim"] < _MIN_STANDARD_MAE_WIDTH
    if is_narrow_mae or not is_registered:
        names.add("num_heads")
    if inferred["pre_norm"]:  # CLIP models of one size are published with either activation.
        names.add("act_layer")
    if not is_registered and (inferred["pre_norm"] or inferred.get("pos_embed") == "rope"):
        names.add("norm_eps")
    return names


def _check_declared_arguments(
    declared: Arguments, inferred: Arguments, file_name: str, field_prefix: str
) -> None:
    for name, value in declared.items():
        if inferred.get(name, value) != value:
            reason = f"the tensors have {name}={inferred[name]}"
            raise make_field_error(file_name, field_prefix + name, value, reason)


def _make_contradiction_error(
    config: TimmConfig, inferred: Arguments, names: Collection[str]
) -> ConversionError:
    arguments = BackboneArgs.parse({name: inferred[name] for name in names})
    reason = f"the tensors have {arguments}"
    return make_field_error(config.file_name, "architecture", config.architecture, reason)


def _make_missing_arguments_error(
    names: list[str], published: PublishedConfig | None
) -> ConversionError:
    example = ",".join(f"{name}={_PLACEHOLDERS.get(name, 'VALUE')}" for name in names)
    cause = f"neither does {published.file_name}" if published else "it has no config"
    return ConversionError(
        f"Its tensors do not show {' or '.join(names)}, and {cause}. Look the architecture up "
        f"where the weights were published, and pass --set model.backbone_args={example} or, "
        f"to `convert` and `embed`, --backbone-args {example}."
    )


def _get_fields(config: BackboneConfig) -> dict[str, Any]:
    return {x.name: getattr(config, x.name) for x in fields(config) if x.name != "pretrained_tag"}


def _find_differences(arguments: Arguments, config: BackboneConfig) -> dict[str, Any]:
    """Returns the `arguments` that `config` has another value for."""
    return {name: x for name, x in arguments.items() if getattr(config, name, None) != x}


def _is_same_architecture(first: BackboneConfig, second: BackboneConfig) -> bool:
    return type(first) is type(second) and _get_fields(first) == _get_fields(second)

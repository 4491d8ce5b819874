"""Translates the YAML configs of the reference implementation. No key is silently ignored."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from biacnet_jax.config.schema import Config
from biacnet_jax.errors import UserError, suggest_name

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_AUGMENT, _JITTER = "train.augmentation.", "train.augmentation.color_jitter."
_ERASE, _MIX, _BALANCE = _AUGMENT + "random_erasing.", "train.mixup.", "train.class_balance."

# The behavior of the reference implementation for absent keys, where it differs from `Config()`.
_REFERENCE_DEFAULTS = {
    "model.backbone": "resnet101",
    "model.variant": "released",
    "data.mean": IMAGENET_MEAN,
    "data.std": IMAGENET_STD,
    "augment.preset": "paper",
    "augment.rotation": 20,
    "augment.brightness": 0.2,
    "augment.contrast": 0.2,
    "augment.saturation": 0.2,
    "augment.hue": 0.05,
    "augment.erase": 0.25,
    "train.layer_decay": 1,
    "train.schedule": "step",
    "train.warmup": 0,
    "train.weight_decay_on": "all",
    "train.clip_norm": None,
    "train.stochastic_depth": 0,
    "train.balance": 0,
    "train.small_steps": 0,
    "train.new_layers": "random",
    "explain.images": 100,
}
_REQUIRED_KEYS = {
    "optimizer.lr": "train.learning_rate",
    "optimizer.weight_decay": "train.weight_decay",
    "lr_scheduler.step_size": "train.step_epochs",
    "lr_scheduler.gamma": "train.step_factor",
    "train.image_size": "model.image_size",
    "train.batch_size": "train.batch_size",
    "train.epochs": "train.epochs",
}
_KEY_MAPPING = _REQUIRED_KEYS | {
    "dataset.name": "name",
    "dataset.root": "data.path",
    "dataset.mean": "data.mean",
    "dataset.std": "data.std",
    "train.device": "train.device",
    "train.workers": "train.workers",
    "train.save_dir": "out",
    "train.backbone": "model.backbone",
    "train.pretrained": "model.pretrained",
    "train.freeze_backbone_epochs": "train.freeze_epochs",
    "train.use_dataset_stats": "data.statistics",
    "train.stats_max_samples": "data.statistics_images",
    "train.gradcam.roi_percentile": "explain.percentile",
    "train.visualizations.num_images": "explain.images",
    _MIX + "mixup_alpha": "augment.mixup_alpha",
    _AUGMENT + "crop_scale": "augment.crop_area",
    _AUGMENT + "crop_ratio": "augment.crop_ratio",
    _AUGMENT + "hflip": "augment.horizontal_flip",
    _AUGMENT + "vflip": "augment.vertical_flip",
    _AUGMENT + "rotation": "augment.rotation",
    _AUGMENT + "grayscale": "augment.grey",
    _AUGMENT + "gaussian_blur": "augment.blur",
    _AUGMENT + "blur_kernel": "augment.blur_kernel",
    _AUGMENT + "blur_sigma": "augment.blur_sigma",
    _JITTER + "brightness": "augment.brightness",
    _JITTER + "contrast": "augment.contrast",
    _JITTER + "saturation": "augment.saturation",
    _JITTER + "hue": "augment.hue",
    _ERASE + "p": "augment.erase",
    _ERASE + "scale": "augment.erase_area",
    _ERASE + "ratio": "augment.erase_ratio",
    _ERASE + "value": "augment.erase_value",
}
# These keys are translated together. The default of each also gives its type.
_INTERDEPENDENT_KEYS: dict[str, bool | float] = {
    _BALANCE + "sampler": False,
    _BALANCE + "loss_weighted": False,
    _BALANCE + "weight_power": 1.0,
    _MIX + "enabled": False,
    _MIX + "mixup_prob": 0.4,
    _MIX + "cutmix_prob": 0.0,
    _MIX + "cutmix_alpha": 1.0,
    _ERASE + "enabled": True,
    "train.gradcam.enabled": True,
}
_KNOWN_KEYS = (*_KEY_MAPPING, *_INTERDEPENDENT_KEYS)


def _broadcast(value: Any, length: int) -> Any:
    return value if isinstance(value, list) else [value] * length


_VALUE_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "train.backbone": lambda name: (
        "vit_base_patch16_224" if str(name).lower() == "vit_b_16" else name
    ),
    "train.stats_max_samples": lambda count: (
        None if isinstance(count, int) and count <= 0 else count
    ),
    _AUGMENT + "blur_sigma": lambda sigma: _broadcast(sigma, 2),
    _ERASE + "value": lambda value: None if value == "random" else _broadcast(value, 3),
}


def read_reference_config(path: Path) -> Config:
    """Raises `UserError` for a missing or unknown key, or an invalid value."""
    try:
        return _translate_settings(dict(_flatten_settings(yaml.safe_load(path.read_bytes()))))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _flatten_settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if section is not None and not isinstance(section, dict):
        raise UserError(f"{prefix.rstrip('.') or 'The file'} must hold keys, each as `key: value`.")
    for name, value in (section or {}).items():
        key = f"{prefix}{name}"
        if any(known.startswith(f"{key}.") for known in _KNOWN_KEYS):
            yield from _flatten_settings(value, f"{key}.")
        elif key not in _KNOWN_KEYS:
            depth = key.count(".") + 1
            siblings = {".".join(x.split(".")[:depth]) for x in _KNOWN_KEYS if x.startswith(prefix)}
            raise UserError(
                f"The reference format has no key {key}. {suggest_name(key, sorted(siblings))} "
                "Pass the keys of docs/config.md with --set."
            )
        elif value is not None or key == "train.stats_max_samples":
            yield key, value


def _translate_settings(settings: dict[str, Any]) -> Config:
    if missing := [key for key in _REQUIRED_KEYS if key not in settings]:
        raise UserError(f"These keys have no default. Add them: {', '.join(missing)}.")
    if ("dataset.mean" in settings) != ("dataset.std" in settings):
        raise UserError(
            "The reference implementation ignores dataset.mean or dataset.std alone. "
            "Give both, or neither."
        )
    config = Config().override(_REFERENCE_DEFAULTS)
    for key in (key for key in settings if key in _KEY_MAPPING):
        try:
            value = _VALUE_CONVERTERS.get(key, lambda value: value)(settings[key])
            config = config.override({_KEY_MAPPING[key]: value})
        except UserError as error:
            raise UserError(str(error).replace(_KEY_MAPPING[key], key, 1)) from error
    suffix = {"isic2018": "ISIC"}.get(str(config.name), config.name)
    return config.override(
        {"data.folder_suffix": suffix, **dict(_translate_interdependent_keys(settings))}
    )


def _translate_interdependent_keys(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    values: dict[str, Any] = {}
    for key, default in _INTERDEPENDENT_KEYS.items():
        try:
            values[key] = TypeAdapter(type(default)).validate_python(settings.get(key, default))
        except ValidationError:
            values[key] = -1
        if not 0 <= values[key] < float("inf"):
            expected = "true or false" if isinstance(default, bool) else "a number, 0 or more"
            raise UserError(f"{key} cannot be {settings[key]!r}. It must be {expected}.")

    if values[_BALANCE + "sampler"]:
        yield "train.sampler_power", values[_BALANCE + "weight_power"]
    if values[_BALANCE + "loss_weighted"]:
        yield "train.class_weight_power", values[_BALANCE + "weight_power"]
    if values[_MIX + "enabled"]:
        mixup, cutmix = values[_MIX + "mixup_prob"], values[_MIX + "cutmix_prob"]
        if values[_MIX + "cutmix_alpha"]:
            yield "augment.cutmix_alpha", values[_MIX + "cutmix_alpha"]
        else:  # The reference implementation then applies mixup to CutMix's batches.
            mixup, cutmix = mixup + cutmix, 0
        yield "augment.mixup", mixup / max(mixup + cutmix, 1)
        yield "augment.cutmix", cutmix / max(mixup + cutmix, 1)
    if not values[_ERASE + "enabled"]:
        yield "augment.erase", 0
    if not values["train.gradcam.enabled"]:
        yield "explain.images", 0

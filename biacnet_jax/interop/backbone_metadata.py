"""The metadata of a published backbone: from its library's config files, or else assumed."""

import logging
from dataclasses import replace
from typing import Any

from biacnet_jax.config import STREAM_SWITCHES, ModelConfig
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.interop.architecture_detection import DetectedArchitecture, get_key_mapping
from biacnet_jax.interop.architecture_resolution import PublishedConfig, resolve_backbone
from biacnet_jax.interop.checkpoint_info import (
    DEFAULT_IMAGE_SIZE,
    CheckpointInfo,
    CheckpointMetadata,
    MetadataOverrides,
)
from biacnet_jax.models.registry import get_backbone_config
from weights_conversion import ConversionError, open_clip_config, timm_config, transformers_config
from weights_conversion.config_files import (
    CLIP_MEAN,
    CLIP_STD,
    PREPROCESSOR_FILE,
    read_imagenet_classes,
    to_class_names,
)
from weights_conversion.state_dicts import get_classifier_prefix
from weights_conversion.timm_config import TimmConfig
from weights_conversion.transformers_config import PreprocessorConfig, TransformersConfig

logger = logging.getLogger(__name__)


def read_backbone_metadata(
    info: CheckpointInfo, overrides: MetadataOverrides
) -> CheckpointMetadata:
    if overrides.variant:
        raise ConversionError("It is a backbone, which has no variant. Omit --variant.")
    config = _read_published_config(info)
    backbone = resolve_backbone(info.detected, config, overrides.backbone_args)
    settings: dict[str, Any] = dict.fromkeys(STREAM_SWITCHES, False)
    architecture = ModelConfig(
        backbone=backbone.name, backbone_args=backbone.arguments, dropout=0, **settings
    )
    backbone_config = get_backbone_config(architecture)
    is_token_pooled = getattr(backbone_config, "global_pool", "token") == "token"
    architecture = replace(
        architecture, class_token=backbone_config.has_class_token and is_token_pooled
    )
    if isinstance(config, TimmConfig) and config.is_quick_gelu_native:
        _warn_unless_quick_gelu(architecture)

    prefix = get_classifier_prefix(get_key_mapping(architecture), info.detected.naming)
    class_count = _count_usable_classes(info.count_classes(prefix), config, overrides)
    classes = _get_class_names(config, class_count, overrides) if config else None
    preprocessing, file_name = _read_preprocessing(info, config, overrides, bool(class_count))
    stated = file_name and f"from {file_name}"
    reasons = {
        "Backbone": backbone.reason,
        "Classes": f"from {config.file_name}" if config and classes else "assumed to be ImageNet's",
        "Image size": stated or "assumed; pass --image-size if it differs",
        "Mean and std": stated
        or "assumed from the library's defaults; pass --mean and --std if they differ",
    }
    return CheckpointMetadata(
        architecture.resolve_defaults(),
        preprocessing,
        class_count,
        classes or read_imagenet_classes(),
        reasons,
        resamples_positions=bool(stated) and overrides.purpose != "training",
    )


def _read_published_config(info: CheckpointInfo) -> PublishedConfig | None:
    """Reads only the config of the library that wrote the tensors; a repository may have more."""
    if info.detected.origin == "transformers":
        return transformers_config.read_config(info.path)
    if info.detected.origin == "open_clip":
        return open_clip_config.read_config(info.path)
    if (config := timm_config.read_config(info.path)) is None:
        return None
    if info.detected.match.image_size:  # Position embeddings depend on the shape of the grid.
        config.check_square_input()
    key_mappings = (x.key_mapping for x in info.detected.family.values() if x.key_mapping)
    has_classifier = info.count_classes(next(key_mappings).get_classifier_prefix("timm"))
    return config if has_classifier else config.remove_empty_pooling()


def _warn_unless_quick_gelu(architecture: ModelConfig) -> None:
    if getattr(get_backbone_config(architecture), "act_layer", None) != "quick_gelu":
        logger.warning(
            "These weights were trained with quick GELU, but as in timm, this architecture uses "
            "GELU. For the original function, set model.backbone_args=act_layer=quick_gelu"
        )


def _count_usable_classes(
    class_count: int | None, config: PublishedConfig | None, overrides: MetadataOverrides
) -> int | None:
    """An unsupported classifier is an error for prediction, and is otherwise dropped."""
    if class_count and isinstance(config, TransformersConfig):
        try:
            config.check_classifier()
        except ConversionError:
            if overrides.purpose == "prediction":
                raise
            return None
    return None if class_count == 1 and overrides.purpose != "prediction" else class_count


def _get_class_names(
    config: PublishedConfig, class_count: int | None, overrides: MetadataOverrides
) -> tuple[str, ...] | None:
    field = "label_names" if isinstance(config, TimmConfig) else "id2label"
    if not (class_count and (labels := getattr(config, field))):
        return None
    classes = to_class_names(labels, class_count)
    if overrides.purpose == "prediction" and not (classes or overrides.classes):
        raise ConversionError(
            f"In {config.file_name}, {field} does not match the classifier's {class_count} "
            "outputs. Pass the class names with --classes."
        )
    return classes


def _read_preprocessing(
    info: CheckpointInfo,
    config: PublishedConfig | None,
    overrides: MetadataOverrides,
    has_classifier: bool,
) -> tuple[Preprocessing, str | None]:
    """Returns the preprocessing, and the name of the file that states it."""
    default = _assume_preprocessing(info.detected, config)
    if isinstance(config, TimmConfig):
        if overrides.purpose == "embedding":
            config.check_preprocessing(None)
        elif overrides.purpose == "prediction" and has_classifier:
            config.check_preprocessing(info.detected.match.image_size)
        return _convert_timm_preprocessing(config, default.image_size), config.file_name
    processor = transformers_config.read_preprocessor_config(info.path, config) if config else None
    if processor is None:
        return default, None
    if overrides.purpose == "training":
        return Preprocessing(default.image_size, *processor.get_normalization()), PREPROCESSOR_FILE
    return _convert_transformers_preprocessing(processor), PREPROCESSOR_FILE


def _convert_timm_preprocessing(config: TimmConfig, default_size: int) -> Preprocessing:
    return Preprocessing(
        config.image_shape[0] if config.image_shape else default_size,
        config.mean,
        config.std,
        config.interpolation,
        config.crop_pct,
        crop_mode=config.crop_mode,
    )


def _convert_transformers_preprocessing(processor: PreprocessorConfig) -> Preprocessing:
    resizing = processor.get_resizing()
    return Preprocessing(
        resizing.image_size,
        *processor.get_normalization(),
        resizing.interpolation,
        resizing.crop_pct,
        crop_mode=resizing.crop_mode,
        crop_rounding="down" if resizing.crop_pct else "even",
    )


def _assume_preprocessing(
    detected: DetectedArchitecture, config: PublishedConfig | None
) -> Preprocessing:
    """Returns the usual evaluation transform of the code that trains such a model."""
    match = detected.match
    size = match.image_size or match.default_image_size or DEFAULT_IMAGE_SIZE
    if detected.naming == "torchvision":
        return Preprocessing(size, center_crop=0.875)
    if detected.origin == "open_clip" or match.arguments.get("pre_norm"):
        return Preprocessing(size, CLIP_MEAN, CLIP_STD, "bicubic", 1.0)
    is_vit = "pos_embed" in match.arguments
    is_plain = not any(map(match.arguments.get, ("init_values", "reg_tokens", "fc_norm")))
    is_mae = isinstance(config, TransformersConfig) and config.model_type == "vit_mae"
    if is_vit and is_plain and not is_mae and detected.origin in (None, "transformers"):
        return Preprocessing(size, (0.5,) * 3, (0.5,) * 3, "bicubic", 0.9)
    return Preprocessing(size, interpolation="bicubic", center_crop=0.875)

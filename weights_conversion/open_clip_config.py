"""Reads the `open_clip_config.json` of a CLIP model whose image tower is a timm model."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from weights_conversion.config_files import (
    CLIP_MEAN,
    CLIP_STD,
    OPEN_CLIP_FILE,
    Mean,
    Std,
    reraise_config_errors,
)
from weights_conversion.timm_config import TimmConfig


class _VisionConfig(BaseModel):
    timm_model_name: str
    timm_pool: Literal["", "token", "avg"] | None = "avg"
    timm_model_kwargs: dict[str, Any] | None = None
    image_size: PositiveInt = 224


class _ModelConfig(BaseModel):
    vision_cfg: _VisionConfig


class _PreprocessConfig(BaseModel):
    mean: Mean = CLIP_MEAN
    std: Std = CLIP_STD
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    resize_mode: Literal["shortest", "squash"] = "shortest"


class _OpenClipConfig(BaseModel, protected_namespaces=()):
    model_cfg: _ModelConfig
    preprocess_cfg: _PreprocessConfig = _PreprocessConfig()


class TrunkConfig(TimmConfig, frozen=True):
    """The image tower, described as timm would describe it."""

    file_name = OPEN_CLIP_FILE


def read_config(weights_path: Path) -> TrunkConfig | None:
    """Returns the config beside `weights_path`, or None if there is none."""
    path = weights_path.with_name(OPEN_CLIP_FILE)
    if not path.is_file():
        return None
    with reraise_config_errors(path, "open_clip"):
        config = _OpenClipConfig.model_validate(json.loads(path.read_bytes()))
        vision, preprocess = config.model_cfg.vision_cfg, config.preprocess_cfg
        pooling = {"global_pool": vision.timm_pool} if vision.timm_pool else {}
        return TrunkConfig(
            architecture=vision.timm_model_name,
            model_args=(vision.timm_model_kwargs or {}) | pooling,
            input_size=(3, vision.image_size, vision.image_size),
            mean=preprocess.mean,
            std=preprocess.std,
            interpolation=preprocess.interpolation,
            crop_pct=1,
            crop_mode="squash" if preprocess.resize_mode == "squash" else "center",
        )

"""Reads the `config.json` and `preprocessor_config.json` of a ViT in transformers' format."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from weights_conversion.config_files import (
    CLIP_MEAN,
    CLIP_STD,
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    Mean,
    PositiveFloat,
    Std,
    make_field_error,
    reraise_config_errors,
)
from weights_conversion.shape_validation import ConversionError

_VIT = {"layer_norm_eps": 1e-12, "image_processor_type": "ViT"}
_DINOV2 = {"layer_norm_eps": 1e-6, "image_processor_type": "Bit"}
_CLIP = {"layer_norm_eps": 1e-5, "hidden_act": "quick_gelu", "image_processor_type": "CLIP"}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("vit", "vit_mae"), _VIT),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _DINOV2),
    **dict.fromkeys(("clip", "clip_vision_model"), _CLIP),
}
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "quick_gelu": "quick_gelu",
}
_CROPPING = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": 3, "do_center_crop": True}
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {"ViT": {}, "Bit": _CROPPING, "CLIP": _CROPPING}
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By number.


def _reduce_square(size: Any) -> Any:
    return size[0] if isinstance(size, list) and len(size) == 2 and size[0] == size[1] else size


class TransformersConfig(BaseModel, frozen=True, protected_namespaces=()):
    """The fields that affect the output. Like transformers, it ignores the others."""

    file_name: ClassVar[str] = CONFIG_FILE

    model_type: str
    image_processor_type: str
    """The model type's default processor."""
    layer_norm_eps: PositiveFloat
    hidden_act: str = "gelu"
    num_attention_heads: PositiveInt = 12
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    patch_size: Annotated[PositiveInt | None, BeforeValidator(_reduce_square)] = None
    use_swiglu_ffn: bool = False
    num_channels: Literal[3] = 3
    is_causal: Literal[False] = False
    auto_map: dict[str, Any] = {}
    id2label: dict[NonNegativeInt, str] = {}
    problem_type: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, content: Any) -> dict[str, Any]:
        model_type = content.get("model_type") if isinstance(content, dict) else None
        if str(model_type) not in _MODEL_DEFAULTS:
            raise ValueError(f"model_type is {model_type}, not one of {', '.join(_MODEL_DEFAULTS)}")
        if model_type == "clip":
            towers = (content.get(key) for key in ("vision_config_dict", "vision_config"))
            content = next((tower for tower in towers if isinstance(tower, dict)), {})
        fields = {key: value for key, value in content.items() if value is not None}
        return _MODEL_DEFAULTS[str(model_type)] | fields | {"model_type": model_type}

    def get_vit_arguments(self) -> dict[str, Any]:
        """Returns the fields of `ViTConfig` that the file states."""
        if self.auto_map:
            reason = "custom model code is not run"
            raise make_field_error(CONFIG_FILE, "auto_map", self.auto_map, reason)
        activation = "silu" if self.use_swiglu_ffn else _ACTIVATIONS.get(self.hidden_act)
        if activation is None:
            reason = f"only {', '.join(_ACTIVATIONS)} are supported"
            raise make_field_error(CONFIG_FILE, "hidden_act", self.hidden_act, reason)
        is_antialiased = self.model_type == "dinov2_with_registers"
        return {
            "embed_dim": self.hidden_size,
            "depth": self.num_hidden_layers,
            "num_heads": self.num_attention_heads,
            "act_layer": activation,
            "norm_eps": self.layer_norm_eps,
            "pos_embed_resampling": "timm" if is_antialiased else "transformers",
        } | ({"patch_size": self.patch_size} if self.patch_size else {})

    def check_classifier(self) -> None:
        """Rejects any classifier but a softmax over the class token."""
        if self.model_type != "vit":
            raise ConversionError(
                f"The classifier of a {self.model_type} model in transformers uses a pooling that "
                "is not implemented. To train a new one, pass the source as model.backbone."
            )
        if self.problem_type not in (None, "single_label_classification"):
            reason = "only a softmax classifier is supported"
            raise make_field_error(CONFIG_FILE, "problem_type", self.problem_type, reason)


class Resizing(NamedTuple):
    """The geometry of a processor, in the terms of timm's config."""

    image_size: int
    interpolation: str
    crop_pct: float | None
    crop_mode: str


_Size = PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None]


class PreprocessorConfig(BaseModel, frozen=True):
    """The settings of `ViTImageProcessor`, `BitImageProcessor` or `CLIPImageProcessor`."""

    image_processor_type: str
    do_normalize: bool = True
    image_mean: Mean = (0.5, 0.5, 0.5)
    image_std: Std = (0.5, 0.5, 0.5)
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_resize: bool = True
    size: _Size = 224
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    do_center_crop: bool = False
    crop_size: _Size = 224
    do_pad: Literal[False] = False
    use_square_size: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, content: dict[str, Any]) -> dict[str, Any]:
        name = str(content["image_processor_type"])
        family = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        if family not in _PROCESSOR_DEFAULTS:
            raise ValueError(f"image_processor_type is {name}, not that of ViT, BiT or CLIP")
        return _PROCESSOR_DEFAULTS[family] | content | {"image_processor_type": family}

    def get_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Returns the mean and std for pixels on a scale of 0 to 1."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0,) * 3, (1,) * 3)
        max_value = 255 * (self.rescale_factor if self.do_rescale else 1)
        if math.isclose(max_value, 1):
            return mean, std
        return tuple(x / max_value for x in mean), tuple(x / max_value for x in std)

    def get_resizing(self) -> Resizing:
        """Rejects a processor whose output is not a square of a fixed size."""
        interpolation = _PILLOW_FILTERS[self.resample]
        if not self.do_resize:
            raise make_field_error(PREPROCESSOR_FILE, "do_resize", False, "resizing is required")
        size, is_square = self._parse_size("size", self.image_processor_type == "ViT")
        if not self.do_center_crop:
            if not is_square:
                reason = "resizing the shorter side needs a center crop"
                raise make_field_error(PREPROCESSOR_FILE, "do_center_crop", False, reason)
            return Resizing(size, interpolation, None, "center")
        crop_size, _ = self._parse_size("crop_size", True)
        if crop_size > size:
            reason = f"it must not exceed size ({size})"
            raise make_field_error(PREPROCESSOR_FILE, "crop_size", self.crop_size, reason)
        crop_pct = crop_size / size
        while int(crop_size / crop_pct) < size:  # That is how the size is recovered.
            crop_pct = math.nextafter(crop_pct, 0)
        return Resizing(crop_size, interpolation, crop_pct, "squash" if is_square else "center")

    def _parse_size(self, field: str, is_integer_square: bool) -> tuple[int, bool]:
        """Returns the length, and whether it applies to both sides or only to the shorter one."""
        value = getattr(self, field)
        match {key: x for key, x in value.items() if x} if isinstance(value, dict) else value:
            case int(length):
                return length, is_integer_square
            case [height, width] | {"height": height, "width": width} if height == width:
                return height, True
            case {"shortest_edge": length, **others} if not others:
                return length, False
        reason = "only a square or a shortest_edge is supported"
        raise make_field_error(PREPROCESSOR_FILE, field, value, reason)


def read_config(weights_path: Path) -> TransformersConfig:
    """Returns the config beside `weights_path`, which transformers' tensors cannot do without."""
    path = weights_path.with_name(CONFIG_FILE)
    if not path.is_file():
        raise ConversionError(
            f"It has transformers' keys, which do not show the head count, the activation or the "
            f"epsilon. Save the {CONFIG_FILE} that was published with it as {path}."
        )
    with reraise_config_errors(path, "transformers"):
        return TransformersConfig.model_validate(json.loads(path.read_bytes()))


def read_preprocessor_config(
    weights_path: Path, config: TransformersConfig
) -> PreprocessorConfig | None:
    """Returns the preprocessor config beside `weights_path`, or None if there is none."""
    path = weights_path.with_name(PREPROCESSOR_FILE)
    if not path.is_file():
        return None
    with reraise_config_errors(path, "transformers"):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it must be an object")
        fields = {key: value for key, value in content.items() if value is not None}
        default_type = fields.get("feature_extractor_type", config.image_processor_type)
        return PreprocessorConfig.model_validate({"image_processor_type": default_type} | fields)

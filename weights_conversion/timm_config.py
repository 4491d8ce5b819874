"""Reads timm's `config.json`. A field is accepted only if its effect on the output is known."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from weights_conversion.config_files import (
    CONFIG_FILE,
    Mean,
    PositiveFloat,
    Std,
    make_field_error,
    reraise_config_errors,
)
from weights_conversion.key_mapping import KeyMapping
from weights_conversion.shape_validation import ConversionError

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_CROP_MODES = ("center", "squash", "border")

# Fields of `pretrained_cfg` that timm's default evaluation does not use.
_UNUSED_FIELDS = {
    *("url", "file", "hf_hub", "hf_hub_id", "source", "tag", "custom_load", "num_features"),
    *("test_input_size", "min_input_size", "test_crop_pct", "pool_size", "test_pool_size"),
    *("num_classes", "label_descriptions", "first_conv", "classifier"),
    *("license", "description", "origin_url", "paper_name", "paper_ids"),
}
# Top-level fields of the nested layout that describe the model. timm ignores any other.
_TOP_LEVEL_FIELDS = ("architecture", "global_pool", "model_args", "label_names")
# Constructor arguments that affect only initialization or training, or that the tensors show.
_UNUSED_ARGUMENTS = {
    *("drop_rate", "drop_path_rate", "drop_block_rate", "pos_drop_rate", "patch_drop_rate"),
    *("proj_drop_rate", "attn_drop_rate", "weight_init", "fix_init", "zero_init_last"),
    *("num_classes", "dynamic_img_size", "dynamic_img_pad", "attn_backend"),
}


class TimmConfig(BaseModel, extra="forbid", frozen=True, protected_namespaces=()):
    """The fields of either layout under timm's names, with timm's defaults."""

    file_name: ClassVar[str] = CONFIG_FILE

    architecture: str
    global_pool: str | None = None
    model_args: dict[str, Any] = {}
    input_size: tuple[Literal[3], PositiveInt, PositiveInt] | None = None
    fixed_input_size: bool = False
    mean: Mean = (0.485, 0.456, 0.406)
    std: Std = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_pct: PositiveFloat = 0.875
    crop_mode: str = "center"
    label_names: list[str] | dict[NonNegativeInt, str] = Field(
        default=[], validation_alias=AliasChoices("label_names", "labels")
    )
    label_offset: Literal[0] = 0
    notes: Any = None
    hf_hub_filename: Literal["model.safetensors", "pytorch_model.bin"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten_fields(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Merges both layouts. As in timm, null is the default, and the top level overrides."""
        nested = content.get("pretrained_cfg", {})
        if not isinstance(nested, dict):
            raise ValueError("pretrained_cfg must be an object")
        if "pretrained_cfg" in content:
            content = {key: content.get(key) for key in _TOP_LEVEL_FIELDS}
        fields = (*nested.items(), *content.items())
        return {key: x for key, x in fields if x is not None and key not in _UNUSED_FIELDS}

    @model_validator(mode="after")
    def _check_img_size(self) -> Self:
        match self.model_args.get("img_size"):
            case None | int():
                return self
            case [int(height), int(width)] if height == width:
                return self
            case size:
                raise ValueError(f"model_args.img_size is {size}, and must be a square size")

    @property
    def architecture_name(self) -> str:
        """The architecture without its pretrained tag."""
        return self.architecture.partition(".")[0]

    @property
    def is_quick_gelu_native(self) -> bool:
        """Whether the weights were trained with quick GELU, whatever `architecture` says."""
        return "natively QuickGELU" in str(self.notes)

    @property
    def image_shape(self) -> tuple[int, int] | None:
        """The height and width to which timm preprocesses an image, if the file states them."""
        size = self.model_args.get("img_size")
        is_fixed = self.fixed_input_size and not self.model_args.get("dynamic_img_size")
        if size and is_fixed:
            return (size[0], size[1]) if isinstance(size, list) else (size, size)
        return self.input_size[1:] if self.input_size else None

    def get_arguments(self, key_mapping: KeyMapping, fields: Collection[str]) -> dict[str, Any]:
        """Translates `model_args` to the config `fields` of a family, and rejects any other."""
        model_args = {
            name: value
            for name, value in self.model_args.items()
            if value is not None and name not in {*_UNUSED_ARGUMENTS, "img_size"}
        }
        arguments = dict(key_mapping.convert_timm_arguments(model_args))
        for name in [name for name in arguments if name not in fields]:
            self.check_argument(f"model_args.{name}", arguments.pop(name), key_mapping)
        return arguments

    def check_argument(self, field: str, value: Any, key_mapping: KeyMapping) -> None:
        """Rejects an argument that no config field represents, unless it changes nothing."""
        supported = key_mapping.get_timm_arguments().get(field.removeprefix("model_args."), ())
        if value not in supported:
            expected = f"only {json.dumps(supported[0])}" if supported else "no such argument"
            reason = f"{self.architecture_name} supports {expected}"
            raise make_field_error(self.file_name, field, value, reason)

    def remove_empty_pooling(self) -> Self:
        """Returns a copy for a model without a classifier, which may return all of its tokens."""
        model_args = {k: x for k, x in self.model_args.items() if (k, x) != ("global_pool", "")}
        update = {"model_args": model_args, "global_pool": self.global_pool or None}
        return self.model_copy(update=update)

    def check_preprocessing(self, tensor_image_size: int | None) -> None:
        """Rejects unsupported preprocessing. `tensor_image_size` is fixed by the tensors."""
        self.check_square_input()
        if (shape := self.image_shape) and tensor_image_size not in (None, shape[0]):
            reason = f"the position embeddings are for {tensor_image_size} px"
            raise make_field_error(self.file_name, "input_size", [3, *shape], reason)
        for field, supported in (("interpolation", _INTERPOLATIONS), ("crop_mode", _CROP_MODES)):
            if (value := getattr(self, field)) not in supported:
                raise ConversionError(
                    f"In {self.file_name}, {field} is {json.dumps(value)}, which defines no "
                    "preprocessing for prediction. In a copy of the files, set one of "
                    f"{', '.join(supported)}."
                )
        if self.crop_pct > 1:
            raise make_field_error(
                self.file_name, "crop_pct", self.crop_pct, "at most 1 is supported"
            )

    def check_square_input(self) -> None:
        if (shape := self.image_shape) and shape[0] != shape[1]:
            raise make_field_error(
                self.file_name, "input_size", [3, *shape], "only square input is supported"
            )


def read_config(weights_path: Path) -> TimmConfig | None:
    """Returns the config beside `weights_path`, or None if it is absent or another library's."""
    path = weights_path.with_name(CONFIG_FILE)
    text = path.read_bytes() if path.is_file() else b""
    if b'"pretrained_cfg"' not in text and b'"architecture"' not in text:
        return None
    with reraise_config_errors(path, "timm"):
        content = json.loads(text)
        is_timm = isinstance(content, dict) and (
            "pretrained_cfg" in content or isinstance(content.get("architecture"), str)
        )
        return TimmConfig.model_validate(content) if is_timm else None

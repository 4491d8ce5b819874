"""Describes a model's architecture, the origin of its weights, and its preprocessing."""

from collections.abc import Iterator, Sequence

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.config import STREAM_SWITCHES, Config, ModelConfig
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.errors import format_count
from biacnet_jax.models.backbones.vit import ViTConfig
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.reporting.methods_section.formatting import (
    format_image_size,
    format_number,
    join_phrases,
)

_MERGE_NAMES = {"mean": "averaging", "sum": "summation", "concatenate": "concatenation"}


def describe_model(metadata: ModelMetadata, config: Config | None) -> Iterator[str]:
    """Yields the sentences on the model. `config` is its run's, or None if there is no run."""
    yield from _describe_architecture(metadata.architecture)
    yield from _describe_origin(metadata, config)
    yield from _describe_intensity_scaling(metadata.preprocessing)
    is_estimated = config is not None and config.data.statistics
    yield (
        f"Images were {_describe_resizing(metadata.preprocessing)}, scaled to [0, 1], and "
        f"normalized with a mean of {_format_channels(metadata.preprocessing.mean)} and a "
        f"standard deviation of {_format_channels(metadata.preprocessing.std)}"
        f"{', both estimated from the training set' if is_estimated else ''}."
    )


def _describe_architecture(model: ModelConfig) -> Iterator[str]:
    backbone = _describe_backbone(model)
    if not any(getattr(model, switch) for switch in STREAM_SWITCHES):
        features = "class token" if model.class_token else "globally average-pooled feature map"
        yield (
            f"The model consisted of a {backbone} and a linear classification layer on its "
            f"{features}."
        )
        return
    variant = (
        "in the two-scale variant of its authors' reference implementation"
        if model.is_released
        else "as described by Zafar et al."
    )
    yield f"The model was BIAC-Net, {variant}, with a {backbone}."
    global_stream, local_stream = (
        module if is_enabled else "the unchanged backbone features"
        for module, is_enabled in (
            ("a convolutional block attention module", model.global_stream),
            ("a depthwise separable convolution", model.local_stream),
        )
    )
    yield (
        f"Its global stream consisted of {global_stream}, and its local stream of {local_stream}."
    )
    if model.communication and model.steps:
        yield (
            "The streams exchanged features in "
            f"{format_count(model.steps, 'step')} of bidirectional communication, with "
            f"{_describe_coefficients(model)}."
        )
    else:
        yield "Communication between the streams was disabled."
    fusion = "a learned gate" if model.gate else _MERGE_NAMES[model.merge]
    yield (
        f"The streams were fused by {fusion}, followed by global average pooling and a linear "
        "classification layer."
    )


def _describe_backbone(model: ModelConfig) -> str:
    config, details = get_backbone_config(model), [model.backbone]
    # The name of a ViT need not tell its size: `vit` stands for any unregistered one.
    if isinstance(config, ViTConfig) and (model.backbone_args or model.backbone == "vit"):
        details.append(
            f"{format_count(config.depth, 'block')} of width {config.embed_dim}, "
            f"{format_count(config.num_heads, 'attention head')}, and patches of "
            f"{format_image_size(config.patch_size)}"
        )
    if model.backbone_args:
        arguments = (f"{name} = {_format_argument(x)}" for name, x in model.backbone_args.items())
        details.append(f"configured with {join_phrases(arguments)}")
    return f"{config.family_name} backbone ({'; '.join(details)})"


def _format_argument(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_argument, value))}]"
    if isinstance(value, float):
        return format_number(value)
    return value if isinstance(value, str) else str(value).lower()


def _describe_coefficients(model: ModelConfig) -> str:
    if model.alpha is None and model.beta is None:
        return "learned coefficients α and β"
    return "the coefficient " + join_phrases(
        f"{name} learned" if value is None else f"{name} fixed at {format_number(value)}"
        for name, value in (("α", model.alpha), ("β", model.beta))
    )


def _describe_origin(metadata: ModelMetadata, config: Config | None) -> Iterator[str]:
    origin = metadata.origin
    if not origin.startswith("hf-hub:"):  # A local path may contain a user name.
        origin = "/".join(origin.split("/")[-2:])
    if not metadata.architecture.pretrained:
        yield "No pretrained weights were used."
    elif config:
        yield f"Pretrained weights were taken from {origin}."
    elif origin:  # It is either the converted checkpoint, or what an unknown run started from.
        yield f"The weights were derived from {origin}."


def _describe_intensity_scaling(preprocessing: Preprocessing) -> Iterator[str]:
    if preprocessing.window:  # It overrides `intensity_ranges`.
        low, high = map(_format_intensity, preprocessing.window)
        yield (
            "DICOM and high-bit-depth images were converted to 8 bits with a fixed intensity "
            f"window from {low} to {high}."
        )
    elif preprocessing.intensity_ranges:
        windows = join_phrases(
            f"from {_format_intensity(low)} to {_format_intensity(high)} ({encoding} values)"
            for encoding, low, high in preprocessing.intensity_ranges
        )
        yield (
            "High-bit-depth images without a window of their own were converted to 8 bits with a "
            f"fixed intensity window {windows}."
        )


def _describe_resizing(preprocessing: Preprocessing) -> str:
    final_size = format_image_size(preprocessing.image_size)
    interpolation = f"by {preprocessing.interpolation} interpolation"
    if preprocessing.center_crop is None:
        return f"resized to {final_size} {interpolation}"
    resized_size = int(preprocessing.image_size / preprocessing.center_crop)
    target, crop = {
        "center": (f"a shorter side of {resized_size} pixels", "center-cropped"),
        "squash": (format_image_size(resized_size), "center-cropped"),
        "border": (f"a longer side of {resized_size} pixels", "padded and center-cropped"),
    }[preprocessing.crop_mode]
    return f"resized to {target} {interpolation}, {crop} to {final_size}"


def _format_intensity(value: float) -> str:
    return f"{value:.10g}".replace("-", "−")


def _format_channels(values: Sequence[float]) -> str:
    if len(set(values)) == 1:
        return f"{values[0]:.3g}"
    return f"({', '.join(f'{value:.3g}' for value in values)})"

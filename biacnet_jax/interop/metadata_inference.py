"""Infers what a checkpoint's tensors do not show: its variant, classes and preprocessing.

The user's options take precedence over the checkpoint's metadata and adjacent files, and those over
assumed defaults. Each setting is reported with its origin, so that the user can spot a wrong one.
"""

from dataclasses import dataclass, replace

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.errors import UserError, format_truncated_list
from biacnet_jax.interop.checkpoint_info import CheckpointInfo, MetadataOverrides
from biacnet_jax.interop.imported_metadata import read_checkpoint_metadata
from weights_conversion import ConversionError

_AS_GIVEN = "as given"


@dataclass(frozen=True)
class InferredSetting:
    """One setting of a converted model. `str()` gives the line that `biacnet convert` prints.

    Attributes:
        subject: The setting's name, such as "Variant".
        value: Its value, as text.
        reason: The value's origin and, after a semicolon, the option that overrides it.
    """

    subject: str
    value: str
    reason: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.value} ({self.reason})"


def infer_metadata(
    info: CheckpointInfo, overrides: MetadataOverrides
) -> tuple[ModelMetadata, list[InferredSetting]]:
    """Returns the model's metadata, and the origin of each setting.

    The architecture has the image size of the tensors. The preprocessing has another if the
    library resamples the position embedding for it.
    """
    defaults = read_checkpoint_metadata(info, overrides)
    architecture, preprocessing = defaults.architecture, defaults.preprocessing
    reasons = dict(defaults.reasons)

    classes, classes_reason = _resolve_classes(
        defaults.class_count, overrides.classes, defaults.classes or ()
    )
    if classes_reason:
        reasons["Classes"] = classes_reason

    if overrides.variant:
        reasons["Variant"] = _AS_GIVEN
        if overrides.variant != architecture.variant:
            architecture = replace(architecture, variant=overrides.variant, steps=None)
            architecture = architecture.resolve_defaults()

    tensor_size, image_size = info.detected.match.image_size, preprocessing.image_size
    if tensor_size and not defaults.resamples_positions:
        image_size = tensor_size
    if tensor_size and overrides.image_size not in (None, image_size):
        raise ConversionError(f"This model takes {image_size} px. Omit --image-size.")
    image_size = overrides.image_size or image_size
    if image_size == tensor_size or overrides.image_size:
        reasons["Image size"] = "from the tensors" if tensor_size else _AS_GIVEN

    if overrides.mean and overrides.std:
        preprocessing = replace(preprocessing, mean=overrides.mean, std=overrides.std)
        reasons["Mean and std"] = _AS_GIVEN
    elif overrides.mean or overrides.std:
        raise UserError("Pass both --mean and --std, or neither.")

    architecture = replace(
        architecture, image_size=tensor_size or image_size, num_classes=len(classes) or 2
    )
    preprocessing = replace(preprocessing, image_size=image_size)
    if not info.is_export:  # Only a model stored by an earlier release needs the legacy scaling.
        preprocessing = replace(preprocessing, intensity_ranges=())
    metadata = ModelMetadata(
        classes,
        architecture,
        preprocessing,
        str(info.path),
        defaults.calibration,
        defaults.decision_rule,
    )
    return metadata, [
        InferredSetting(subject, value, reasons[subject])
        for subject, value in _format_settings(metadata).items()
        if subject in reasons
    ]


def _resolve_classes(
    class_count: int | None, requested: tuple[str, ...], default: tuple[str, ...]
) -> tuple[tuple[str, ...], str | None]:
    """Returns the class names and, unless they are `default`, their origin."""
    if class_count is not None and class_count < 2:
        raise ConversionError("Its classifier has one output, but a softmax needs two or more.")
    if requested:
        if not len(requested) == len(set(requested) - {""}) == class_count:
            raise ConversionError(
                f"It has {class_count or 'no'} classes, and --classes must name each once. "
                f"It names {len(requested)}: {', '.join(requested)}."
            )
        return requested, _AS_GIVEN
    if len(default) == len(set(default)) == class_count:
        return default, None
    digit_count = len(str((class_count or 1) - 1))
    numbered = tuple(f"class_{index:0{digit_count}}" for index in range(class_count or 0))
    return numbered, "numbered, since their names are unknown; pass the names with --classes"


def _format_settings(metadata: ModelMetadata) -> dict[str, str]:
    architecture, preprocessing = metadata.architecture, metadata.preprocessing
    colors = (preprocessing.mean, preprocessing.std)
    offsets = ", and an offset per class" if metadata.calibration.offsets else ""
    return {
        "Backbone": f"{architecture.backbone} {architecture.backbone_args}".strip(),
        "Variant": f"{architecture.variant}, T = {architecture.steps}",
        "Classes": f"{len(metadata.classes):,}: {format_truncated_list(metadata.classes)}",
        "Image size": f"{preprocessing.image_size} px",
        "Mean and std": " and ".join(",".join(f"{x:g}" for x in color) for color in colors),
        "Calibration": f"temperature {metadata.calibration.temperature:.6f}{offsets}",
    }

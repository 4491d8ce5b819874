"""What the readers of timm's, transformers' and open_clip's config files have in common."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, FiniteFloat, ValidationError

from weights_conversion.shape_validation import ConversionError

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
OPEN_CLIP_FILE = "open_clip_config.json"

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def _broadcast_channels(value: Any) -> Any:
    value = [value] if isinstance(value, int | float) else value
    return value * 3 if isinstance(value, list) and len(value) == 1 else value


PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
Mean = Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat], BeforeValidator(_broadcast_channels)]
Std = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_broadcast_channels)
]


@contextmanager
def reraise_config_errors(path: Path, library: str) -> Iterator[None]:
    """Turns invalid JSON or an invalid field into a `ConversionError` that names it."""
    try:
        yield
        return
    except ValidationError as error:
        first_error = error.errors()[0]
        is_unknown = first_error["type"] == "extra_forbidden"
        message = "unknown field" if is_unknown else first_error["msg"]
        fields = [x for x in first_error["loc"] if isinstance(x, str) and x.isidentifier()]
        problem = ": ".join([*fields, message.removeprefix("Value error, ")])
    except ValueError as error:
        problem = f"invalid JSON: {error}"
    raise ConversionError(
        f"{path} is not a supported {library} config ({problem}). If it is not the one that was "
        "published with the weights, replace it; otherwise use other weights."
    )


def make_field_error(file_name: str, field: str, value: Any, reason: str) -> ConversionError:
    return ConversionError(
        f"In {file_name}, {field} is {json.dumps(value)}, but {reason}. "
        "The output would differ from the published model's. Use other weights."
    )


def to_class_names(
    labels: Sequence[str] | Mapping[int, str], class_count: int
) -> tuple[str, ...] | None:
    """Returns a distinct name per class, or None if `labels` does not match `class_count`.

    A missing or repeated name gets the class index as a suffix.
    """
    if isinstance(labels, Mapping) and max(labels, default=class_count) < class_count:
        labels = [labels.get(index, "") for index in range(class_count)]  # It may be sparse.
    if isinstance(labels, Mapping) or len(labels) != class_count:
        return None
    counts = Counter(labels)
    return tuple(
        name if name and counts[name] == 1 else f"{name or 'class'}_{index}"
        for index, name in enumerate(labels)
    )


def read_imagenet_classes() -> tuple[str, ...]:
    """Returns the first WordNet lemma of each ImageNet-1k class, made unique."""
    return tuple((files(__package__) / "imagenet_classes.txt").read_text("utf-8").splitlines())

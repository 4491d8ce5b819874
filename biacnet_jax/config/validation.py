"""The value types of the config, and the decorator that validates a section on construction."""

import dataclasses
import os
import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from biacnet_jax.config.suggestions import format_unknown_key_message
from biacnet_jax.errors import UserError

Section = TypeVar("Section")

# The dotted keys of all sections, so that one section can suggest a key of another.
_ALL_KEYS: list[str] = []


def _split_commas(value: Any) -> Any:
    return value.strip("()[] ").split(",") if isinstance(value, str) else value


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


def _check_window(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the value for black, then a higher one for white")
    return bounds


def _check_unit_scale(color: tuple[float, ...]) -> tuple[float, ...]:
    if not all(0 <= value <= 1 for value in color):
        raise ValueError("it is on the scale of 0 to 1; divide levels of 0 to 255 by 255")
    return color


def _check_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("it must be auto, cpu, cuda or cuda:N")
    return name


def _check_capture_group(pattern: str) -> str:
    try:
        capture_count = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    if pattern and not capture_count:
        raise ValueError(r"it needs parentheses around the group's name, as in (patient\d+)_")
    return pattern


def _check_odd(value: int) -> int:
    if value % 2 == 0:
        raise ValueError("it must be odd")
    return value


CommaSeparated = BeforeValidator(_split_commas)
UnitScale = AfterValidator(_check_unit_scale)

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
OddPositiveInt = Annotated[PositiveInt, AfterValidator(_check_odd)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
PathString = Annotated[str, Field(min_length=1), BeforeValidator(_convert_path)]
DeviceName = Annotated[str, AfterValidator(_check_device_name)]
CapturePattern = Annotated[str, AfterValidator(_check_capture_group)]
Color = Annotated[tuple[float, float, float], CommaSeparated]
PositiveColor = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], CommaSeparated]
WindowBounds = Annotated[tuple[float, float], CommaSeparated, AfterValidator(_check_window)]
PositiveRange = Annotated[
    tuple[PositiveFloat, PositiveFloat], CommaSeparated, AfterValidator(_check_ascending)
]
FractionRange = Annotated[
    tuple[PositiveFraction, PositiveFraction], CommaSeparated, AfterValidator(_check_ascending)
]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def config_section(prefix: str) -> Callable[[type[Section]], type[Section]]:
    """Creates a frozen dataclass that converts its values to their annotated types.

    The constructor raises `UserError` for an unknown key or an invalid value. `prefix` precedes
    the field names in those messages.
    """

    def decorate(cls: type[Section]) -> type[Section]:
        rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
        section: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)
        keys = [prefix + field.name for field in dataclasses.fields(section)]
        _ALL_KEYS.extend(keys)
        validate = section.__init__

        @wraps(validate)
        def initialize(self: Any, **values: Any) -> None:
            for key in (prefix + name for name in values):
                if key not in keys:
                    raise UserError(format_unknown_key_message(key, _ALL_KEYS))
            try:
                validate(self, **values)
            except pydantic.ValidationError as error:
                name, reason = _describe_first_problem(error)
                raise UserError(f"{prefix}{name} cannot be {values[name]!r}. {reason}.") from None

        section.__init__ = initialize
        return section

    return decorate


def _describe_first_problem(error: pydantic.ValidationError) -> tuple[str, str]:
    """Returns the name of the invalid field, and the reason as a sentence without its period."""
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        reason = "it needs more numbers, separated by commas"
    return str(problem["loc"][0]), reason[0].upper() + reason[1:]

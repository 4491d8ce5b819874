"""The type of `model.backbone_args`."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from pydantic_core import core_schema


class BackboneArgs(dict[str, Any]):
    """An immutable, hashable dictionary, so that a `ModelConfig` can be static under `jax.jit`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return type(self), (dict(self),)

    def __str__(self) -> str:
        """Returns the text that `parse` reads."""
        pairs = (f"{name}={json.dumps(x, separators=(',', ':'))}" for name, x in self.items())
        return ",".join(pairs).replace('"', "")

    def merge(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy in which `overrides` take precedence."""
        return self.parse({**self, **overrides})

    def _raise_immutable(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A config is immutable. Call Config.override to change backbone_args.")

    __setitem__ = __delitem__ = __ior__ = _raise_immutable
    clear = pop = popitem = setdefault = update = _raise_immutable

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Converts a mapping, or text such as `num_heads=12,depths=[2,2,6,2]`."""
        if isinstance(value, str):
            items = [item.partition("=") for item in re.split(r",(?=\s*\w+\s*=)", value) if item]
            if all(separator for _, separator, _ in items):
                value = {name.strip(): _parse_value(text.strip()) for name, _, text in items}
        if not isinstance(value, Mapping | None):
            raise ValueError("give NAME=VALUE pairs, separated by commas")
        return cls(sorted((str(name), _freeze_value(x)) for name, x in (value or {}).items()))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)


def _parse_value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text.lower().replace("none", "null"))
    return text


def _freeze_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_freeze_value, value))
    if not isinstance(value, bool | int | float | str | None):
        raise ValueError(f"{value!r} is not a number, a Boolean, a string or a list of those")
    return value

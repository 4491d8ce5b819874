"""Generates the tables of docs/config.md from the dataclasses of the config."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from biacnet_jax import Config

PAGE = Path(__file__).parents[1] / "docs/config.md"
_MARKER = "<!-- scripts/config_reference.py generates the rest. Edit config/schema/. -->\n"


def render_page() -> str:
    """Returns the current text of the page up to the marker, followed by new tables."""
    introduction = PAGE.read_text("utf-8").partition(_MARKER)[0]
    return introduction + _MARKER + "\n".join(_render_tables(Config())) + "\n"


def _render_tables(section: object) -> Iterator[str]:
    [definition] = ast.parse(inspect.getsource(type(section))).body
    assert isinstance(definition, ast.ClassDef)
    yield "\n| Key | Default | Meaning |\n| --- | --- | --- |"
    for field, next_statement in pairwise([*definition.body, None]):
        if not isinstance(field, ast.AnnAssign):
            continue
        value = getattr(section, name := ast.unparse(field.target))
        if dataclasses.is_dataclass(value):
            summary = inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0]
            yield f"\n## {name}\n\n{summary}"
            yield from _render_tables(value)
        elif isinstance(next_statement, ast.Expr):
            docstring = " ".join(ast.literal_eval(next_statement.value).split())
            yield f"| `{name}` | {_format_value(value)} | {docstring} |"
        else:
            raise ValueError(f"{type(section).__name__}.{name} needs a docstring.")


def _format_value(value: object) -> str:
    """Returns `value` in the syntax of `--set`."""
    if isinstance(value, tuple):
        return ",".join(map(_format_value, value))
    if isinstance(value, str):
        return f"`{value}`"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")

"""Errors that the user can correct, and formatting helpers for their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """An invalid file, setting or image.

    The message names the file or key and the remedy. The CLI prints it without a traceback.
    """


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest of the `known` names, or lists all of them."""
    known = list(known)
    abbreviated = [x for x in known if re.sub(r"(\w)[a-z]+(_|$)", r"\1", x) == name]  # train.lr
    nearest = abbreviated or difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def format_count(count: int, noun: str) -> str:
    """Returns text such as `1 image`, or `1,200 images`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_truncated_list(names: Sequence[str], max_items: int = 12) -> str:
    return ", ".join(names[:max_items]) + ", …" * (len(names) > max_items)


def format_list(items: Iterable[str], max_items: int | None = 10) -> str:
    """Returns `items` as indented lines, each preceded by a newline."""
    items = list(items)
    if max_items is not None and len(items) > max_items:
        items = [*items[:max_items], f"and {len(items) - max_items} more"]
    return "".join(f"\n  {item}" for item in items)


@contextmanager
def reraise_as_option_errors() -> Iterator[None]:
    """Makes a config's validation error name the option (--image-size) instead of the key."""
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(r"^\w+\.", "--", str(error)).replace("_", "-", 1)) from None

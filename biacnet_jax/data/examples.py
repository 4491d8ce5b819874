"""The `Example` record that every source yields, and helpers for its labels and split names."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from biacnet_jax.data.listing import FileEntry

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
_SPLIT_WORD = re.compile(
    r"(?<![^-_ ])(?:(?P<train>train(ing)?|imagestr)|(?P<val>val(id(ation)?)?|dev|imagesval)"
    r"|(?P<test>imagests|(public|private)?test(ing)?|h[eo]ld[-_ ]?out))"
    r"(set|data|images)?(?![^-_ \d])",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Example:
    """A labeled image file. Code that takes examples is independent of their source."""

    file: FileEntry
    label: str
    group: str
    """Equal for the images of one lesion or patient. For an ungrouped image it is the path."""
    split: Split | None = None

    @property
    def path(self) -> str:
        return self.file.path


def parse_split_name(name: str) -> Split | None:
    """Returns the split in a name such as `Training`, `valid`, `TestSet` or `seg_train`."""
    splits = [split for match in _SPLIT_WORD.finditer(name) for split in SPLITS if match[split]]
    return splits[0] if splits else None


def remove_split_word(name: str) -> str:
    """Returns `name` in lowercase without its split: `seg` for `seg_train`."""
    return _SPLIT_WORD.sub("", name).strip("-_ ").lower()


def to_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def normalize_name(name: str) -> str:
    """Normalizes case, whitespace and Unicode, and the `7.0` that a spreadsheet makes of `7`."""
    words = to_nfc(name).casefold().split()
    return re.sub(r"^(\d+)\.0+$", r"\1", " ".join(words))


def get_class_names(examples: Iterable[Example]) -> tuple[str, ...]:
    """Returns the distinct labels, sorted."""
    return tuple(sorted({example.label for example in examples}))


def compute_class_weights(labels: Int[np.ndarray, " N"], power: float) -> Float[np.ndarray, " K"]:
    """Returns (N / n_k) ** `power` for each class k, where n_k is its count in `labels`."""
    return ((len(labels) / np.bincount(labels)) ** power).astype(np.float32)

"""The prefixes and suffixes that augmentation tools add to the name of a source image."""

import re
from collections.abc import Sequence
from itertools import islice

from biacnet_jax.data import keywords

ROBOFLOW_SUFFIX = r"\.rf\.[0-9a-f]+"
_KNOWN_PREFIX = re.compile(rf"(?:(?:{'|'.join(sorted(keywords.AUGMENTATION))})\d*[-_ ])+", re.I)
_SEPARATOR = re.compile(r"[-_ .]")
_MAX_SEPARATORS, _MAX_PREFIXES, _MIN_FRACTION = 6, 32, 0.05


def find_prefixes(names: Sequence[str]) -> list[str]:
    """Returns each name's augmentation prefix, or an empty string.

    A prefix is a known word, as in `flip_img7`, or any text that precedes another of the `names`.
    """
    sources = {name for name in names if re.search(r"\d", name)}
    prefixes = [_find_prefix(name, sources) for name in names]
    is_systematic = sum(map(bool, prefixes)) >= _MIN_FRACTION * len(names)
    if is_systematic and len(_to_templates(prefixes)) <= _MAX_PREFIXES:
        return prefixes
    return [""] * len(names)


def to_prefix_expression(prefixes: Sequence[str]) -> str:
    """Returns a regular expression that optionally matches any of `prefixes`."""
    templates = sorted(_to_templates(prefixes), key=lambda x: (-len(x), x))
    return f"(?:{'|'.join(templates)})?" if templates else ""


def _find_prefix(name: str, sources: set[str]) -> str:
    if name[:1].isalpha():
        offsets = [match.start() for match in islice(_SEPARATOR.finditer(name), _MAX_SEPARATORS)]
        for index, start in enumerate(offsets):
            # In `video3_1`, the prefix is the group, even if there is a file named `1`.
            if re.search(r"\d", name[:start]) and not _KNOWN_PREFIX.match(name):
                break
            if any(name[start + 1 : end] in sources for end in (*offsets[index + 1 :], None)):
                return name[: start + 1]
    return match[0] if (match := _KNOWN_PREFIX.match(name)) else ""


def _to_templates(prefixes: Sequence[str]) -> set[str]:
    return {re.sub(r"\d+", r"\\d+", re.escape(prefix)) for prefix in set(prefixes) if prefix}

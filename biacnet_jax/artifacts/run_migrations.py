"""The keys and defaults that each run format changed, and the migration of `config.json`."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from biacnet_jax.data.grouping import infer_group_pattern

RUN_FORMAT_VERSION = 6

ConfigJson = Mapping[str, Any]
"""The content of `config.json`."""

# The keys that each format added, with the values that reproduce the behavior of earlier formats.
_ADDED_KEYS: dict[int, dict[str, dict[str, Any]]] = {
    3: {
        "train": {"stochastic_depth": 0, "balance": 0, "small_steps": 0, "new_layers": "random"},
        "resolved": {"stochastic_depth": 0, "balance": 0, "small_side": None, "neutral": []},
    },
    5: {
        "data": {"class_level": 1, "mask_directories": "", "group_pattern": ""},
        "resolved": {"group_pattern": ""},
    },
    6: {"train": {"trainable_blocks": None}},
}
LAYOUT_KEYS = tuple(f"data.{name}" for name in _ADDED_KEYS[5]["data"])
"""The config keys that control how directories and file names are interpreted."""


class DefaultChange(NamedTuple):
    """From `format_version` on, a command that does not set `key` gets `new_value`."""

    format_version: int
    key: str
    old_value: Any
    new_value: Any
    is_affected: Callable[[ConfigJson], bool] = lambda _: True
    """If only one bundled config changed, whether a run used that config."""


def _is_demo(content: ConfigJson) -> bool:
    return content["data"]["dataset"] == "synthetic"


def _is_paper_kvasir(content: ConfigJson) -> bool:
    """Returns whether the run used `paper/kvasir`, or a renamed config derived from it."""
    is_derived = content["train"]["weight_decay_on"] == "all"
    is_isic = content["data"]["dataset"] == "isic2018"  # `paper/isic2018` always split by image.
    return content["name"] == "paper-kvasir" or (is_derived and not is_isic)


_DEFAULT_CHANGES = (
    DefaultChange(3, "model.image_size", 96, 128, _is_demo),
    DefaultChange(3, "augment.rotation", 20, 0),
    DefaultChange(3, "augment.brightness", 0.2, 0.1),
    DefaultChange(3, "augment.contrast", 0.2, 0.1),
    DefaultChange(3, "augment.saturation", 0.2, 0.1),
    DefaultChange(3, "augment.hue", 0.05, 0.01),
    DefaultChange(3, "augment.erase", 0.25, 0),
    DefaultChange(3, "augment.mixup", 0.4, 0),
    DefaultChange(3, "train.class_weight_power", 0.5, 0),
    DefaultChange(3, "train.stochastic_depth", 0, None),
    DefaultChange(3, "train.balance", 0, None),
    DefaultChange(3, "train.small_steps", 0, 0.7),
    DefaultChange(3, "train.new_layers", "random", "neutral"),
    DefaultChange(4, "data.split_by", "group", "image", _is_paper_kvasir),
    DefaultChange(5, "data.class_level", 1, None),
    DefaultChange(5, "data.mask_directories", "", None),
    DefaultChange(5, "data.group_pattern", "", None),
)


def migrate_config_json(stored: ConfigJson) -> dict[str, Any]:
    """Returns `stored` with the keys of all later formats. `format_version` is unchanged."""
    content = dict(stored)
    for format_version, sections in _ADDED_KEYS.items():
        if stored["format_version"] < format_version:
            content |= {name: content.get(name, {}) | keys for name, keys in sections.items()}
    return content


def is_before_format_5(content: ConfigJson) -> bool:
    """Returns whether the run predates group patterns and the detection of grayscale data."""
    return content["format_version"] < 5


@lru_cache(maxsize=4)
def infer_missing_group_pattern(rows: tuple[tuple[str, str, str], ...]) -> str:
    """Returns the group pattern for a run before format 5, from each (path, label, group).

    The split of such a run ignored the patients and videos in the paths. The pattern reveals the
    resulting leakage.
    """
    return infer_group_pattern(*zip(*rows, strict=True)).pattern


def list_default_changes(content: ConfigJson) -> Iterator[DefaultChange]:
    """Yields the defaults that have changed since the release that started the run."""
    format_version = content["format_version"]
    # Releases 0.2.0 and 0.3.0 rewrote a run of 0.1.0 as format 3 when its data had moved.
    if content.get("versions", {}).get("biacnet-jax") == "0.1.0":
        format_version = min(format_version, 2)
    for change in _DEFAULT_CHANGES:
        if format_version < change.format_version and change.is_affected(content):
            yield change

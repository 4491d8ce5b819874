"""Loads the configs that an ablation compares."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from biacnet_jax.config import STREAM_SWITCHES, Config, ModelConfig
from biacnet_jax.config.loading import find_bundled_configs
from biacnet_jax.errors import UserError, suggest_name
from biacnet_jax.utils.files import PathLike

AblationOverrides = Mapping[str, Mapping[str, Any] | None]
"""The config overrides of each row, by the row's name. The first row is the reference."""

_MAX_DIRECTORY_NAME_LENGTH = 80
# The parts of the model that each bundled ablation varies.
_ABLATED_PARTS = {
    "paper": STREAM_SWITCHES,
    "steps": ("communication",),
    "strengths": ("communication",),
    "fusion": ("gate",),
}


class AblationConfig(NamedTuple):
    config: Config
    explicit_keys: frozenset[str]
    """The keys that the row overrides."""


def load_ablation_configs(
    base_config: Config, rows: AblationOverrides | PathLike
) -> dict[str, AblationConfig]:
    """Applies each row's overrides to `base_config`.

    `rows` is a mapping, the path of a YAML file, or the name of a file in `configs/studies`.
    """
    source = "rows" if isinstance(rows, Mapping) else str(rows)
    overrides_by_row = rows if isinstance(rows, Mapping) else _read_overrides(source)
    if not isinstance(overrides_by_row, Mapping) or not overrides_by_row:
        raise UserError(
            f"{source} must map each row's name to its config overrides, such as "
            "`T2: {model.steps: 2}`."
        )
    _check_ablated_parts_enabled(source, base_config.model)
    configs = {}
    for name, overrides in overrides_by_row.items():
        try:
            configs[str(name)] = _apply_overrides(base_config, overrides or {})
        except UserError as error:
            raise UserError(f"{source}, row {name}: {error}") from error
    if len(set(map(to_directory_name, configs))) < len(overrides_by_row):
        raise UserError(f"{source}: two row names differ only in case or punctuation. Rename one.")
    return configs


def to_directory_name(row_name: str) -> str:
    slug = re.sub(r"\W+", "-", row_name.casefold()).strip("-")
    return slug[:_MAX_DIRECTORY_NAME_LENGTH] or "row"


def _check_ablated_parts_enabled(name: str, model: ModelConfig) -> None:
    """Without the parts that it varies, a table would show one model under several names."""
    if disabled := [f"model.{x}" for x in _ABLATED_PARTS.get(name, ()) if not getattr(model, x)]:
        raise UserError(
            f"The ablation {name} varies parts of BIAC-Net, but the config disables "
            f"{', '.join(disabled)}. Use a config with the whole model, such as the default (with "
            "--set train.trainable_blocks=1 it trains faster), or pass your own --rows."
        )


def _apply_overrides(base_config: Config, overrides: object) -> AblationConfig:
    if not isinstance(overrides, Mapping):
        raise UserError("Write its overrides as {KEY: VALUE}.")
    values = {str(key): None if value == "none" else value for key, value in overrides.items()}
    return AblationConfig(base_config.override(values), frozenset(values))


def _read_overrides(name: str) -> Any:
    bundled = {x.removeprefix("studies/"): y for x, y in find_bundled_configs(".yaml").items()}
    path = bundled.get(name, Path(name).expanduser())
    if not path.is_file():
        raise UserError(
            f"{name} is neither a file nor a bundled ablation. {suggest_name(name, bundled)}"
        )
    try:
        content = path.read_bytes()
        overrides, node = yaml.safe_load(content), yaml.compose(content)
    except yaml.YAMLError as error:
        raise UserError(
            f"{path} is not valid YAML ({' '.join(str(error).split())}). Correct it."
        ) from error
    # `safe_load` silently keeps the last of duplicate keys; the node tree has them all.
    if isinstance(node, yaml.MappingNode) and len(node.value) > len(overrides):
        raise UserError(f"{path} has two rows with the same name. Rename one.")
    return overrides

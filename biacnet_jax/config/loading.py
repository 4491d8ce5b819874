"""Finds and loads config files."""

import runpy
import traceback
from pathlib import Path
from typing import Any

from biacnet_jax.config.reference import read_reference_config
from biacnet_jax.config.schema import Config
from biacnet_jax.errors import UserError, suggest_name
from biacnet_jax.utils.files import PathLike


def find_bundled_configs(suffix: str) -> dict[str, Path]:
    """Returns the bundled files with `suffix`, by names such as `paper/kvasir`."""
    package = Path(__file__).parents[1]
    # A wheel has the configs inside the package, and a checkout has them beside it.
    directory = (package if (package / "configs").is_dir() else package.parent) / "configs"
    return {
        path.relative_to(directory).with_suffix("").as_posix(): path
        for path in sorted(directory.rglob(f"*{suffix}"))
    }


def load_config(file_or_name: Config | PathLike) -> Config:
    """Loads a config from a file, or a bundled config by its name.

    Args:
        file_or_name: A Python file that defines `get_config()`, a YAML file in the format of the
            reference implementation, or a name such as `"kvasir"`. A `Config` is returned as it is.

    Returns:
        The config. If a Python file sets no `name`, the file's stem is used.

    Raises:
        UserError: The file is missing, fails to run, or has an unknown key or an invalid value.
    """
    if isinstance(file_or_name, Config):
        return file_or_name
    bundled = find_bundled_configs(".py")
    path = bundled.get(str(file_or_name), Path(file_or_name).expanduser())
    if not path.is_file():
        raise UserError(
            f"{file_or_name} is neither a file nor a bundled config. "
            + suggest_name(str(file_or_name), bundled)
        )
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_reference_config(path)
    if path.suffix != ".py":
        raise UserError(f"{path} is not a config. Pass a .py file with get_config(), or a .yaml.")
    config = _run_config_file(path)
    return config if config.name else config.override({"name": path.stem})


def run_python_file(path: Path, function_name: str = "") -> Any:
    """Runs `path`, and returns the result of its function `function_name`, if it defines that."""
    try:
        function = runpy.run_path(str(path)).get(function_name)
        return function() if function else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        error_type = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{path}{lines[-1] if lines else ''}: {error_type}{error}") from error


def _run_config_file(path: Path) -> Config:
    config = run_python_file(path, "get_config")
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which must return a Config.")
    return config

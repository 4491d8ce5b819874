"""The `export` command."""

from pathlib import Path

from biacnet_jax.artifacts.model_directory import read_model
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.errors import UserError
from biacnet_jax.interop.pth import write_pth
from biacnet_jax.interop.stablehlo import write_stablehlo
from biacnet_jax.utils.files import PathLike, check_path_absent


def export(model: PathLike, out: PathLike, format: str = "pth") -> list[str]:
    """Exports a model for use without this package.

    Args:
        model: A model directory or a run directory.
        out: The file to write, which must not exist.
        format: "pth" for a PyTorch checkpoint in the format of the reference implementation, or
            "stablehlo" for a `jax.export` file, with its metadata in `OUT.json`.

    Returns:
        The lines that `biacnet export` prints: how to load the file, preprocess its input and
        interpret its output.

    Raises:
        UserError: If `model` cannot be read, if `out` exists or has the wrong suffix, or if the
            format is unknown or cannot represent the model.
    """
    path = check_path_absent(Path(out).expanduser())
    if format not in ("pth", "stablehlo"):
        raise UserError(f"The format cannot be {format!r}. Use pth or stablehlo.")
    if (path.suffix in (".pth", ".pt")) != (format == "pth"):
        raise UserError(f"{path} has the wrong suffix for a {format} file. Use .{format}.")
    metadata, weights = read_model(model)
    if format == "stablehlo":
        return write_stablehlo(path, metadata, weights)
    return write_pth(path, metadata, weights, RunDirectory.from_model_path(model))

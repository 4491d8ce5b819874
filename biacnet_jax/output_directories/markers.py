"""The hidden marker file that identifies a directory as the output of a command."""

from pathlib import Path

from biacnet_jax.output_directories.kinds import OutputKind


def is_marked(directory: Path, kind: OutputKind) -> bool:
    return (directory / kind.marker).exists()


def mark_directory(directory: Path, kind: OutputKind) -> None:
    """Creates `directory` and its marker file. An existing marker keeps its manifest."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / kind.marker).touch()

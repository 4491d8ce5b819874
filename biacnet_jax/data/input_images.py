"""Lists the input images of `predict` and `explain`, without figures that biacnet generated."""

import logging
import os
import re
from collections.abc import Iterable, Set
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from biacnet_jax.data.listing import FileEntry, find_images, list_files
from biacnet_jax.errors import UserError, format_count, format_list
from biacnet_jax.output_directories import DIRECTORY_KINDS, RESULTS, OutputKind
from biacnet_jax.output_directories.kinds import BACKUP_PREFIX
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)

_BACKUP_DIRECTORY = re.compile(rf"^{BACKUP_PREFIX}\d+/")


class _OutputDetector:
    """Detects biacnet's output directories. Lookups are cached per directory."""

    def __init__(self, archive_members: Set[Path]) -> None:
        self._archive_members = archive_members
        self._archive_directories = {path.parent for path in archive_members}
        self.get_kind = cache(self._get_kind)
        self._find_ancestors = cache(self._find_output_ancestors)

    def _has_file(self, path: Path) -> bool:
        return path in self._archive_members or os.path.isfile(path)  # noqa: PTH113 (never raises)

    def _get_kind(self, directory: Path) -> OutputKind | None:
        for kind in DIRECTORY_KINDS:
            signatures = ((kind.marker,), *kind.signatures)
            if any(all(self._has_file(directory / x) for x in names) for names in signatures):
                return kind
        return None

    def _find_output_ancestors(self, directory: str) -> list[tuple[Path, OutputKind, Path]]:
        """Returns the path and kind of each enclosing output directory, and the relative path."""
        resolved = Path(directory).resolve()
        ancestors: list[tuple[Path, OutputKind, Path]] = []
        for ancestor in (resolved, *resolved.parents):
            if kind := self.get_kind(ancestor):
                subdirectory = resolved.relative_to(ancestor)
                mirror = ancestor / kind.mirror_directory / subdirectory
                if mirror.is_dir() or mirror in self._archive_directories:
                    ancestors.append((ancestor, kind, subdirectory))
        return ancestors

    def find_figure_directory(self, path: str) -> Path | None:
        """Returns the output directory of which `path` is a generated figure, or None."""
        directory, name = os.path.split(path)
        for ancestor, kind, subdirectory in self._find_ancestors(directory):
            relative_path = _BACKUP_DIRECTORY.sub("", (subdirectory / name).as_posix())
            if any(fnmatchcase(relative_path, pattern) for pattern in kind.figure_patterns):
                return ancestor
        return None


def find_input_images(
    paths: PathLike | Iterable[PathLike], output_directory: Path | None = None
) -> list[FileEntry]:
    """Calls `find_images`, and skips generated figures.

    Raises `UserError` if one of `paths` is an output directory, or if only figures are found.
    """
    sources = [Path(x) for x in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    archives = [x.resolve() for x in sources if x.suffix.lower() == ".zip" and x.is_file()]
    detector = _OutputDetector({x / file.path for x in archives for file in list_files(x)})
    for source in sources:
        kind = detector.get_kind(source) if source.is_dir() else None
        if kind and kind is not RESULTS:  # Only `evaluate` may write into a directory of images.
            raise UserError(
                f"{source} holds {kind.description}, not input images. "
                "Pass one model, followed only by images."
            )
    files = find_images(sources, output_directory)
    figure_directories = [detector.find_figure_directory(file.path) for file in files]
    if skipped := [str(directory) for directory in figure_directories if directory]:
        summary = f"{format_count(len(skipped), 'figure')} that biacnet generated in:"
        summary += format_list(dict.fromkeys(skipped))
        if len(skipped) == len(files):
            raise UserError(f"Pass input images. {sources[0]} holds only {summary}")
        logger.warning(f"Skipped {summary}")
    return [
        file for file, directory in zip(files, figure_directories, strict=True) if not directory
    ]

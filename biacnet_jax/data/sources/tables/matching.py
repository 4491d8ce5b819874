"""Matches the cells of a table to the files of the data."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath

from biacnet_jax.data.examples import to_nfc
from biacnet_jax.data.listing import FileEntry, strip_image_suffix

MAX_CANDIDATES = 10
"""A name with this many matches stays ambiguous: filtering per row would take quadratic time."""


class FileMatcher:
    """Finds files by name, ignoring letter case, a missing extension and outer directories."""

    def __init__(self, files: Sequence[FileEntry]) -> None:
        self._files = files
        self._files_by_path: dict[str, list[FileEntry]] = defaultdict(list)
        self._files_by_suffix: dict[str, list[FileEntry]] = defaultdict(list)
        for file in files:
            path = _normalize_path(file.path)
            for name in {path, strip_image_suffix(path)}:
                self._files_by_path[name].append(file)
                for suffix in _list_path_suffixes(name)[1:]:
                    self._files_by_suffix[suffix].append(file)

    def find_files(self, cell: str) -> list[FileEntry]:
        """Returns the files that `cell` refers to: several if it is ambiguous, none if missing."""
        name = _normalize_path(cell)
        matches = self._files_by_path.get(name) or self._files_by_suffix.get(name)
        matches = matches or next(
            (self._files_by_path[x] for x in _list_path_suffixes(name) if x in self._files_by_path),
            [],
        )
        if 1 < len(matches) < MAX_CANDIDATES:
            return [file for file in matches if file.path == cell] or matches
        return matches

    def find_relative_files(self, cell: str, directory: str) -> list[FileEntry]:
        """Calls `find_files`, preferring files under `directory`, a `find_directory` result."""
        if not directory:
            return self.find_files(cell)
        path = posixpath.normpath(posixpath.join(directory, cell.replace("\\", "/")))
        if _normalize_path(path) in self._files_by_path:
            return self.find_files(path)
        matches = self.find_files(cell)
        if 1 < len(matches) < MAX_CANDIDATES:
            return [file for file in matches if file.path.startswith(f"{directory}/")] or matches
        return matches

    def find_directory(self, directory: str) -> str:
        """Strips from `directory` the wrapper directories that the files' paths lack."""
        return next((x for x in _list_path_suffixes(directory) if x in self._directories), "")

    @cached_property
    def _directories(self) -> set[str]:
        parents = {posixpath.dirname(file.path) for file in self._files}
        ancestors = {str(x) for parent in parents for x in PurePosixPath(parent).parents}
        return (parents | ancestors) - {"."}


def _normalize_path(path: str) -> str:
    return to_nfc(path).replace("\\", "/").removeprefix("./").casefold()


def _list_path_suffixes(path: str) -> list[str]:
    """Returns `a/b/c`, `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]

"""The record, in a directory's marker file, of the files that a command wrote there."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from biacnet_jax.output_directories.kinds import OutputKind
from biacnet_jax.utils.files import write_json

Digests = dict[str, list[str]]
_DIGESTS = TypeAdapter(Digests)


def compute_digest(path: Path) -> str | None:
    """Returns the SHA-256 of a regular file, and None for any other path."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_content(path: Path) -> bool:
    """Returns False for a missing file, and for an empty one such as `mkstemp` creates."""
    return path.is_symlink() or path.is_dir() or (path.is_file() and path.stat().st_size > 0)


def _is_contained(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts


@dataclass
class Manifest:
    path: Path
    """The marker file."""
    digests: Digests
    """The SHA-256 of each file, by relative path. During an update a file has both its old and its
    new digest. A file from a release without manifests has none."""

    @classmethod
    def from_directory(cls, directory: Path, kind: OutputKind) -> Self:
        """Reads the manifest. Without a valid one, the kind's legacy outputs are unverified."""
        path = directory / kind.marker
        try:
            digests = _DIGESTS.validate_python(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            if kind.had_legacy_marker:
                return cls(path, {})
        except ValueError:
            pass  # The marker is corrupt, or is the empty one of an earlier release.
        else:
            return cls(path, {name: x for name, x in digests.items() if _is_contained(Path(name))})
        files = (file for pattern in kind.legacy_patterns for file in directory.glob(pattern))
        return cls(path, {file.relative_to(directory).as_posix(): [] for file in files})

    def is_unverified(self, name: str) -> bool:
        """Returns whether the output `name` has no digest, so the user may have modified it."""
        return self.digests.get(name) == []

    def is_user_file(self, name: str) -> bool:
        """Returns whether the user created or modified the file `name`."""
        path = self.path.parent / name
        if self.is_unverified(name) or not has_content(path):
            return False
        return compute_digest(path) not in self.digests.get(name, ())

    def write(self) -> None:
        write_json(self.path, self.digests)

"""Lists the files of a directory or a zip under the same paths, without unpacking the zip."""

import errno
import logging
import os
import shutil
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from biacnet_jax.data.decoding.sop_classes import HEADER_SIZE, get_non_image_class
from biacnet_jax.errors import UserError, format_count
from biacnet_jax.utils.files import PathLike, check_outside_data, get_cache_directory

logger = logging.getLogger(__name__)

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp"),
    *(".gif", ".pgm", ".ppm", ".jp2", *DICOM_SUFFIXES),
)
_DICOM_MAGIC_RANGE = slice(128, 132)
_MAX_FILE_BYTES = 10**9
_IGNORED_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini", "dicomdir")


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A lazily read file: on disk, in an archive, or generated from a record or an array."""

    path: str
    """Relative to the source, with forward slashes."""
    version_key: str
    """Changes whenever the content changes."""
    read: Callable[..., bytes]
    """Returns the content. For a file from `list_files`, it accepts a maximum byte count."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass
class DataListing:
    """The contents of a directory or a zip, listed on first use and at most once."""

    path: Path

    @cached_property
    def files(self) -> list[FileEntry]:
        return list_files(self.path)

    @cached_property
    def images(self) -> list[FileEntry]:
        return filter_images(self.files)


def list_files(source: Path) -> list[FileEntry]:
    """Returns all files under `source`, sorted by path, without hidden and system files."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Check the path.")
    files = _walk_directory(source, "", ()) if source.is_dir() else _list_archive_members(source)
    return sorted(files, key=lambda file: file.path)


def strip_image_suffix(path: str) -> str:
    """Removes only a known suffix, because a DICOM file name may be a UID with dots."""
    return path.rpartition(".")[0] if path.lower().endswith(IMAGE_SUFFIXES) else path


def is_dicom(content: bytes) -> bool:
    return content[_DICOM_MAGIC_RANGE] == b"DICM"


def is_image(file: FileEntry) -> bool:
    """Checks the suffix, and then the magic bytes, because DICOM files often have no suffix."""
    if file.path.lower().endswith(IMAGE_SUFFIXES):
        return True
    try:
        return is_dicom(file.read(_DICOM_MAGIC_RANGE.stop))
    except OSError:
        return True  # Decoding it reports the error.


def filter_images(files: Iterable[FileEntry]) -> list[FileEntry]:
    """Returns the files that are images, and warns about DICOM objects that are not."""
    return _skip_non_image_dicom(filter(is_image, files))


def _skip_non_image_dicom(files: Iterable[FileEntry]) -> list[FileEntry]:
    """Removes the DICOM objects that are not images, such as reports and segmentations."""
    classified = [(file, _read_non_image_class(file)) for file in files]
    if counts := Counter(name for _, name in classified if name):
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        logger.warning(f"Skipped {format_count(counts.total(), 'non-image DICOM file')}: {summary}")
    return [file for file, name in classified if not name]


def _read_non_image_class(file: FileEntry) -> str:
    """Returns the SOP class name of a non-image DICOM object, and otherwise an empty string."""
    path = file.path.lower()
    has_dicom_suffix = path.endswith(DICOM_SUFFIXES)
    if path.endswith(IMAGE_SUFFIXES) and not has_dicom_suffix:
        return ""
    try:
        header = file.read(HEADER_SIZE)
    except OSError:
        return ""  # Decoding it reports the error.
    return get_non_image_class(header) if has_dicom_suffix or is_dicom(header) else ""


def find_images(
    paths: PathLike | Iterable[PathLike], output_directory: Path | None = None
) -> list[FileEntry]:
    """Returns the files in `paths` and the images in its directories and zips, with full paths.

    Raises:
        UserError: If a directory or zip has no images, or contains `output_directory`.
    """
    images = []
    for input_path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if output_directory:
            check_outside_data(output_directory, input_path)
        if not input_path.is_dir() and input_path.suffix.lower() != ".zip":
            images.append(create_file_entry(input_path, str(input_path)))
        elif contained_images := list(filter(is_image, list_files(input_path))):
            images += [replace(file, path=str(input_path / file.path)) for file in contained_images]
        else:
            raise UserError(f"{input_path} contains no images. Check the path.")
    kept = _skip_non_image_dicom(images)
    if images and not kept:
        raise UserError(
            f"{images[0].path} is a DICOM object that is not an image. Pass image files."
        )
    return kept


def create_file_entry(disk_path: PathLike, path: str) -> FileEntry:
    """Returns an entry named `path` for the file at `disk_path`, which need not exist."""
    try:
        stat = os.stat(disk_path)  # noqa: PTH116
        # The change time catches a copy that keeps the size and the modification time.
        version_key = f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}-{stat.st_ino}"
    except OSError:
        version_key = "missing"  # Reading it reports the error.
    return FileEntry(path, version_key, partial(_read_file, disk_path))


class _ThreadLocalFile(threading.local):
    """Gives each thread its own file position.

    Python 3.12.1's `ZipFile.open` skips a member's extra field (timestamps, zip64) by a relative
    seek on the shared file, whose position another thread may have changed.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def open_archive(source: Path) -> zipfile.ZipFile:
    """Opens a zip for concurrent reads.

    Raises:
        UserError: If it is corrupt, or its declared size expands by more than the free disk space.
    """
    try:
        archive = zipfile.ZipFile(_ThreadLocalFile(source), metadata_encoding="utf-8")
    except zipfile.BadZipFile:
        raise UserError(
            f"{source} is neither a directory nor a complete zip archive. "
            "Pass a directory, or download the archive again."
        ) from None
    except UnicodeDecodeError:
        raise UserError(
            f"The file names in {source} are not UTF-8. Unpack it, and pass the directory."
        ) from None
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    cache_directory = get_cache_directory("")
    free_bytes = shutil.disk_usage(cache_directory).free
    if unpacked_bytes - source.stat().st_size > free_bytes:
        raise UserError(
            f"{source} unpacks to {unpacked_bytes / 1e9:,.1f} GB, and the disk of "
            f"{cache_directory} has {free_bytes / 1e9:,.1f} GB free. If that size is correct, "
            "set BIACNET_CACHE to a larger disk."
        )
    return archive


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _walk_directory(
    directory: Path, prefix: str, ancestors: tuple[Path, ...]
) -> Iterator[FileEntry]:
    resolved = directory.resolve()
    if resolved in ancestors:  # A symlink cycle.
        return
    for entry in os.scandir(directory):
        if _is_ignored(entry.name):
            continue
        if entry.is_dir():
            yield from _walk_directory(
                Path(entry), f"{prefix}{entry.name}/", (*ancestors, resolved)
            )
        elif entry.is_file() or entry.is_symlink():
            yield create_file_entry(entry.path, prefix + entry.name)


def _list_archive_members(source: Path) -> Iterator[FileEntry]:
    archive = open_archive(source)
    # Of several members with one name, the last wins, as it does when unpacking.
    for name, member in {x.filename.replace("\\", "/"): x for x in archive.infolist()}.items():
        path = PurePosixPath(name.lstrip("/"))
        if not name.endswith("/") and not any(map(_is_ignored, path.parts)):
            version_key = f"{member.file_size}-{member.CRC}"
            yield FileEntry(str(path), version_key, partial(_read_member, archive, member))


def _check_file_size(byte_count: int) -> int:
    if byte_count > _MAX_FILE_BYTES:
        raise OSError(
            errno.EFBIG, f"it has {byte_count / 1e9:.1f} GB; downscale it, or split it into tiles"
        )
    return byte_count


def _read_file(disk_path: PathLike, byte_count: int | None = None) -> bytes:
    with open(disk_path, "rb") as file:  # noqa: PTH123
        return file.read(byte_count or _check_file_size(os.fstat(file.fileno()).st_size))


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, byte_count: int | None = None
) -> bytes:
    try:
        with archive.open(member) as file:
            return file.read(byte_count or _check_file_size(member.file_size))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(
            f"{member.filename} cannot be read from {archive.filename} ({error}). "
            "Unpack the archive, or delete it and download it again."
        ) from error

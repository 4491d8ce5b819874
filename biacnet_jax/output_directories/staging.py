"""Replaces a command's earlier outputs, but never a file that the user created or modified."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath

from biacnet_jax.errors import UserError, format_truncated_list
from biacnet_jax.output_directories.kinds import BACKUP_PREFIX, OutputKind
from biacnet_jax.output_directories.manifest import Manifest, compute_digest, has_content
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)

_ALTERNATIVE_INFIX = re.compile(r"\.new(-\d+)?(?=\.\w+$)")


def check_replaceable(directory: Path, kind: OutputKind, names: Iterable[str]) -> None:
    """Raises `UserError` if the user created or modified any of the outputs `names`."""
    manifest = Manifest.from_directory(directory, kind)
    for name in filter(manifest.is_user_file, names):
        origin = "was modified after it was" if name in manifest.digests else "was not"
        raise UserError(
            f"{directory / name} {origin} written by this command, and will not be overwritten. "
            "Rename it, or pass another --out."
        )


@contextmanager
def stage_outputs(
    directory: Path, kind: OutputKind, input_paths: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """Yields an empty staging directory, whose files move to `directory` if the block succeeds.

    A file that the user created or modified, or that is one of the command's `input_paths`, stays
    in place, and the output of that name becomes `NAME.new.SUFFIX`.
    """
    staging_directory = directory / f"{kind.marker}.staging"
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a process that was killed.
    try:
        with _reraise_write_errors(directory):
            staging_directory.mkdir(parents=True)
        yield staging_directory
        with _reraise_write_errors(directory):
            manifest = Manifest.from_directory(directory, kind)
            inputs = {Path(path).resolve() for path in input_paths}
            for name in [x for x in manifest.digests if (directory / x).resolve() in inputs]:
                del manifest.digests[name]
            _commit_outputs(staging_directory, manifest, kind)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def overwrite_outputs(directory: Path, kind: OutputKind, names: Sequence[str]) -> Iterator[None]:
    """Records the files `names`, which the block writes in place since biacnet reads them back.

    A file that the user created or modified first moves to a backup directory.
    """
    with _reraise_write_errors(directory):
        manifest = Manifest.from_directory(directory, kind)
        _back_up_files(directory, list(filter(manifest.is_user_file, names)))
    yield
    manifest.digests |= {name: [x] for name in names if (x := compute_digest(directory / name))}
    manifest.write()


@contextmanager
def _reraise_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write to {directory}: {error.strerror or error}. "
            "Check the path and the free space, then run the same command again."
        ) from error


def _commit_outputs(staging_directory: Path, manifest: Manifest, kind: OutputKind) -> None:
    """Moves the staged files into place, and removes the outdated outputs.

    If the process is killed at any point, the stored manifest covers every file that was written.
    """
    directory = staging_directory.parent
    paths = (path for path in sorted(staging_directory.rglob("*")) if path.is_file())
    staged = {path.relative_to(staging_directory).as_posix(): path for path in paths}
    sources = {
        target: staged[name]
        for name in sorted(staged, key=lambda name: name == kind.completion_file)
        if (target := _select_target_name(name, staged[name], manifest))
    }
    digests = {target: str(compute_digest(source)) for target, source in sources.items()}
    outdated = [
        name
        for name in sorted(manifest.digests, key=lambda name: name != kind.completion_file)
        if not kind.is_incremental or _ALTERNATIVE_INFIX.sub("", name) in staged
    ]
    unverified = [
        name
        for name in filter(manifest.is_unverified, outdated)
        if has_content(directory / name)
        and compute_digest(directory / name) != digests.get(name, "")
    ]
    _back_up_files(directory, unverified)
    for name in outdated:
        if manifest.is_user_file(name):
            if name not in staged:
                logger.warning(f"{directory / name} is outdated, but is kept: it was modified")
        elif name not in sources or name == kind.completion_file:
            (directory / name).unlink(missing_ok=True)
            del manifest.digests[name]

    for target, digest in digests.items():
        manifest.digests.setdefault(target, []).append(digest)
    manifest.write()
    for target, source in sources.items():
        (directory / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, directory / target)
    manifest.digests |= {target: [digest] for target, digest in digests.items()}
    manifest.write()


def _select_target_name(name: str, source: Path, manifest: Manifest) -> str | None:
    """Returns the name for the output `name`, or None if a user's file has the same content.

    That file must stay out of the manifest, or a later command would overwrite it.
    """
    if not manifest.is_user_file(name):
        return name
    path, relative_path = manifest.path.parent / name, PurePosixPath(name)
    if compute_digest(path) == compute_digest(source):
        return None
    infixes = (".new" if index == 1 else f".new-{index}" for index in count(1))
    names = (str(relative_path.with_stem(relative_path.stem + infix)) for infix in infixes)
    target = next(x for x in names if not manifest.is_user_file(x))
    logger.warning(
        f"{path} is kept, since it may contain your changes. The new version is {Path(target).name}"
    )
    return target


def _back_up_files(directory: Path, names: list[str]) -> None:
    if not names:
        return
    candidates = (directory / f"{BACKUP_PREFIX}{index}" for index in count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    for name in names:
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(directory / name, backup_directory / name)
    logger.warning(
        f"Moved to {backup_directory}, since they may contain your changes: "
        f"{format_truncated_list(names, 5)}"
    )

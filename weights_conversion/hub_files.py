"""Locates published weights and their config files, on disk or on the Hugging Face hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from weights_conversion.checkpoint_files import (
    INDEX_SUFFIX,
    NEEDS_PYTORCH,
    SUFFIXES,
    read_shard_names,
)
from weights_conversion.config_files import CONFIG_FILE, OPEN_CLIP_FILE, PREPROCESSOR_FILE
from weights_conversion.shape_validation import ConversionError

HUB_PREFIX = "hf-hub:"
_SAFETENSORS_FILES = (
    "model.safetensors",
    f"model.safetensors{INDEX_SUFFIX}",
    "open_clip_model.safetensors",
)
_PYTORCH_FILES = (
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX_SUFFIX}",
    "open_clip_pytorch_model.bin",
)

_FileGetter = Callable[[str], Path | None]
"""Returns the local path of a repository's file, or None if the repository lacks it."""


class HubSource(NamedTuple):
    repository: str
    file_name: str | None = None
    """The weights file, if it has none of the standard names."""
    revision: str | None = None

    def __str__(self) -> str:
        name = "/".join(filter(None, (self.repository, self.file_name)))
        return f"{name}@{self.revision}" if self.revision else name


class _CacheMiss(Exception):
    """Only a request can tell whether the repository has a file."""


def find_weights(directory: Path) -> Path | None:
    """Returns the weights file in a local copy of a repository, if there is one."""
    paths = (directory / name for name in (*_SAFETENSORS_FILES, *_PYTORCH_FILES))
    return next((path for path in paths if path.is_file()), None)


def download_weights(source: HubSource) -> Path:
    """Returns the weights file, with its config files beside it. Cached files need no request."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # Slow to import.

    repository, revision = source.repository, source.revision
    names = _list_readable_names(source)

    def get_cached_file(name: str) -> Path | None:
        cached = try_to_load_from_cache(repository, name, revision=revision)
        if cached is None and name not in names:
            raise _CacheMiss
        return Path(cached) if isinstance(cached, str) else None

    def download_file(name: str) -> Path | None:
        nonlocal revision
        with suppress(errors.RemoteEntryNotFoundError):
            path = Path(hf_hub_download(repository, name, revision=revision))
            revision = path.parents[name.count("/")].name  # All files come from one commit.
            return path
        return None

    with _reraise_hub_errors(repository):
        with suppress(_CacheMiss):
            if path := _collect_files(get_cached_file, names):
                return path
        if path := _collect_files(download_file, names):
            return path
    raise _make_missing_weights_error(source, names)


def _list_readable_names(source: HubSource) -> tuple[str, ...]:
    """Returns the names of the weights to look for, so that nothing unreadable is downloaded."""
    has_torch = bool(find_spec("torch"))
    if source.file_name is None:
        return _SAFETENSORS_FILES + _PYTORCH_FILES * has_torch
    suffix = Path(source.file_name.removesuffix(INDEX_SUFFIX)).suffix
    if suffix not in SUFFIXES:
        raise ConversionError(f"{source} is not a weights file. Pass one of {', '.join(SUFFIXES)}.")
    if suffix != ".safetensors" and not has_torch:
        raise ConversionError(f"Reading {source} {NEEDS_PYTORCH}")
    return (source.file_name,)


def _collect_files(get_file: _FileGetter, weights_names: tuple[str, ...]) -> Path | None:
    """Gets the first of `weights_names` that exists, its shards, and the config files."""
    path = None
    for name in weights_names:
        if path := get_file(name):
            break
    if path is None:
        return None
    directory = name.removesuffix(path.name)
    for shard_name in read_shard_names(path) if name.endswith(INDEX_SUFFIX) else ():
        get_file(directory + shard_name)
    if path.name.startswith("open_clip"):
        get_file(directory + OPEN_CLIP_FILE)
    elif (config := get_file(directory + CONFIG_FILE)) and b'"model_type"' in config.read_bytes():
        get_file(directory + PREPROCESSOR_FILE)
    return path


def _make_missing_weights_error(source: HubSource, names: tuple[str, ...]) -> ConversionError:
    url = f"https://huggingface.co/{source.repository}"
    if source.file_name:
        return ConversionError(f"{source.repository} has no {source.file_name}. Check it at {url}.")
    remedy = (
        f"If the weights at {url} have another name, pass {HUB_PREFIX}{source.repository}/FILE."
    )
    if _PYTORCH_FILES[0] in names:
        return ConversionError(
            f"{source.repository} has neither {names[0]} nor {_PYTORCH_FILES[0]}. {remedy}"
        )
    return ConversionError(
        f"{source.repository} has no {names[0]}, and reading {_PYTORCH_FILES[0]} {NEEDS_PYTORCH} "
        + remedy
    )


@contextmanager
def _reraise_hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    url = f"https://huggingface.co/{repository}"
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except ConversionError:
        raise
    except errors.GatedRepoError as error:
        raise ConversionError(
            f"{repository} is a gated repository, and you have no access yet. Accept its terms "
            f"at {url}, then {login} with a token of that account."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ConversionError(
            f"Could not fetch {repository}: it is not on disk, and the Hugging Face hub has no "
            f"public repository of that name. Check the name or, for a private repository, {login}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ConversionError(
            f"Could not fetch {repository}: it has no such revision. Check the text after @."
        ) from error
    except Exception as error:  # The hub's client raises many types, some from its HTTP library.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        causes = (x for x in (error, error.__cause__) if isinstance(x, errors.HfHubHTTPError))
        if any(cause.response.status_code in (401, 403) for cause in causes):
            raise ConversionError(
                f"Could not fetch {repository}: access was denied. Check the name or, for a "
                f"gated or private repository, {login} with a token that may read it."
            ) from error
        raise ConversionError(
            f"Could not fetch {repository} from the Hugging Face hub ({reason}). Check the "
            f"network, or save the weights and the .json files from {url} in one directory and "
            "pass that directory."
        ) from error

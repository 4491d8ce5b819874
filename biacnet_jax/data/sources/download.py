"""Downloads a file into the cache, resumes an interrupted download, and verifies the result."""

import hashlib
import logging
import zipfile
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import requests

from biacnet_jax.errors import UserError
from biacnet_jax.utils.console import create_progress_bar
from biacnet_jax.utils.files import (
    PARTIAL_SUFFIX,
    compute_cache_key,
    fsync_file,
    get_cache_directory,
)

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 1 << 20
_TIMEOUT_SECONDS = 60
_BAR_OPTIONS = {"unit": "B", "unit_scale": True, "delay": 0}


def get_download_path(url: str, checksum: str | None) -> Path:
    name = f"{compute_cache_key(url, checksum)}-{_get_file_name(url)}"
    return get_cache_directory("downloads") / name


def download_file(url: str, checksum: str | None) -> Path:
    """Returns the path of the verified file. The caller must hold the dataset's lock.

    `checksum` has the form `sha256:…` or `md5:…`.
    """
    target = get_download_path(url, checksum)
    if target.exists():
        return target
    partial_path, validator_path = Path(f"{target}{PARTIAL_SUFFIX}"), Path(f"{target}.validator")
    algorithm = checksum.partition(":")[0] if checksum else "sha256"
    try:
        digest = _transfer_file(url, partial_path, validator_path, algorithm)
        _verify_download(url, partial_path, f"{algorithm}:{digest}", checksum)
        fsync_file(partial_path)
        partial_path.rename(target)
    except requests.RequestException as error:  # An OSError that leaves the partial file valid.
        raise UserError(_format_request_error(url, error, validator_path.exists())) from error
    except (OSError, UserError) as error:
        partial_path.unlink(missing_ok=True)
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"Could not write {_get_file_name(url)} to {target.parent}: {error.strerror}. "
            "Free some space, or set BIACNET_CACHE to a directory on another disk."
        ) from error
    finally:
        if not partial_path.exists():
            validator_path.unlink(missing_ok=True)
    if checksum is None:
        logger.warning(f"No checksum is known for {_get_file_name(url)}. Its SHA-256 is {digest}")
    return target


def _get_file_name(url: str) -> str:
    return Path(urlsplit(url).path).name


def _transfer_file(url: str, partial_path: Path, validator_path: Path, algorithm: str) -> str:
    """Downloads the rest of `partial_path`, and returns the file's hex digest.

    `validator_path` stores the response's ETag or Last-Modified value. Sent as If-Range, it makes
    the server return the whole file if that has changed since the download started.
    """
    # Byte offsets must refer to the file, not to a compressed encoding of it.
    headers, offset = {"Accept-Encoding": "identity"}, 0
    if (
        partial_path.exists()
        and validator_path.exists()
        and (version := validator_path.read_text())
    ):
        # One byte of overlap keeps the range satisfiable if the file is already complete.
        offset = max(partial_path.stat().st_size - 1, 0)
        headers |= {"Range": f"bytes={offset}-", "If-Range": version}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        logger.info(f"Downloading {url}" + f", resuming at {offset / 1e6:,.0f} MB" * bool(offset))
        total = offset + int(response.headers.get("Content-Length", 0))
        with (
            partial_path.open("a+b") as file,
            create_progress_bar(
                _get_file_name(url), initial=offset, total=total, **_BAR_OPTIONS
            ) as bar,
        ):
            file.truncate(offset)
            validator_path.write_text(
                response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            )
            file.seek(0)
            digest = hashlib.file_digest(file, algorithm)
            # urllib3 raises if the body is shorter than its Content-Length.
            for chunk in response.iter_content(_CHUNK_SIZE):
                file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
    return digest.hexdigest()


def _verify_download(url: str, path: Path, checksum: str, expected_checksum: str | None) -> None:
    if expected_checksum and checksum != expected_checksum.lower():
        raise UserError(
            f"{url} does not have the expected checksum, {expected_checksum}, and was discarded. "
            "Try again or, if it is another release, set data.sha256 to its checksum."
        )
    if (name := _get_file_name(url)).endswith(".zip") and not zipfile.is_zipfile(path):
        raise UserError(
            f"The downloaded {name} is not a complete zip archive. {_format_remedy(url)}"
        )


def _format_request_error(url: str, error: requests.RequestException, has_partial: bool) -> str:
    if error.response is not None:
        reason = f"the server returned {error.response.status_code} {error.response.reason}."
    elif has_partial:
        return (
            f"Could not download {_get_file_name(url)}: the connection was interrupted. "
            f"Run the same command again to resume. If that fails: {_format_remedy(url)}"
        )
    elif isinstance(error, requests.exceptions.SSLError):
        reason = (
            "the server's certificate could not be verified. "
            "Some servers omit an intermediate certificate that browsers retrieve automatically."
        )
    else:
        reason = "the connection could not be established."
    return f"Could not download {_get_file_name(url)}: {reason} {_format_remedy(url)}"


def _format_remedy(url: str) -> str:
    return f"Download {url} with a browser, and pass its directory as --data."

"""Resolves a timm name, a hub repository, a directory or a file to a weights file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from biacnet_jax.errors import UserError, format_list
from biacnet_jax.models.registry import BACKBONES, parse_backbone_name
from weights_conversion.checkpoint_files import INDEX_SUFFIX, SUFFIXES
from weights_conversion.hub_files import HUB_PREFIX, HubSource, download_weights, find_weights

_TIMM_OWNER = "timm"
_QUICK_GELU_MARKER = "_quickgelu"
_NAME = r"\w[\w.-]*"
_HUB_PATTERN = (
    rf"(?:(?P<owner>{_NAME})/)?(?P<name>{_NAME})"
    rf"(?:/(?P<file>{_NAME}(?:/{_NAME})*))?(?:@(?P<revision>{_NAME}))?"
)


class RemoteWeights(NamedTuple):
    source: HubSource
    architecture: str | None
    """The registered name of one of timm's own repositories. Any other's files must tell."""

    @property
    def implied_arguments(self) -> dict[str, Any]:
        """The backbone arguments that the name states, but the repository's config does not."""
        is_quick_gelu = _QUICK_GELU_MARKER in (self.architecture or "")
        return {"act_layer": "quick_gelu"} if is_quick_gelu else {}


class LocatedWeights(NamedTuple):
    path: Path
    origin: str
    """The name under which a model records its source."""
    implied_arguments: dict[str, Any]


def parse_hub_name(source: str) -> RemoteWeights:
    """Parses `[hf-hub:][OWNER/]NAME[@REVISION]` or `hf-hub:OWNER/NAME/FILE`, without a request."""
    text = re.sub(r"^hf[-_]hub:", "", source)
    match = re.fullmatch(_HUB_PATTERN, text)
    if match is None or (text == source and _is_path_like(source, match)):
        raise UserError(
            f"{source} does not exist. Check the path or, for the Hugging Face hub, write "
            f"{HUB_PREFIX}OWNER/NAME or {HUB_PREFIX}OWNER/NAME/FILE."
        )
    owner, name, file_name, revision = match.groups()
    if owner not in (None, _TIMM_OWNER):
        return RemoteWeights(HubSource(f"{owner}/{name}", file_name, revision), None)
    problem = "is neither on disk nor a registered backbone"
    architecture = parse_backbone_name(f"{owner}/{name}" if owner else name, problem)
    if (default_tag := BACKBONES[architecture].pretrained_tag) is None:
        raise UserError(f"{architecture} has no published weights. Set model.pretrained=false.")
    # timm publishes the weights of a quick GELU architecture under the name of the GELU one.
    name = f"{architecture.replace(_QUICK_GELU_MARKER, '')}.{name.partition('.')[2] or default_tag}"
    return RemoteWeights(HubSource(f"{_TIMM_OWNER}/{name}", file_name, revision), architecture)


def locate_weights(source: str) -> LocatedWeights:
    """Finds the weights file, and downloads it if necessary."""
    path = Path(source).expanduser()
    if path.is_dir():
        if weights_path := find_weights(path):
            return LocatedWeights(weights_path, source, {})
        files = sorted(str(file) for file in path.iterdir() if file.suffix in SUFFIXES)
        raise UserError(f"{source} is a directory. Pass a weights file.{format_list(files)}")
    if path.is_file() and not path.name.endswith((*SUFFIXES, INDEX_SUFFIX)):
        raise UserError(f"{source} is not a weights file. Pass one of {', '.join(SUFFIXES)}.")
    if path.exists():
        return LocatedWeights(path, source, {})
    remote = parse_hub_name(source)
    path = download_weights(remote.source)
    prefix = HUB_PREFIX if remote.source.file_name else ""  # Otherwise it would read as a path.
    return LocatedWeights(path, f"{prefix}{remote.source}", remote.implied_arguments)


def _is_path_like(source: str, match: re.Match[str]) -> bool:
    """Keeps a mistyped path, such as `runs/kvasr`, from being sent to the hub."""
    is_in_directory = match["owner"] not in (None, _TIMM_OWNER) and Path(match["owner"]).is_dir()
    return bool(match["file"]) or Path(source).suffix in SUFFIXES or is_in_directory

"""Downloads from a mock of the Hugging Face hub."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import biacnet_jax as biacnet
from biacnet_jax.interop.pretrained import validate_backbone
from biacnet_jax.interop.sources import parse_hub_name
from tests.helpers import assert_user_error
from tests.interop.checkpoint_helpers import IMAGENET_VIT, load_as_backbone, write_safetensors
from weights_conversion import ConversionError, hub_files
from weights_conversion.hub_files import HubSource

REPOSITORY = "owner/model"
SOURCE = HubSource(REPOSITORY)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.files`. Any other file gets `hub.error`: a status and the hub's error code.

    If `hub.token` is set, a request without that token is refused as by a gated repository.
    """
    state = SimpleNamespace(files={}, error=(404, "EntryNotFound"), requests=[], token=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(name := self.path.rpartition("/")[2])
            content, (status, code) = state.files.get(name, b""), state.error
            if state.token and self.headers["Authorization"] != f"Bearer {state.token}":
                content, status, code = b"", 401, "GatedRepo"
            self.send_response(200 if content else status)
            self.send_header("X-Error-Code", "" if content else code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setenv("HF_TOKEN", "hf_default")  # It hides the developer's own token.
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("files", "error", "expected"),
    [
        ([], (401, "GatedRepo"), ["gated", "Accept its terms", "HF_TOKEN"]),
        (["config.json"], (403, "GatedRepo"), ["gated", "Accept its terms"]),
        ([], (403, ""), ["denied", "token"]),
        ([], (404, "RepoNotFound"), ["no public repository", "private"]),
        ([], (404, "EntryNotFound"), ["model.safetensors", "hf-hub:owner/model/FILE"]),
    ],
)
def test_download_error_names_cause_and_remedy(hub, cli, tmp_path, files, error, expected):
    hub.files, hub.error = dict.fromkeys(files, b"{}"), error
    assert_user_error(cli("convert", REPOSITORY, "--out", tmp_path / "out"), REPOSITORY, *expected)


def test_pytorch_weights_are_downloaded_only_if_pytorch_is_installed(hub, monkeypatch):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"weights"}
    monkeypatch.setattr(hub_files, "find_spec", lambda name: None)
    with pytest.raises(ConversionError, match=r"pytorch_model\.bin needs PyTorch: pip install"):
        hub_files.download_weights(SOURCE)
    with pytest.raises(ConversionError, match=r"pytorch_model\.bin needs PyTorch: pip install"):
        hub_files.download_weights(HubSource(REPOSITORY, "pytorch_model.bin"))
    assert "pytorch_model.bin" not in hub.requests

    monkeypatch.setattr(hub_files, "find_spec", lambda name: object())
    path = hub_files.download_weights(SOURCE)
    assert path.read_bytes() == b"weights" and path.with_name("config.json").exists()
    hub.requests.clear()
    assert hub_files.download_weights(SOURCE) == path and not hub.requests


def test_safetensors_are_preferred_and_missing_weights_raise_error(hub, monkeypatch):
    monkeypatch.setattr(hub_files, "find_spec", lambda name: object())
    hub.files = {"config.json": b"{}"}
    with pytest.raises(ConversionError, match=r"neither model\.safetensors nor"):
        hub_files.download_weights(HubSource("owner/empty"))
    hub.files |= {"model.safetensors": b"safe", "pytorch_model.bin": b"pickle"}
    assert hub_files.download_weights(SOURCE).read_bytes() == b"safe"


def test_gated_repository_loads_with_the_users_token(hub, tmp_path, monkeypatch):
    weights = write_safetensors(tmp_path, IMAGENET_VIT, "timm").read_bytes()
    hub.files = {"model.safetensors": weights, "config.json": b'{"architecture": "vit_debug"}'}
    hub.token = "hf_accepted"
    with pytest.raises(biacnet.UserError, match="gated repository"):
        load_as_backbone(f"hf-hub:{REPOSITORY}")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    metadata = load_as_backbone(f"hf-hub:{REPOSITORY}")[0]
    assert (metadata.origin, metadata.architecture.backbone) == (REPOSITORY, "vit_debug")


@pytest.mark.parametrize(
    ("source", "weights_name", "other_names"),
    [
        (SOURCE, "model.safetensors", ["config.json", "preprocessor_config.json"]),
        (SOURCE, "model.safetensors.index.json", ["a.safetensors", "b.safetensors"]),
        (SOURCE, "open_clip_model.safetensors", ["open_clip_config.json"]),
        (HubSource(REPOSITORY, "encoder.safetensors"), "encoder.safetensors", []),
    ],
)
def test_companion_files_are_downloaded_once(hub, source, weights_name, other_names):
    content = {"model_type": "vit", "weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    hub.files = dict.fromkeys([weights_name, *other_names], json.dumps(content).encode())
    path = hub_files.download_weights(source)
    assert path.name == weights_name and {x.name for x in path.parent.iterdir()} == set(hub.files)
    hub.requests.clear()
    assert hub_files.download_weights(source) == path and not hub.requests


def test_interrupted_download_fetches_the_remaining_config(hub):
    hub.files = {"model.safetensors": b"weights", "config.json": b'{"model_type": "vit"}'}
    hub.error = (403, "")
    with pytest.raises(ConversionError, match="denied"):
        hub_files.download_weights(SOURCE)
    hub.files["preprocessor_config.json"] = b"{}"
    assert hub_files.download_weights(SOURCE).with_name("preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("timm/resnet18", "timm/resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.tv_in1k", "timm/resnet18.tv_in1k"),
        ("owner/resnet18", "owner/resnet18"),
        ("hf_hub:facebook/dinov2-small@v1", "facebook/dinov2-small@v1"),
        ("hf-hub:owner/model/weights/encoder.pth", "owner/model/weights/encoder.pth"),
        ("vit_base_patch16_clip_quickgelu_224.openai", "timm/vit_base_patch16_clip_224.openai"),
    ],
)
def test_hub_name_resolves_to_repository(source, expected):
    remote = parse_hub_name(source)
    assert str(remote.source) == expected
    assert remote.implied_arguments == ({"act_layer": "quick_gelu"} if "quick" in source else {})


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("runs/kvasr", "does not exist"),
        ("models/a/encoder", "does not exist"),
        ("owner/encoder.pth", "does not exist"),
        ("timm/swin_tiny", "neither on disk nor a registered"),
        ("xyz", "list_backbones"),
        ("vit", "no published weights"),
    ],
)
def test_unknown_backbone_gets_short_error_without_request(
    hub, tmp_path, monkeypatch, backbone, expected
):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(biacnet.UserError, match=expected) as raised:
        validate_backbone(biacnet.ModelConfig(backbone=backbone))
    assert len(str(raised.value)) < 320 and not hub.requests

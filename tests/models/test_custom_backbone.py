"""A backbone that is defined and registered in this file works in the whole product."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from flax import nnx

import biacnet_jax as biacnet
from biacnet_jax.models import Backbone, BackboneConfig, register_backbone, unregister_backbone
from biacnet_jax.models.registry import BACKBONES
from biacnet_jax.models.weights import get_abstract_state
from tests.helpers import (
    assert_user_error,
    make_model_config,
    make_test_config,
)


class PatchNet(Backbone):
    def __init__(self, channels, patch_size, *, rngs):
        self.conv1 = nnx.Conv(3, channels, (patch_size, patch_size), patch_size, rngs=rngs)

    def forward_features(self, images):
        return jax.nn.relu(self.conv1(images))


@dataclass(frozen=True)
class PatchNetConfig(BackboneConfig):
    num_features: int = 16
    output_stride: int = 8

    def create_module(self, model_config, *, options, rngs):
        return PatchNet(self.num_features, self.output_stride, rngs=rngs)


@pytest.fixture(scope="module")
def run(image_directory, tmp_path_factory):
    register_backbone("patchnet", PatchNetConfig())
    try:
        config = make_test_config(image_directory, {"model.backbone": "patchnet"})
        yield biacnet.train(config, tmp_path_factory.mktemp("custom_backbone") / "run").folder
    finally:
        unregister_backbone("patchnet")


def test_custom_backbone_trains_explains_saves_and_loads(run, image_directory, tmp_path):
    classifier, images = biacnet.load(run), sorted(image_directory.rglob("*.png"))[:2]
    assert isinstance(classifier.model.backbone, PatchNet)
    assert classifier.model.backbone.conv1.bias[...].any()  # It is initialized to zero.
    assert "patchnet" in (run / "report.html").read_text("utf-8")

    explanations = classifier.explain(images)
    assert explanations.raw_maps.shape == (2, 4, 4) and np.isfinite(explanations.raw_maps).all()

    classifier.save(tmp_path / "model")
    restored = biacnet.load(tmp_path / "model")
    np.testing.assert_array_equal(
        restored.predict(images).logits, classifier.predict(images).logits
    )


def test_custom_backbone_exports_to_stablehlo_but_not_to_pth(run, tmp_path):
    biacnet.export(run, tmp_path / "model.stablehlo", "stablehlo")
    with pytest.raises(biacnet.UserError, match="patchnet has no PyTorch key mapping"):
        biacnet.export(run, tmp_path / "model.pth")
    assert not (tmp_path / "model.pth").exists()


def test_attention_saliency_without_attention_raises_user_error(run, image_directory):
    with pytest.raises(biacnet.UserError, match="patchnet has no attention"):
        biacnet.load(run).explain(next(image_directory.rglob("*.png")), layer="attention")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"model.pretrained": True}, "patchnet has no published weights"),
        ({"train.stochastic_depth": 0.1}, "train.stochastic_depth"),
    ],
)
def test_unsupported_setting_raises_user_error(run, image_directory, tmp_path, setting, expected):
    config = make_test_config(image_directory, {"model.backbone": "patchnet"} | setting)
    with pytest.raises(biacnet.UserError, match=expected):
        biacnet.train(config, tmp_path / "run")


def test_loading_without_registration_names_the_remedy(run, monkeypatch):
    monkeypatch.delitem(BACKBONES, "patchnet")
    with pytest.raises(biacnet.UserError, match=r"register_backbone\('patchnet', config\)") as info:
        biacnet.load(run)
    assert "corrupt" not in str(info.value)


def test_import_option_registers_the_backbone_for_a_command(
    run, image_directory, cli, tmp_path, monkeypatch
):
    command = ["predict", run, image_directory / "round"]
    expected = cli(*command).out
    monkeypatch.delitem(BACKBONES, "patchnet")
    assert_user_error(cli(*command), "--import")
    (tmp_path / "backbone.py").write_text(
        f"from {__name__} import PatchNetConfig, register_backbone\n"
        "register_backbone('patchnet', PatchNetConfig())\n"
    )
    assert cli(*command, "--import", tmp_path / "backbone.py").out == expected != ""
    assert_user_error(cli(*command, "--import", tmp_path / "absent.py"), "absent.py")


@pytest.mark.parametrize(("channels", "patch_size"), [(32, 8), (16, 4)])
def test_undeclared_feature_shape_raises_user_error(monkeypatch, channels, patch_size):
    class MismatchedConfig(PatchNetConfig):
        def create_module(self, model_config, *, options, rngs):
            return PatchNet(channels, patch_size, rngs=rngs)

    monkeypatch.setitem(BACKBONES, "mismatched", MismatchedConfig())
    config = make_model_config(backbone="mismatched")
    with pytest.raises(biacnet.UserError, match=r"declares \(batch, 8, 8, 16\)"):
        nnx.eval_shape(lambda: biacnet.BIACNet(config, rngs=nnx.Rngs(0))(np.zeros((1, 64, 64, 3))))


@pytest.mark.parametrize(
    ("create_layer", "expected"),
    [
        (lambda rngs: nnx.BatchNorm(16, rngs=rngs), "Set has_batch_statistics = True"),
        (lambda rngs: nnx.Dropout(0.1, rngs=rngs), r"backbone\.extra\.rngs\.count is a RngCount"),
    ],
    ids=["batch_norm", "dropout"],
)
def test_undeclared_state_raises_user_error(monkeypatch, create_layer, expected):
    class StatefulConfig(PatchNetConfig):
        def create_module(self, model_config, *, options, rngs):
            module = super().create_module(model_config, options=options, rngs=rngs)
            module.extra = create_layer(rngs)
            return module

    monkeypatch.setitem(BACKBONES, "stateful", StatefulConfig())
    with pytest.raises(biacnet.UserError, match=expected):
        get_abstract_state(make_model_config(backbone="stateful"))

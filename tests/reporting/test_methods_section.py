import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.config import STREAM_SWITCHES
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.models.registry import get_backbone_config
from biacnet_jax.reporting.context import ReportContext, ReportedSplit
from biacnet_jax.reporting.methods_section import describe_methods, describe_split
from biacnet_jax.reporting.methods_section.formatting import format_number
from biacnet_jax.tasks.predictions import Calibration
from tests.helpers import make_model_metadata

NO_STREAMS = {f"model.{switch}": False for switch in STREAM_SWITCHES}
TEST_SPLIT = ReportedSplit(False, {"n": 20, "groups": 20}, None)


def make_records(groups):
    splits = ("train", "train", "val", "test")
    return [SplitRecord("", *fields, "") for fields in zip("abab", groups, splits, strict=True)]


def make_context(config, epoch_count=None):
    """Returns the context of a run that was trained with `config`, without any file."""
    backbone = get_backbone_config(config.model)
    resolved = resolve_config(
        config,
        supports_drop_path=backbone.supports_drop_path,
        default_drop_path_rate=backbone.default_drop_path_rate,
        round_image_size=backbone.round_image_size,
    )
    history = [
        {"epoch": str(epoch), "val_macro_f1": str(1 / (1 + abs(epoch - 2))), "val_loss": "1"}
        for epoch in range(1, 1 + (epoch_count or config.train.epochs))
    ]
    run = SimpleNamespace(
        read_config=lambda: config,
        read_resolved_config=lambda: resolved,
        read_stored_settings=lambda: SimpleNamespace(neutral_layers=()),
        read_history=lambda: history,
        read_split_records=lambda: make_records("abcd"),
        read_versions=lambda: {"biacnet-jax": biacnet.__version__, "jax": "1.0"},
        get_group_pattern=lambda: "",
    )
    metadata = make_model_metadata(config.model.resolve_defaults(), ("a", "b"))
    return ReportContext("title", "the test set", metadata, run)


def get_methods_text(context, split=TEST_SPLIT):
    return " ".join(describe_methods(context, split).values())


@pytest.mark.parametrize(
    ("overrides", "expected_phrases", "absent_phrases"),
    [
        (
            {},
            [
                "fine-tuned for 20 epochs",
                "4 steps of bidirectional communication, with learned coefficients",
                "cosine schedule with linear warm-up over the first 10%",
                "factor of 0.8 per transformer block",
                "inverse square root of its class frequency",
                "from 0 in the first block to 0.2 in the last",
                "first 70% of the training steps used 160 × 160 pixels",
                "highest validation macro-F1 (epoch 2)",
            ],
            ["mixup", "frozen", "Test-time", "cluster", "window"],
        ),
        ({"model.backbone": "resnet50"}, ["ResNet backbone", "per stage"], ["Stochastic depth"]),
        ({"model.pretrained": False}, ["from scratch"], ["fine-tuned", "Layer-wise"]),
        (NO_STREAMS | {"model.class_token": True}, ["on its class token"], ["BIAC-Net", "stream"]),
        (
            {"model.steps": 0, "model.gate": False, "model.merge": "sum"},
            ["streams was disabled", "fused by summation"],
            ["coefficient"],
        ),
        ({"model.alpha": 1}, ["α fixed at 1 and β learned"], []),
        ({"train.freeze_epochs": 20}, ["frozen throughout"], ["Layer-wise"]),
        (
            {"train.trainable_blocks": 2},
            [
                "Only the last 2 of the backbone's 12 transformer blocks and all later layers",
                "up to 4 fixed views of each image: the unaugmented image, and 3 augmented once",
                "frozen blocks were never dropped",
            ],
            ["progressive", "Batch normalization", "first n"],
        ),
        (
            {"train.trainable_blocks": 0, "train.views": 1, "train.stochastic_depth": 0.1},
            ["was trained for 20", "frozen throughout", "No data augmentation"],
            ["Layer-wise", "Stochastic depth", "views", "flipping"],
        ),
        (
            {"model.backbone": "densenet121", "train.trainable_blocks": 1, "train.views": None},
            ["DenseNet backbone", "before the last of the backbone's 4 stages used and kept its"],
            ["views", "Stochastic depth"],
        ),
        (
            {"model.backbone": "vit", "model.backbone_args": "depth=3,norm_eps=1e-5,pre_norm=true"},
            ["(vit; 3 blocks of width 768", "depth = 3, norm_eps = 1 × 10⁻⁵, and pre_norm = true)"],
            [],
        ),
        (
            {"model.backbone": "convnext_tiny", "model.backbone_args": "depths=[1,1,2,1]"},
            ["ConvNeXt backbone (convnext_tiny; configured with depths = [1, 1, 2, 1])"],
            ["transformer"],
        ),
        ({"model.backbone": "swin_tiny_patch4_window7_224"}, ["Swin", "0.8 per stage"], []),
        (
            NO_STREAMS | {"model.class_token": True, "train.patch_dropout": 0.5},
            ["removed a random 50% of each image's patch tokens before the first block"],
            [],
        ),
        ({"train.sampler_power": 0}, ["uniformly with replacement"], ["Class-balanced"]),
        ({"augment.preset": "radiograph"}, ["color jitter"], ["flipping"]),
        (
            {"augment.enabled": False, "augment.mixup": 0.5, "train.class_weight_power": 0.7},
            ["No data augmentation", "frequency raised to the power of 0.7"],
            ["mixup", "mixed batches"],
        ),
    ],
)
def test_methods_describe_only_what_config_enables(overrides, expected_phrases, absent_phrases):
    text = get_methods_text(make_context(biacnet.Config().override(overrides)))
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert [phrase for phrase in absent_phrases if phrase in text] == []
    assert not re.search(r"\b(model|train|data|augment)\.\w|None|  ", text)


def test_methods_describe_paper_recipe():
    text = get_methods_text(make_context(biacnet.load_config("paper/kvasir")))
    assert "was 1 × 10⁻³ and was multiplied by 0.9 every 5 epochs." in text
    assert "weight decay of 0.01 on all parameters." in text
    assert "its inverse class frequency; mixed batches were unweighted" in text
    for phrase in ("warm-up", "Layer-wise", "Stochastic depth", "progressive", "Class-balanced"):
        assert phrase not in text


def test_methods_name_no_epoch_for_unfinished_run():
    text = get_methods_text(make_context(biacnet.Config(), epoch_count=3))
    assert "3 of 20 scheduled epochs" in text and "(epoch" not in text
    assert "No post hoc calibration" in text and "full resolution" not in text


def test_methods_of_standalone_model_claim_no_training():
    context = make_context(biacnet.Config())
    preprocessing = replace(context.metadata.preprocessing, center_crop=0.9, window=(-160, 240))
    metadata = replace(
        context.metadata,
        preprocessing=preprocessing,
        calibration=Calibration(1.5),
        origin="/home/alice/weights/best.pth",
    )
    context = replace(context, metadata=metadata, run=None, flips=True)
    assert list(describe_methods(context, TEST_SPLIT)) == ["Model", "Evaluation"]
    text = get_methods_text(context)
    assert "derived from weights/best.pth" in text and "alice" not in text
    assert "shorter side of 248 pixels" in text and "window from −160 to 240" in text
    assert "by temperature scaling, with a temperature of 1.50" in text
    assert "Test-time augmentation" in text and "could not be assessed" in text


def test_methods_state_whether_leaked_images_were_excluded():
    context, all_metrics = make_context(biacnet.Config()), {"n": 20, "groups": 12}
    text = get_methods_text(context, ReportedSplit(False, all_metrics, {"n": 15, "groups": 9}))
    assert "(15 images in 9 groups), after excluding 5 images" in text
    assert "cluster Bayesian bootstrap" in text
    text = get_methods_text(context, ReportedSplit(False, all_metrics, {"n": 0}))
    assert "(20 images in 12 groups). All of these images duplicated" in text


@pytest.mark.parametrize(
    ("groups", "expected_phrases"),
    [
        ("abcd", ["split was made at the image level"]),
        ("aabc", ["formed 3 groups", "no group spanned"]),
        ("abac", ["a (n = 2) and b (n = 2)", "had 1 image whose group also occurred"]),
        ("abca", ["1 group spanned more than one split"]),
    ],
)
def test_describe_split_reports_groups_that_span_splits(groups, expected_phrases):
    text = describe_split(biacnet.Config(), make_records(groups), "")
    assert all(phrase in text for phrase in expected_phrases), text


def test_format_number_keeps_all_digits():
    values = (0, 0.05, -0.5, 2.5e-4, 1e-10)
    assert list(map(format_number, values)) == ["0", "0.05", "−0.5", "2.5 × 10⁻⁴", "1 × 10⁻¹⁰"]

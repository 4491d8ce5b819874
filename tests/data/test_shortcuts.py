import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_sample_weight

from biacnet_jax.data.audit import shortcuts as audit_module
from biacnet_jax.data.audit.linear_probe import (
    assign_folds,
    compute_balanced_accuracy_and_z_score,
    predict_out_of_fold,
)
from biacnet_jax.data.audit.shortcut_features import measure_acquisition
from biacnet_jax.data.audit.shortcut_summary import format_shortcut_audit
from biacnet_jax.data.audit.shortcuts import audit_shortcuts, audit_training_data
from biacnet_jax.data.examples import Example
from biacnet_jax.data.image_metadata import IMAGE_METADATA_DTYPE
from biacnet_jax.data.listing import filter_images, list_files
from biacnet_jax.reporting.page import render_template


def make_examples(labels, groups=None):
    groups = range(len(labels)) if groups is None else groups
    return [Example(None, str(x), str(y), "train") for x, y in zip(labels, groups, strict=True)]


def make_image_metadata(image_count, seed=0):
    rng, metadata = np.random.default_rng(seed), np.zeros(image_count, IMAGE_METADATA_DTYPE)
    metadata["shape"] = rng.integers(100, 110, (image_count, 2))
    metadata["format"] = rng.choice([b"PNG", b"TIFF"], image_count)
    metadata["acquisition"]["border"] = rng.integers(0, 256, (image_count, 12, 1))
    return metadata


def find_shortcuts(audit):
    return [name for name, source in audit["sources"].items() if source["is_shortcut"]]


def test_measure_acquisition_gives_border_colors_and_jpeg_step():
    pixels = np.full((64, 96, 3), 50, np.uint8)
    pixels[4:-4, 6:-6] = 255
    pixels[-4:, 32:64] = (0, 200, 0)
    image, steps = Image.fromarray(pixels), []
    for name, quality in (("PNG", 0), ("JPEG", 100), ("JPEG", 50)):
        image.save(buffer := io.BytesIO(), name, quality=quality)
        border, step = measure_acquisition(image, buffer.getvalue())
        steps.append(step)
    assert border.tolist() == [[50] * 3] * 4 + [[0, 200, 0]] + [[50] * 3] * 7
    assert steps == [0, 1, 57.625]  # The last is the mean of the JPEG standard's table K.1.


@pytest.mark.parametrize("balanced", [False, True])
def test_linear_probe_matches_scikit_learn(balanced):
    rng = np.random.RandomState(0)
    labels, inputs = rng.choice(3, 90, p=[0.6, 0.3, 0.1]), rng.rand(90, 6).astype(np.float32)
    folds = assign_folds(labels, np.arange(90), rng)
    scores, train = predict_out_of_fold(inputs, labels, folds, balanced=balanced), folds != 2
    weights = compute_sample_weight("balanced", labels[train]) if balanced else None
    ridge = Ridge(3).fit(inputs[train], np.eye(3)[labels[train]], weights)
    np.testing.assert_allclose(scores[~train], ridge.predict(inputs[~train]), atol=1e-4)
    balanced_accuracy, _ = compute_balanced_accuracy_and_z_score(
        labels, scores.argmax(1), np.arange(90)
    )
    assert balanced_accuracy == pytest.approx(balanced_accuracy_score(labels, scores.argmax(1)))


@pytest.mark.parametrize(
    ("source", "cue"),
    [
        ("size", "640×480 pixels"),
        ("format", "PNG, quantization step 8.0"),
        ("border", "green at the left of the bottom edge"),
    ],
)
def test_synthetic_shortcut_is_detected_with_its_class(source, cue):
    labels, metadata = np.repeat(list("abcd"), [300, 100, 100, 40]), make_image_metadata(540)
    if source == "size":
        metadata["shape"][500:] = (480, 640)
    elif source == "format":
        metadata["format"][500:], metadata["acquisition"]["jpeg_step"][500:] = b"PNG", 8
    else:
        metadata["acquisition"]["border"][500:, 3] = (0, 160, 120)
    audit = audit_shortcuts(make_examples(labels), metadata, "images")
    assert audit["baseline"] == {"accuracy": 300 / 540, "balanced_accuracy": 0.25}
    assert find_shortcuts(audit) == [source]
    result = audit["sources"][source]
    assert list(result["classes"]) == ["d"] and result["classes"]["d"] > 0.95
    assert result["cues"][cue] == {"d": 1, "a": 0, "b": 0, "c": 0}
    assert f"  {cue}: d 100%, a 0%, b 0%, c 0%" in format_shortcut_audit(audit)


@pytest.mark.parametrize("group_size", [1, 10])
def test_random_labels_give_no_shortcut(group_size):
    """The images of a group are equal, so folds that ignore groups would predict perfectly."""
    for seed in range(10):
        labels = np.random.default_rng([seed, 1]).choice(3, 80, p=[0.7, 0.2, 0.1])
        groups = np.arange(80).repeat(group_size)
        examples, metadata = (
            make_examples(labels[groups], groups),
            make_image_metadata(80, seed)[groups],
        )
        audit = audit_shortcuts(examples, metadata, "images")
        assert [x["verdict"] for x in audit["sources"].values()] == ["no clear signal"] * 3


def test_audit_ignores_the_test_split():
    examples, metadata = make_examples(np.arange(300) % 2), make_image_metadata(300)
    examples[100:] = [replace(x, split="test") for x in examples[100:]]
    metadata["shape"][100::2] = 7
    expected = audit_training_data(examples[:100], metadata[:100])
    assert audit_training_data(examples, metadata) == expected


def test_too_few_groups_are_reported_and_large_sets_are_sampled(monkeypatch):
    labels, metadata = ["rare"] * 4 + ["a", "b"] * 98, np.zeros(200, IMAGE_METADATA_DTYPE)
    metadata["shape"] = 9
    for image_count in (0, 4, 23):
        audit = audit_shortcuts(
            make_examples(labels[:image_count]), metadata[:image_count], "images"
        )
        assert "need 20 groups" in audit["not_examined"] and not audit["sources"]
    audit = audit_shortcuts(make_examples(labels), metadata, "images")
    assert (audit["images"], audit["skipped_classes"]) == (196, ["rare"])
    assert {x["verdict"] for x in audit["sources"].values()} == {"same in all images"}
    monkeypatch.setattr(audit_module, "_MAX_IMAGE_COUNT", 50)
    assert audit_shortcuts(make_examples(labels[4:]), metadata[4:], "images")["images"] == 50


def test_report_shows_the_audit_and_escapes_class_names(finished_run):
    page = (finished_run / "report.html").read_text("utf-8")
    assert "Shortcut audit" in page and "32 training and validation images" in page
    metadata = make_image_metadata(60)
    metadata["shape"][::2] = 7
    audit = audit_shortcuts(make_examples(["<b>", "c"] * 30), metadata, "images")
    section = render_template("shortcuts.html.jinja", audit=audit)
    assert "The image size predicts the label" in section
    assert "<th>&lt;b&gt;</th><td>100%</td>" in section and "<b>" not in section


def test_kvasir_has_a_green_inset_only_in_the_lower_tract(real_data_directory):
    files = filter_images(list_files(real_data_directory / "kvasir/kvasir-dataset.zip"))[::8]
    metadata = make_image_metadata(len(files))
    contents = (file.read() for file in files)
    metadata["acquisition"] = [measure_acquisition(Image.open(io.BytesIO(x)), x) for x in contents]
    audit = audit_shortcuts(
        make_examples([x.path.split("/")[-2] for x in files]), metadata, "images"
    )
    [inset] = [y for x, y in audit["sources"]["border"]["cues"].items() if x.startswith("green")]
    absent = {name for name, frequency in inset.items() if frequency == 0}
    assert absent == {"esophagitis", "normal-pylorus", "normal-z-line"}

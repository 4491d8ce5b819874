import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax.cli.arguments import create_parser
from biacnet_jax.experiments.ablation_configs import load_ablation_configs
from scripts import config_reference
from tests.helpers import (
    BIACNET,
    ROOT,
    make_model_config,
    make_model_metadata,
    make_noise_image,
    make_random_weights,
    make_test_options,
)

TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")


def read_code_samples(page, language):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_config_reference_is_up_to_date():
    assert config_reference.PAGE.read_text("utf-8") == config_reference.render_page()


@pytest.mark.parametrize("as_written", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_runs(image_directory, cli, tmp_path, monkeypatch, as_written):
    """The quick form trains a smaller network."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_directory, "my_images")
    shutil.copytree(image_directory / "round", "new_images")
    shutil.copytree(image_directory.parent / "masks", "my_masks")
    [table] = re.findall(r"```csv\n(.*?)\n", TUTORIAL)
    paths = sorted(
        os.path.relpath(path, image_directory) for path in image_directory.rglob("*.png")
    )
    rows = (f"{x},{x.split('/')[0]},P{n // 2},{'fm'[n // 2 % 2]}" for n, x in enumerate(paths))
    (tmp_path / "labels.csv").write_text("\n".join([table, *rows]))

    commands = "".join(read_code_samples("tutorial", "bash"))
    for line in commands.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        overrides = (
            make_test_options() if arguments[0] in ("train", "check") and not as_written else []
        )
        result = cli(*arguments, *overrides)
        assert (program, result.status) == ("biacnet", 0), result.err
    for path in re.findall(r"`((?:runs|results)/[^`]+)`", TUTORIAL):
        assert (tmp_path / path).exists(), path
    assert "By sex" in (tmp_path / "results/by_sex/report.html").read_text("utf-8")


def test_the_sample_configs_load(tmp_path):
    files = {
        "custom.py": ("config", "python"),
        "reference.yaml": ("weights", "yaml"),
        "rows.yaml": ("studies", "yaml"),
    }
    for name, source in files.items():
        (tmp_path / name).write_text(*read_code_samples(*source))
    custom = biacnet.load_config(tmp_path / "custom.py")
    assert (custom.data.path, custom.train.epochs) == ("my_images", 10)
    assert biacnet.load_config(tmp_path / "reference.yaml").augment.mixup == 0.4
    rows = load_ablation_configs(custom, tmp_path / "rows.yaml")
    assert rows["Lower rate"].config.train.learning_rate == 2.5e-4


@pytest.mark.slow
def test_the_python_samples_run(image_directory, tmp_path):
    """In a subprocess, since the samples configure the runtime and logging."""
    shutil.copytree(image_directory, tmp_path / "my_images")
    assertions = """
assert len(nearest_paths) == 5 and nearest_paths[0] == paths[0]
assert len(classifier.classes) == 4 and logits.shape == (2, 8)
assert (model.backbone.norm.scale[...] == pretrained.model.backbone.norm.scale[...]).all()
"""
    script = "".join(read_code_samples("python", "python")) + assertions
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.peer
def test_the_samples_for_exported_models_run(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    config = make_model_config(image_size=224)
    biacnet.Classifier(make_model_metadata(config), make_random_weights(config)).save("model")
    Image.fromarray(make_noise_image(0)).save("image.jpg")
    for export_format in ("pth", "stablehlo"):
        biacnet.export("model", f"kvasir.{export_format}", export_format)
    exec("".join(read_code_samples("weights", "python")), names := {})
    expected = biacnet.load("model").predict("image.jpg").probabilities
    np.testing.assert_allclose(names["probabilities"], expected, atol=1e-5)


def test_the_backbone_sample_registers_a_working_backbone():
    exec(*read_code_samples("architecture", "python"), {"__name__": __name__})
    try:
        model = biacnet.BIACNet(
            make_model_config(backbone="patchnet", backbone_args="num_features=128"),
            rngs=nnx.Rngs(0),
        )
        assert nnx.eval_shape(lambda x: x(np.zeros((2, 64, 64, 3))), model).shape == (2, 3)
    finally:
        biacnet.unregister_backbone("patchnet")


def test_every_command_line_in_the_docs_parses():
    """Synopses, with their brackets and bars, are left out."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text("utf-8") for page in pages).replace("\\\n", "")
    lines = re.findall(r"^biacnet (.+)", text, re.MULTILINE)
    lines += re.findall(r"`biacnet ([^`\n]+ --[^`\n]+)`", text)
    assert len(lines) > 40
    for line in (x for x in lines if not re.search(r"[\[|]", x)):
        options = create_parser().parse_args(
            shlex.split(re.sub(r"\$[A-Z]+\b", "", line), comments=True)
        )
        name = getattr(options, "config", None) or "demo"
        config = biacnet.load_config("demo" if name == "train_config.yaml" else name)
        assert {
            x.partition("=")[0] for x in getattr(options, "set", ())
        } <= config.to_flat_dict().keys()


def test_every_link_resolves_to_a_page_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
                assert anchor in anchors, (page, name, anchor)


@pytest.mark.slow
def test_the_extensions_in_the_architecture_page_train(image_directory, tmp_path):
    for package in ("biacnet_jax", "weights_conversion"):
        shutil.copytree(ROOT / package, tmp_path / package)
    diffs = "".join(read_code_samples("architecture", "diff"))
    for name, hunk in re.findall(r"^# (.+)\n((?:[-+ ].*\n)+)", diffs, re.MULTILINE):
        old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] != y) for y in "+-")
        source = (tmp_path / name).read_text("utf-8")
        assert source.count(old) == 1, old
        (tmp_path / name).write_text(source.replace(old, new), "utf-8")

    files = sorted(image_directory.rglob("*.png"))
    lines = (f"{x.parent.name} P{index // 2} {x}" for index, x in enumerate(files))
    (tmp_path / "my.list").write_text("\n".join(lines))
    changes = {"model.backbone": "resnet26", "model.gate": False, "model.merge": "max"}
    command = [
        *BIACNET,
        "train",
        "--data",
        "my.list",
        *make_test_options(changes | {"train.epochs": 1}),
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "formed 20 groups" in (tmp_path / "runs/my/report.html").read_text("utf-8")

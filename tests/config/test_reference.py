import json

import numpy as np
import pytest
import yaml

from biacnet_jax import UserError, load_config
from biacnet_jax.data.sources.synthetic import SYNTHETIC_CLASSES, generate_lesion_image
from biacnet_jax.utils.csv_files import read_csv

MINIMAL_SETTINGS = {
    "dataset.name": "kvasir",
    "dataset.root": "images",
    "optimizer.lr": "1e-3",  # YAML 1.1 parses this as a string.
    "optimizer.weight_decay": 0.02,
    "lr_scheduler.step_size": 4,
    "lr_scheduler.gamma": 0.8,
    "train.image_size": 224,
    "train.batch_size": 16,
    "train.workers": 3,
    "train.epochs": 7,
    "train.save_dir": "outputs",
}
AUGMENT, MIX, BALANCE = "train.augmentation.", "train.mixup.", "train.class_balance."


def write_yaml(directory, changes):
    nested = {}
    for key, value in (MINIMAL_SETTINGS | changes).items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    (directory / "reference.yaml").write_text(yaml.safe_dump(nested))
    return directory / "reference.yaml"


def test_absent_keys_take_reference_defaults(tmp_path):
    values = load_config(write_yaml(tmp_path, {})).to_flat_dict()
    expected = {
        "out": "outputs",
        "data.path": "images",
        "data.mean": (0.485, 0.456, 0.406),
        "model.backbone": "resnet101",
        "model.variant": "released",
        "augment.mixup": 0,
        "augment.erase": 0.25,
        "train.learning_rate": 1e-3,
        "train.weight_decay": 0.02,
        "train.weight_decay_on": "all",
        "train.schedule": "step",
        "train.step_epochs": 4,
        "train.step_factor": 0.8,
        "train.warmup": 0,
        "train.layer_decay": 1,
        "train.clip_norm": None,
        "train.class_weight_power": 0,
        "train.sampler_power": None,
        "train.balance": 0,
        "train.stochastic_depth": 0,
        "train.small_steps": 0,
        "train.new_layers": "random",
        "augment.rotation": 20,
        "augment.hue": 0.05,
    } | dict.fromkeys(("augment.brightness", "augment.contrast", "augment.saturation"), 0.2)
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train.backbone": "ViT_B_16"}, {"model.backbone": "vit_base_patch16_224"}),
        ({"train.freeze_backbone_epochs": 2}, {"train.freeze_epochs": 2}),
        ({"train.stats_max_samples": None}, {"data.statistics_images": None}),
        ({"train.stats_max_samples": 0}, {"data.statistics_images": None}),
        ({"dataset.name": "isic2018"}, {"data.folder_suffix": "ISIC"}),
        ({"dataset.mean": [0, 0, 1], "dataset.std": [1, 1, 0.5]}, {"data.std": (1, 1, 0.5)}),
        ({BALANCE + "sampler": True}, {"train.sampler_power": 1, "train.class_weight_power": 0}),
        (
            {BALANCE + "loss_weighted": True, BALANCE + "weight_power": 0.3},
            {"train.sampler_power": None, "train.class_weight_power": 0.3},
        ),
        ({MIX + "mixup_prob": 0.9}, {"augment.mixup": 0}),
        ({MIX + "enabled": True}, {"augment.mixup": 0.4, "augment.cutmix": 0}),
        (
            {MIX + "enabled": True, MIX + "mixup_prob": 1.5, MIX + "cutmix_prob": 0.5},
            {"augment.mixup": 0.75, "augment.cutmix": 0.25},
        ),
        (
            {MIX + "enabled": True, MIX + "cutmix_prob": 0.1, MIX + "cutmix_alpha": 0},
            {"augment.mixup": 0.5, "augment.cutmix": 0},
        ),
        ({AUGMENT + "blur_sigma": 1.5}, {"augment.blur_sigma": (1.5, 1.5)}),
        ({AUGMENT + "grayscale": 0.1}, {"augment.grey": 0.1}),
        ({AUGMENT + "random_erasing.value": 0}, {"augment.erase_value": (0, 0, 0)}),
        ({AUGMENT + "random_erasing.value": "random"}, {"augment.erase_value": None}),
        ({AUGMENT + "random_erasing.enabled": False}, {"augment.erase": 0}),
        ({"train.gradcam.enabled": False}, {"explain.images": 0}),
    ],
)
def test_reference_key_is_translated(tmp_path, settings, expected):
    values = load_config(write_yaml(tmp_path, settings)).to_flat_dict()
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.momentum": 0.9}, "no key optimizer.momentum"),
        ({"train.augmentations.hflip": 0}, r"Did you mean train\.augmentation\?"),
        ({"optimizer.lr": -1}, "optimizer.lr cannot be -1"),
        ({"optimizer.lr": None}, "Add them: optimizer.lr"),
        ({AUGMENT + "rotation": [0, 90]}, "train.augmentation.rotation cannot be"),
        ({MIX + "enabled": "perhaps"}, "train.mixup.enabled cannot be 'perhaps'"),
        ({"train.mixup": True}, "train.mixup must hold keys"),
        ({"train.device": "mps"}, "train.device cannot be 'mps'"),
        ({"dataset.mean": [0, 0, 0]}, "Give both"),
    ],
)
def test_invalid_reference_key_is_named_in_error(tmp_path, settings, message):
    with pytest.raises(UserError, match=rf"reference\.yaml.*{message}"):
        load_config(write_yaml(tmp_path, settings))


def test_reference_config_trains_on_suffixed_directories(tmp_path, cli):
    for directory, indices in (("train_kvasir", range(8)), ("test_kvasir", range(8, 10))):
        for kind in SYNTHETIC_CLASSES[:2]:
            (tmp_path / "root" / directory / kind).mkdir(parents=True)
            for index in indices:
                generate_lesion_image(kind, index)[0].save(
                    tmp_path / "root" / directory / kind / f"{index}.png"
                )
    (tmp_path / "root/train_ISIC/MEL").mkdir(parents=True)
    generate_lesion_image("round", 0)[0].save(tmp_path / "root/train_ISIC/MEL/0.png")
    settings = {
        "dataset.root": str(tmp_path / "root"),
        "train.save_dir": str(tmp_path / "run"),
        "train.backbone": "vit_debug",
        "train.pretrained": False,
        "train.device": "cpu",
        "train.image_size": 32,
        "train.batch_size": 4,
        "train.epochs": 1,
        "train.use_dataset_stats": True,
        BALANCE + "sampler": True,
        MIX + "enabled": True,
        MIX + "cutmix_prob": 0.4,
        AUGMENT + "grayscale": 0.2,
        AUGMENT + "gaussian_blur": True,
        AUGMENT + "random_erasing.value": 0,
    }
    result = cli("train", "--config", write_yaml(tmp_path, settings))
    assert result.status == 0, result.err

    rows = read_csv(tmp_path / "run/splits.csv")
    assert all((row["split"] == "test") == row["path"].startswith("test_kvasir") for row in rows)
    model = json.loads((tmp_path / "run/model/model.json").read_text())
    assert (model["classes"], model["architecture"]["variant"]) == (
        list(SYNTHETIC_CLASSES[:2]),
        "released",
    )
    train_paths = [
        row["path"].removesuffix(".png").split("/") for row in rows if row["split"] == "train"
    ]
    pixels = (
        np.array(
            [
                generate_lesion_image(kind, int(n))[0].resize((32, 32), 2)
                for _, kind, n in train_paths
            ]
        )
        / 255
    )
    np.testing.assert_allclose(model["preprocessing"]["mean"], pixels.mean((0, 1, 2)))
    np.testing.assert_allclose(model["preprocessing"]["std"], pixels.std((0, 1, 2)))

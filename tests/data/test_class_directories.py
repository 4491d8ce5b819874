import shutil

import pytest
from PIL import Image

from biacnet_jax import DataConfig, UserError
from biacnet_jax.data.sources import load_examples
from tests.helpers import make_noise_image, write_images, zip_directory

IMAGE_PATHS = ["a/1.JPG", "a/2.jpeg", "b/3.tif", "b/4.webp"]


def load_rows(source, **settings):
    return [(x.path, x.label, x.split) for x in load_examples(DataConfig(path=source, **settings))]


def test_hidden_and_system_files_are_skipped(tmp_path, capfd):
    write_images(tmp_path, [*IMAGE_PATHS, ".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/1.png"])
    write_images(tmp_path, ["__MACOSX/a/1.png", "a/._1.jpg"])
    for name in (".DS_Store", "a/Thumbs.db", "LICENSE.txt", "b/scan.nii"):
        (tmp_path / name).write_text("text")
    assert load_rows(tmp_path) == [(name, name[0], None) for name in IMAGE_PATHS]
    assert capfd.readouterr().err == "Warning: Skipped files that are not images: 1 .nii\n"


def test_mask_suffix_is_skipped_and_split_substring_is_a_class(tmp_path):
    names = ["testicular/1.png", "valve/face_mask.png"]
    write_images(tmp_path, [*names, "testicular/1_mask.png", "testicular/1_mask_1.png"])
    assert load_rows(tmp_path) == [(name, name.split("/")[0], None) for name in names]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/images/1.png", "{}/masks/1.png"),
        ("{}/images/1.png", "{}/Lung Masks/other.png"),
        ("images/{}/1.png", "GT/{}/1_gt.png"),
        ("train/{}/1.png", "train_masks/{}/1.png"),
        ("{}/1.png", "{}/segmentation/1.png"),
        ("{}/1.png", "{}/mask_1.png"),
        ("{}/1_image.png", "{}/1_mask.png"),
        ("{}/bus_0001-l.png", "{}/mask_0001-l.png"),
        ("{}/1.png", "{}/1_Annotation.png"),
    ],
)
def test_masks_are_excluded_by_name(tmp_path, image, mask):
    write_images(tmp_path, [template.format(x) for template in (image, mask) for x in "ab"])
    assert [row[:2] for row in load_rows(tmp_path)] == [(image.format(x), x) for x in "ab"]


def test_masks_are_detected_by_pixels(tmp_path):
    images = [
        f"{label}/case{index}{view}.png" for label in "ab" for index in "12" for view in ("", "_t2")
    ]
    write_images(tmp_path, images)
    for path in images[::2]:
        Image.fromarray(make_noise_image(0)[..., 0] > 127).save(
            tmp_path / path.replace(".", "_tumor.")
        )
    assert [path for path, *_ in load_rows(tmp_path)] == images


def test_mask_class_is_kept_and_mask_directories_overrides_inference(tmp_path):
    write_images(tmp_path, ["mask/1.png", "no_mask/1.png", "other/1.png", "other/2.png"])
    assert len(load_rows(tmp_path, mask_directories="")) == 4
    assert len(load_rows(tmp_path, mask_directories="other")) == 2
    with pytest.raises(UserError, match=r"data\.mask_directories.*Did you mean other"):
        load_rows(tmp_path, mask_directories="others")
    shutil.rmtree(tmp_path / "other")
    assert [label for _, label, _ in load_rows(tmp_path)] == ["mask", "no_mask"]


def test_nfc_and_nfd_directories_are_one_class(tmp_path):
    write_images(tmp_path, ["train/m\u00e9lanome/1.png", "test/me\u0301lanome/2.png"])
    assert {label for _, label, _ in load_rows(tmp_path)} == {"m\u00e9lanome"}


def test_wrappers_zips_and_subdirectories_yield_same_examples(tmp_path):
    names = ["a/1.png", "a/deeper/2.png", "b é, 病/3.png"]
    inner = write_images(tmp_path / "outer/wrapper", names)
    sources = (inner, tmp_path / "outer", zip_directory(tmp_path / "outer", tmp_path / "x.zip"))
    for source in sources:
        assert load_rows(source) == [(name, name.split("/")[0], None) for name in names]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Train", "valid", "TEST"),
        ("training", "Validation", "testing"),
        ("imagesTr", "imagesVal", "imagesTs"),
        ("train", "dev", "holdout"),
        ("seg_train", "ValSet", "test2019"),
        ("train_kvasir", "val_kvasir", "test_kvasir"),
    ],
)
@pytest.mark.parametrize(
    "layout", ["{split}/{label}/1.png", "{label}/{split}/1.png", "{label}/images/{split}/1.png"]
)
def test_split_directories_are_preserved(tmp_path, names, layout):
    expected = {
        (layout.format(split=name, label=label), label, split)
        for name, split in zip(names, ("train", "val", "test"), strict=True)
        for label in "ab"
    }
    assert set(load_rows(write_images(tmp_path, [path for path, *_ in expected]))) == expected


def test_splits_in_file_names_are_preserved(tmp_path):
    write_images(tmp_path, ["a/test_1.png", "a/train_1.png", "b/Train2.png"])
    assert [split for *_, split in load_rows(tmp_path)] == ["test", "train", "train"]
    assert {split for *_, split in load_rows(tmp_path, split_column="")} == {None}


def test_several_training_directories_require_folder_suffix(tmp_path):
    write_images(tmp_path, ["train_ISIC/a/1.png", "test_ISIC/a/1.png", "train_kvasir/b/1.png"])
    with pytest.raises(UserError, match=r"data\.folder_suffix"):
        load_rows(tmp_path)
    assert [label for _, label, _ in load_rows(tmp_path, folder_suffix="ISIC")] == ["a", "a"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "a/2.png"], r"(?s)--labels.*1\.png"),
        (["train/a/1.png", "extra/a/1.png"], "(?s)not splits.*extra"),
        (["a/train/1.png", "b/train/2.png", "a/test/3.png", "b/4.png"], r"(?s)not splits.*b/"),
        (["a/train/1.png", "b/test/2.png", "a/extra/3.png"], "(?s)not splits.*a/extra"),
        (["train/a/1.png", "test/a/2.png", "preview.png"], r"(?s)not splits.*preview\.png"),
        (["a/1.png", "b/2.png", "test/a/3.png"], r"(?s)\(test\).*not splits"),
        (["train/Mel/1.png", "test/mel/1.png"], "'Mel' and 'mel'"),
        ([], "contains no images"),
    ],
)
def test_invalid_layout_raises_user_error(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        load_rows(write_images(tmp_path, names))

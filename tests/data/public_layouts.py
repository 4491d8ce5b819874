"""Writes small datasets in the layouts of public ones.

Every image is synthetic. In each case `data/` is what a user passes as --data, and a table
beside it is what they pass as --labels. Each function's docstring states the expected result.
"""

import csv
import hashlib
import json

import numpy as np
from PIL import Image, ImageDraw

IMAGE_SIZE = 64


def make_rng(key):
    return np.random.default_rng(list(hashlib.sha256(key.encode()).digest()))


def make_image(key):
    """Returns a smooth random texture. Different keys give unrelated images."""
    coarse = make_rng(key).integers(0, 256, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)


def make_mask(key):
    """Returns two white ellipses on black."""
    rng = make_rng(key)
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    for left in (2, 34):
        x, y, width, height = rng.integers((0, 2, 10, 20), (10, 22, 20, 40)).tolist()
        ImageDraw.Draw(mask).ellipse((left + x, y, left + x + width, y + height), fill=255)
    return mask


def write_image(root, name, image=None, **options):
    path = root / "data" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    (make_image(name) if image is None else image).save(path, **options)


def write_table(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)


def write_mask_directories(root):
    """CLASS/images/x.png beside CLASS/masks/x.png, as in COVID-19 Radiography.

    Expected: 3 classes of 20 images, in 60 groups. None of the 60 masks is an example.
    """
    for label in ("COVID", "Normal", "Viral Pneumonia"):
        for index in range(1, 21):
            name = f"{label}-{index}.png"
            write_image(root, f"{label}/images/{name}")
            write_image(root, f"{label}/masks/{name}", make_mask(name))


def write_patient_directories(root):
    """PATIENT/CLASS/x.png, as in the IDC breast histopathology patches.

    Expected: class `0` with 60 images and class `1` with 40, in 10 groups of 10.
    """
    for patient in range(9001, 9011):
        for tile in range(10):
            label = int(tile >= 6)
            write_image(root, f"{patient}/{label}/{patient}_idx5_x{50 * tile}_y1_class{label}.png")


def write_nested_classes(root):
    """TRACT/CATEGORY/CLASS/x.jpg, as in HyperKvasir's labeled images.

    Expected: an error that lists the 3 levels, and 6 classes of 10 images at level 3.
    """
    for directory in (
        "lower-gi-tract/anatomical-landmarks/cecum",
        "lower-gi-tract/anatomical-landmarks/ileum",
        "lower-gi-tract/pathological-findings/polyps",
        "upper-gi-tract/anatomical-landmarks/pylorus",
        "upper-gi-tract/anatomical-landmarks/z-line",
        "upper-gi-tract/pathological-findings/barretts",
    ):
        for index in range(10):
            name = hashlib.sha256(f"{directory}{index}".encode()).hexdigest()[:16]
            write_image(root, f"labeled-images/{directory}/{name}.jpg")


def write_split_tables(root):
    """train/, valid/ and test/ with a one-hot _classes.csv in each, as Roboflow exports them.

    Expected: 2 classes of 30 images, with 40 in train, 10 in val and 10 in test.
    """
    for split, count in (("train", 40), ("valid", 10), ("test", 10)):
        lines = ["filename, cancer, normal"]
        for index in range(count):
            digest = hashlib.sha256(f"{split}{index}".encode()).hexdigest()[:32]
            name = f"{digest[:6]}_jpg.rf.{digest}.jpg"
            write_image(root, f"{split}/{name}")
            lines.append(f"{name}, {index % 2}, {1 - index % 2}")
        (root / "data" / split / "_classes.csv").write_text("\n".join(lines) + "\n")


def write_augmented_copies(root):
    """SOURCE.rf.HASH.jpg: each source unchanged, flipped and rotated, as in a Roboflow export.

    Expected: 2 classes of 30 images, in 20 groups of 3.
    """
    for index in range(20):
        image = make_image(f"source{index}")
        views = (image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.rotate(90))
        for view_index, view in enumerate(views):
            digest = hashlib.sha256(f"{index}-{view_index}".encode()).hexdigest()[:32]
            label = ("cancer", "normal")[index % 2]
            write_image(root, f"train/{label}/scan{index}_png.rf.{digest}.jpg", view)


def write_paired_eyes(root):
    """labels.csv with `image,level`, and names PATIENT_left and PATIENT_right, as in EyePACS.

    Expected: 3 classes of 20 images, in 30 groups of 2.
    """
    rows = [("image", "level")]
    for patient in range(10, 40):
        for side in ("left", "right"):
            write_image(root, f"{patient}_{side}.jpeg")
            rows.append((f"{patient}_{side}", patient % 3))
    write_table(root / "labels.csv", rows)


def write_patient_subdirectories(root):
    """CLASS/SOB/SUBTYPE/SLIDE/MAGNIFICATION/x.png, as in BreakHis.

    Expected: 2 classes of 40 images, in 10 groups of 8.
    """
    for label, subtype in (("benign", "adenosis"), ("malignant", "ductal_carcinoma")):
        for index in range(5):
            slide = f"SOB_{label[0].upper()}_X_00-{index}"
            for zoom in (40, 100, 200, 400):
                for shot in (1, 2):
                    directory = f"breast/{label}/SOB/{subtype}/{slide}/{zoom}X"
                    write_image(root, f"{directory}/{slide}-{zoom}-{shot:03}.png")


def write_jsonl_table(root):
    """metadata.jsonl with `file_name` and `label`, as in a Hugging Face imagefolder.

    Expected: 2 classes of 20 images.
    """
    lines = []
    for index in range(40):
        name = f"scan{index}.png"
        write_image(root, name)
        lines.append(json.dumps({"file_name": name, "label": ("benign", "malignant")[index % 2]}))
    (root / "metadata.jsonl").write_text("\n".join(lines) + "\n")


def write_spaced_table(root):
    """labels.txt without a header, with space-delimited columns, as in COVIDx.

    Expected: an error that asks for commas and a header.
    """
    rows = []
    for index in range(40):
        name, patient = f"scan{index}.png", index // 2
        write_image(root, name)
        rows.append((f"p{patient}", name, ("negative", "positive")[patient % 2], "site"))
    write_table(root / "labels.txt", rows, " ")


def write_large_profiles(root):
    """PNG tiles with a 2 MB ICC profile, as a slide scanner embeds it.

    Expected: 2 classes of 10 images, all readable.
    """
    profile = bytes(range(256)) * 8192
    for label in ("stroma", "tumor"):
        for index in range(10):
            write_image(root, f"{label}/tile{index}.png", icc_profile=profile)


def write_implicit_class(root):
    """labels.csv with two 0/1 columns, where two zeros denote a third class, as in ISIC 2017.

    Expected: an error that names `data.default_label`, and with it classes of 10, 10 and 30 images.
    """
    rows = [("image_id", "melanoma", "seborrheic_keratosis")]
    for index in range(50):
        write_image(root, f"lesion_{index:07}.jpg")
        rows.append((f"lesion_{index:07}", float(index % 5 == 0), float(index % 5 == 1)))
    write_table(root / "labels.csv", rows)

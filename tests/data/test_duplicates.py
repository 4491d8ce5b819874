import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from biacnet_jax.data import duplicates
from biacnet_jax.data.duplicates import (
    FINGERPRINT_DTYPE,
    compute_duplicate_ids,
    compute_fingerprint,
    is_blank,
)
from biacnet_jax.data.listing import filter_images, list_files
from biacnet_jax.data.sources.synthetic import SYNTHETIC_CLASSES, generate_lesion_image
from biacnet_jax.data.splits import group_duplicate_indices
from tests.helpers import make_noise_image


def find_duplicate_sets(images):
    fingerprints = np.array([compute_fingerprint(image) for image in images], FINGERPRINT_DTYPE)
    return group_duplicate_indices(
        compute_duplicate_ids(fingerprints, np.arange(len(images))).tolist()
    )


def reencode_as_jpeg(image, scale, quality):
    content = io.BytesIO()
    size = (round(image.width * scale), round(image.height * scale))
    image.resize(size).save(content, "JPEG", quality=quality)
    return Image.open(content)


def test_resized_duplicates_are_found_among_similar_images():
    images = [
        generate_lesion_image(label, number)[0]
        for label in SYNTHETIC_CLASSES
        for number in range(50)
    ]
    reencoded = [
        reencode_as_jpeg(images[7], 0.6, 85),
        reencode_as_jpeg(images[7], 2, 60),
        images[120].copy(),
    ]
    assert find_duplicate_sets(images + reencoded) == [[7, 200, 201], [120, 202]]


@pytest.mark.parametrize("transpose", Image.Transpose)
def test_flipped_and_rotated_duplicates_are_found(transpose):
    images = [generate_lesion_image(label, 0)[0].resize((160, 120)) for label in SYNTHETIC_CLASSES]
    assert find_duplicate_sets(
        [*images, reencode_as_jpeg(images[1].transpose(transpose), 0.7, 80)]
    ) == [[1, 4]]


def test_all_orientations_of_an_image_form_one_set():
    images = [generate_lesion_image(label, 0)[0] for label in SYNTHETIC_CLASSES]
    images += [image.transpose(x) for x in Image.Transpose for image in images]
    assert find_duplicate_sets(images) == [list(range(start, 32, 4)) for start in range(4)]


def test_brightness_contrast_and_grayscale_duplicates_are_found():
    images = [Image.fromarray(make_noise_image(seed)).resize((96, 72)) for seed in range(4)]
    edited = [
        ImageEnhance.Brightness(images[0]).enhance(0.75),
        ImageEnhance.Contrast(images[1]).enhance(1.25),
        images[2].convert("L").convert("RGB"),
    ]
    assert find_duplicate_sets(images + edited) == [[0, 4], [1, 5], [2, 6]]


def make_fingerprints(arrays):
    images = (Image.fromarray(x.clip(0, 255).astype(np.uint8)).convert("RGB") for x in arrays)
    return np.array([compute_fingerprint(image) for image in images], FINGERPRINT_DTYPE)


def test_blank_images_are_not_duplicates_even_with_equal_checksums():
    rng = np.random.default_rng(0)
    vignette = 240 - 15 * (np.mgrid[-1:1:128j, -1:1:128j] ** 2).sum(0)
    blanks = [np.full((64, 64), level) for level in (0, 0, 0, 255)]
    blanks += [vignette + rng.normal(0, 2, vignette.shape) for _ in range(20)]
    fingerprints = make_fingerprints(blanks)
    assert is_blank(fingerprints).all()
    assert len(set(compute_duplicate_ids(fingerprints, np.zeros(24)))) == 24


def test_images_with_little_detail_are_duplicates_by_checksum():
    ramp, dot = np.tile(np.arange(0, 256, 4), (64, 1)), np.zeros((64, 64))
    dot[9, 9] = 255
    fingerprints = make_fingerprints([ramp, dot, 0 * dot, ramp, dot, 0 * dot])
    assert group_duplicate_indices(
        compute_duplicate_ids(fingerprints, np.arange(6) % 3).tolist()
    ) == [[0, 3], [1, 4]]


def test_small_objects_on_black_are_not_duplicates():
    """Simulates the outer slices of volumes, where the outline has nearly all of the detail."""
    radii = np.hypot(*np.mgrid[-32:32, -32:32] + 0.5)
    textures = (
        Image.fromarray(make_noise_image(n, 16, 16)[..., 0]).resize((64, 64)) for n in range(200)
    )
    slices = [(radii < 6 + n % 8) * (100 + np.asarray(x) / 2) for n, x in enumerate(textures)]
    fingerprints = make_fingerprints([*slices, slices[7].T])
    assert group_duplicate_indices(
        compute_duplicate_ids(fingerprints, np.arange(201)).tolist()
    ) == [[7, 200]]


@pytest.mark.parametrize(("noise_level", "expected_sets"), [(1, 1), (14, 500)])
def test_verifications_are_linear_when_all_images_are_similar(
    monkeypatch, noise_level, expected_sets
):
    """At the higher noise level, pairs are near enough to be candidates, and are rejected."""
    rng, verify, pair_counts = np.random.default_rng(0), duplicates._verify_pairs, []

    def count_pairs(*arguments):
        matches = verify(*arguments)
        pair_counts.append(len(matches))
        return matches

    monkeypatch.setattr(duplicates, "_verify_pairs", count_pairs)
    arrays = rng.normal(128, 20, (32, 32)) + rng.normal(0, noise_level, (500, 32, 32))
    assert (
        len(set(compute_duplicate_ids(make_fingerprints(arrays), np.arange(500)))) == expected_sets
    )
    assert 0 < sum(pair_counts) < 10 * 500


def test_knees_of_different_patients_are_not_duplicates(real_data_directory):
    files = filter_images(list_files(real_data_directory / "knee-oa.zip"))[::2]
    duplicate_sets = find_duplicate_sets(
        [Image.open(io.BytesIO(file.read())).convert("RGB") for file in files]
    )
    assert all(
        len({Path(files[row].path).stem[:-1] for row in rows}) == 1 for rows in duplicate_sets
    )


def test_dermoscopy_duplicates_are_found_without_merging_lesions(real_data_directory):
    with (real_data_directory / "isic2018/HAM10000_metadata.csv").open() as table:
        lesion_ids = {row["image_id"]: row["lesion_id"] for row in csv.DictReader(table)}
    files = filter_images(
        list_files(real_data_directory / "isic2018/ISIC2018_Task3_Training_Input.zip")
    )[:2000]
    images = [Image.open(io.BytesIO(file.read())) for file in files]
    images += [
        reencode_as_jpeg(images[n].transpose(n % 7), (0.5, 1, 1.7)[n % 3], 50 + n % 40)
        for n in range(100)
    ]
    lesions = [lesion_ids[Path(file.path).stem] for file in files + files[:100]]
    duplicate_sets = find_duplicate_sets(images)
    assert sum(row >= 2000 for rows in duplicate_sets for row in rows) >= 95
    assert all(len({lesions[row] for row in rows}) == 1 for rows in duplicate_sets)


def test_common_endoscope_border_does_not_make_duplicates(real_data_directory):
    """Puts one image's black border and inset around four rotated views of each sample."""
    samples = [
        Image.open(x).resize((360, 288))
        for x in sorted(real_data_directory.glob("kvasir-s*/*/*.jpg"))
    ]
    for frame in map(np.asarray, samples):
        red, green = frame[..., :1].astype(int), frame[..., 1:2]
        is_mucosa = (red > 40) & (red > green + 10)
        views = [
            np.asarray(sample.crop((120, 50, 300, 230)).rotate(degrees).resize((360, 288)))
            for sample in samples
            for degrees in (0, 90, 180, 270)
        ]
        duplicate_sets = find_duplicate_sets(
            [Image.fromarray(np.where(is_mucosa, view, frame)) for view in views]
        )
        assert all(len({row // 4 for row in rows}) == 1 for rows in duplicate_sets)

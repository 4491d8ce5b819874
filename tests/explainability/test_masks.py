import numpy as np
import pytest
from PIL import Image

from biacnet_jax import UserError
from biacnet_jax.data.listing import find_images
from biacnet_jax.explainability.masks import match_masks, read_mask
from tests.helpers import write_images


def test_match_masks_uses_names_and_directories(tmp_path):
    images = find_images(write_images(tmp_path / "images", ["a/1.jpg", "b/1.jpg", "b/2.jpg"]))
    mask_names = ["b/1_mask.png", "b/1_mask_1.png", "nested/2_segmentation.png"]
    matches = match_masks(images, write_images(tmp_path / "masks", mask_names))
    assert {path[-7:]: [x.name for x in masks] for path, masks in matches.items()} == {
        "b/1.jpg": ["1_mask.png", "1_mask_1.png"],
        "b/2.jpg": ["2_segmentation.png"],
    }
    with pytest.raises(UserError, match="ambiguous"):
        match_masks(images, write_images(tmp_path / "flat", ["1.png"]))
    with pytest.raises(UserError, match="no mask for any"):
        match_masks(images, write_images(tmp_path / "other", ["3.png"]))


@pytest.mark.parametrize(("intensity", "suffix"), [(1, "png"), (255, "png"), (255, "jpg")])
def test_read_mask_accepts_any_intensity_and_size_but_checks_aspect(tmp_path, intensity, suffix):
    expected = np.zeros((30, 40), bool)
    expected[5:17, 9:22] = True
    Image.fromarray(expected.astype(np.uint8) * intensity).save(tmp_path / f"mask.{suffix}")
    [file] = find_images(tmp_path)
    np.testing.assert_array_equal(read_mask(file, (600, 450)), expected)
    palette_mask = Image.fromarray(expected.astype(np.uint8))
    palette_mask.putpalette([68, 1, 84, 253, 231, 37])
    palette_mask.save(file.path, "PNG")
    np.testing.assert_array_equal(read_mask(file, (600, 450)), expected)
    with pytest.raises(UserError, match="40×30 and its image is 450×600"):
        read_mask(file, (450, 600))

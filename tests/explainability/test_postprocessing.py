import numpy as np
import pytest

from biacnet_jax.explainability.postprocessing import compute_heatmap, threshold_heatmap


def test_region_contains_the_pixels_above_the_percentile():
    raw_map = np.random.default_rng(0).random((7, 7))
    heatmap = compute_heatmap(raw_map, (100, 80))
    region = threshold_heatmap(heatmap, 85)
    assert heatmap.shape == (80, 100) and heatmap.min() >= 0 and heatmap.max() <= 1
    assert region.mean() == pytest.approx(0.15, abs=0.002)
    assert heatmap[region].min() > heatmap[~region].max()
    crop_box = (0.4, 0, 0.6, 1)
    cropped = compute_heatmap(raw_map, (500, 80), crop_box)
    assert threshold_heatmap(cropped, 85, crop_box).sum() == region.sum()


@pytest.mark.parametrize("raw_map", [np.zeros((7, 7)), np.full((7, 7), 3.0), 3 + 1e-6 * np.eye(7)])
def test_constant_map_has_no_region(raw_map):
    assert not threshold_heatmap(compute_heatmap(raw_map, (50, 50)), 85).any()

import numpy as np

from biacnet_jax.explainability.localization import compute_localization_metrics


def test_localization_metrics_match_their_definitions():
    heatmap, mask = np.zeros((10, 10)), np.zeros((10, 10), bool)
    heatmap[0, :4], mask[0, :2], mask[5, :4] = [1, 0.5, 0.25, 0.25], True, True
    expected = {"pointing": 1, "iou": 2 / 8, "heat_inside": 0.75}
    assert compute_localization_metrics(heatmap, mask, 85) == expected
    assert compute_localization_metrics(heatmap, ~mask, 85)["pointing"] == 0
    assert set(compute_localization_metrics(0 * heatmap, mask, 85).values()) == {0}

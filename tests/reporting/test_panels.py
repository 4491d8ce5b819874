from dataclasses import replace

import numpy as np
import pytest

from biacnet_jax import Classifier
from biacnet_jax.reporting.panels import ImagePreview, describe_prediction, render_panels
from tests.helpers import make_model_config, make_model_metadata, make_random_weights


def compute_relative_centroid(mask):
    return np.argwhere(mask).mean(0) / mask.shape


@pytest.mark.parametrize("crop_fraction", [None, 0.8])
def test_overlay_aligns_with_network_input_in_wide_image(crop_fraction):
    metadata = make_model_metadata(make_model_config())
    preprocessing = replace(metadata.preprocessing, center_crop=crop_fraction)
    metadata = replace(metadata, preprocessing=preprocessing)
    image = np.zeros((300, 900, 3), np.uint8)
    image[60:100, 500:540] = 255
    expected_centroid = 80 / 300, 520 / 900
    explanations = Classifier(metadata, make_random_weights(make_model_config())).explain(image)
    # This map is high exactly where the network's input is white.
    explanations = replace(explanations, raw_maps=explanations.inputs[..., 0].astype(np.float32))

    heatmap = explanations.on_original(0)
    assert heatmap.shape == (300, 900)
    centroid = compute_relative_centroid(heatmap > 0.5)
    np.testing.assert_allclose(centroid, expected_centroid, atol=0.005)
    panels = render_panels(explanations, 0, ImagePreview.from_image(image, preprocessing).thumbnail)
    heatmap_title = explanations.saliency_method.title
    for title in (heatmap_title, "Overlay"):
        centroid = compute_relative_centroid(np.asarray(panels[title])[..., 0] > 200)
        np.testing.assert_allclose(centroid, expected_centroid, atol=0.01)
    edge_pixel = np.asarray(panels[heatmap_title])[50, 5]
    assert (edge_pixel.tolist() == [128] * 3) == bool(crop_fraction)

    constant = replace(explanations, raw_maps=np.ones((1, 4, 4)))
    assert "empty" in describe_prediction(constant, 0)
    assert "empty" not in describe_prediction(explanations, 0)
    assert not np.any(render_panels(constant, 0, panels["Input"])["Region of interest"])

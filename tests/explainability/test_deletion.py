import numpy as np
import pytest

from biacnet_jax.explainability.deletion import (
    DELETION_FRACTIONS,
    DeletionSample,
    compute_deletion_curves,
)
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.predictions import Predictions


def predict_from_corner(images):
    brightness = np.array([image[:8, :8].mean() / 255 for image in images])
    logits = np.log(1e-9 + np.c_[1 - brightness, brightness])
    return Predictions(MulticlassTask(("dark", "white")), logits)


def test_deletion_curve_falls_fastest_for_the_faithful_map():
    pixels, raw_map = np.zeros((32, 32, 3), np.uint8), np.zeros((32, 32))
    pixels[:8, :8], raw_map[:8, :8] = 255, 1
    sample = DeletionSample(pixels, raw_map, target_index=1, seed=0)
    [[faithful, centered, random]] = compute_deletion_curves(predict_from_corner, [sample])
    expected = [1] + [16 / 255] * (len(DELETION_FRACTIONS) - 1)
    np.testing.assert_allclose(faithful, expected, atol=1e-6)
    assert centered[3] > 0.99 and random[4] == pytest.approx(0.53, abs=0.15)

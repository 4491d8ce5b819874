"""Measures of calibration: for the predicted class, and for each class against the rest."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

CALIBRATION_BIN_COUNT = 15
"""The bins have equal width, and include their upper edge."""


class CalibrationCurve(NamedTuple):
    """The image count, mean confidence and accuracy of each non-empty bin."""

    counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def ece(self) -> float:
        """The expected calibration error."""
        return float(np.average(abs(self.confidence - self.accuracy), weights=self.counts))


class ClassCalibration(NamedTuple):
    """One-vs-rest measures, which reveal a shifted class prior that top-class ECE can hide."""

    prevalence: Float[np.ndarray, " K"]
    mean_probability: Float[np.ndarray, " K"]
    ece: Float[np.ndarray, " K"]


def compute_calibration_curve(
    is_correct: Bool[np.ndarray, " N"], confidences: Float[np.ndarray, " N"]
) -> CalibrationCurve:
    """Bins the images by `confidences`, the probabilities of their predicted classes."""
    bin_indices = np.unique(np.ceil(confidences * CALIBRATION_BIN_COUNT), return_inverse=True)[1]
    counts = np.bincount(bin_indices)
    means = (np.bincount(bin_indices, values) / counts for values in (confidences, is_correct))
    return CalibrationCurve(counts, *means)


def compute_class_calibration(
    y_true: Int[np.ndarray, " N"], probabilities: Float[np.ndarray, "N K"]
) -> ClassCalibration:
    bin_count, class_indices = CALIBRATION_BIN_COUNT, np.arange(probabilities.shape[1])
    one_hot = y_true[:, None] == class_indices
    bin_indices = np.ceil(probabilities * bin_count).astype(int).clip(1, bin_count) - 1
    residuals = np.zeros((bin_count, len(class_indices)))
    np.add.at(residuals, (bin_indices, class_indices), probabilities - one_hot)
    ece = abs(residuals).sum(0) / len(y_true)
    return ClassCalibration(one_hot.mean(0), probabilities.mean(0), ece)

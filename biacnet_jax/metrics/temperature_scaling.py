"""Bias-corrected temperature scaling, regularized for small splits. See docs/calibration.md."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

_TEMPERATURE_RANGE = (0.1, 10)
_PRIOR_STD = 0.5
"""The standard deviation of the Gaussian prior on every parameter."""


def fit_temperature_scaling(
    y_true: Int[np.ndarray, " N"],
    logits: Float[np.ndarray, "N K"],
    *,
    prevalence: Float[np.ndarray, " K"],
    training_prior: Float[np.ndarray, " K"],
    group_count: int,
) -> tuple[float, Float[np.ndarray, " K"]]:
    """Fits softmax(logits / temperature + offsets) by maximum a posteriori estimation.

    The parameters are log(1 / temperature), a change in the strength of the prior correction, and
    a residual offset per class. All zeros give the analytic prior correction.

    Args:
        y_true: The class indices of the validation split.
        logits: The model's logits for that split.
        prevalence: The class frequencies to calibrate to.
        training_prior: Each class's fraction of the training loss.
        group_count: The number of groups that the N images form.

    Returns:
        The temperature and the offsets.
    """
    class_count = len(prevalence)
    class_counts = np.bincount(y_true, minlength=class_count)
    correction = np.log(prevalence / training_prior)
    correction -= correction.mean()

    # The likelihood is conditional on the split's class counts, as in a case-control study. It has
    # no term for an absent class, whose residual offset therefore stays 0.
    present = np.flatnonzero(class_counts)
    sampling_offsets = np.log(class_counts[present] / prevalence[present])
    logits = logits[:, present].astype(np.float64)
    targets = _smooth_targets(y_true[:, None] == present)
    # The errors of a group's images are correlated, and so resemble offsets. Scaling the offsets'
    # prior precision by the mean group size counts each group once.
    mean_group_size = len(y_true) / group_count
    precisions = np.r_[1, np.full(class_count + 1, mean_group_size)] / _PRIOR_STD**2

    def unpack_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale = np.exp(parameters[0])
        return scale, (scale + parameters[1]) * correction + parameters[2:]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, offsets = unpack_parameters(parameters)
        calibrated_logits = scale * logits + offsets[present] + sampling_offsets
        log_probabilities = scipy.special.log_softmax(calibrated_logits, 1)
        errors = np.exp(log_probabilities) - targets
        offset_gradient = np.bincount(present, errors.sum(0), class_count)
        strength_gradient = offset_gradient @ correction
        scale_gradient = scale * ((errors * logits).sum() + strength_gradient)
        return (
            precisions @ parameters**2 / 2 - (targets * log_probabilities).sum(),
            np.r_[scale_gradient, strength_gradient, offset_gradient] + precisions * parameters,
        )

    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(class_count + 2),
        method="L-BFGS-B",
        jac=True,
        bounds=[-np.log(_TEMPERATURE_RANGE[::-1]), *[(None, None)] * (class_count + 1)],
        options={"ftol": 1e-13},
    )
    scale, offsets = unpack_parameters(result.x)
    return float(1 / scale), offsets


def _smooth_targets(one_hot: Bool[np.ndarray, "N K"]) -> Float[np.ndarray, "N K"]:
    """Adds about one error to the split, as Platt scaling does, and keeps each class's total.

    A split without errors would otherwise drive the temperature toward 0.
    """
    label_smoothing = 2 / (len(one_hot) + 2)
    return (1 - label_smoothing) * one_hot + label_smoothing * one_hot.mean(0)

"""Metrics, confidence intervals, calibration and significance tests, on NumPy arrays.

In shapes, N counts images, K classes, G groups and R resamples. Modules write `import scipy`, which
loads each submodule on first use, so that commands that compute no metric start faster.
"""

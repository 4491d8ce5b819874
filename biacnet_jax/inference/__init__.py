"""Runs a trained model: the `Predictor` interface, and `predict`, `evaluate` and `explain`."""

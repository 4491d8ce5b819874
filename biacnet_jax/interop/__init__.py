"""Imports weights from PyTorch and timm, and exports models to PyTorch and StableHLO."""

"""Saliency methods, and the metrics that evaluate their heatmaps."""

"""Aggregates the saliency metrics over images for `summary.json`, and formats them as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from biacnet_jax.errors import format_count
from biacnet_jax.explainability.baselines import MAP_TITLES
from biacnet_jax.explainability.deletion import DELETION_FRACTIONS
from biacnet_jax.metrics.confidence_intervals import compute_mean_intervals
from biacnet_jax.metrics.formatting import align_columns, format_estimate

ImageMetrics = dict[str, dict[str, float]]
"""One image's metrics in [0, 1], by the key of the map and then by the name of the metric."""

_SECTION_HEADINGS = {
    "localisation": ("On {} (higher is better)", "mask"),
    "deletion": ("Deletion, on {} (lower is better)", "image"),
}


def aggregate_metrics(images: Sequence[ImageMetrics], groups: Sequence[str]) -> dict[str, Any]:
    """Returns each map's mean metrics, with confidence intervals that account for `groups`."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sizes = np.bincount(group_indices)
    result: dict[str, Any] = {"n": len(images)}
    for map_key in MAP_TITLES:
        names = list(images[0][map_key])
        group_sums = np.array(
            [np.bincount(group_indices, [x[map_key][name] for x in images]) for name in names]
        )
        means = group_sums.sum(1) / len(images)
        intervals = compute_mean_intervals(group_sums, group_sizes).T.tolist()
        result[map_key] = dict(zip(names, means.tolist(), strict=True))
        result[map_key]["intervals"] = dict(zip(names, intervals, strict=True))
    return result


def aggregate_deletion_curves(
    curves: Float[np.ndarray, "N M F"], groups: Sequence[str]
) -> dict[str, Any]:
    """Returns each map's mean area under the curve, and its mean curve."""
    images = [
        {map_key: {"area": area} for map_key, area in zip(MAP_TITLES, areas, strict=True)}
        for areas in np.trapezoid(curves, DELETION_FRACTIONS)
    ]
    return aggregate_metrics(images, groups) | {
        "shares": list(DELETION_FRACTIONS),
        "curves": dict(zip(MAP_TITLES, curves.mean(0).tolist(), strict=True)),
    }


def format_saliency_metrics(summary: Mapping[str, Any]) -> str:
    """Returns the content of `summary.json` as the text that `biacnet explain` prints."""
    heatmap_count = format_count(summary["images"], "heatmap")
    lines = [f"{heatmap_count}: {summary['map']}. Empty: {summary['empty']:,}."]
    for key, (heading, noun) in _SECTION_HEADINGS.items():
        if section := summary.get(key):
            lines += _format_section(heading.format(format_count(section["n"], noun)), section)
    if blank_count := summary.get("blank_masks"):
        lines.append(f"Masks that mark nothing or everything, and are excluded: {blank_count:,}")
    return "\n".join(lines)


def _format_section(heading: str, section: Mapping[str, Any]) -> list[str]:
    rows = [[heading, *section["heat_map"]["intervals"]]]
    for map_key, title in MAP_TITLES.items():
        metrics = section[map_key]
        estimates = (format_estimate(metrics[name], x) for name, x in metrics["intervals"].items())
        rows.append([title, *estimates])
    return align_columns(rows)

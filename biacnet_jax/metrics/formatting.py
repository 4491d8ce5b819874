"""Formats the content of `metrics.json` for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from biacnet_jax.metrics.leak_causes import describe_leak_causes
from biacnet_jax.metrics.significance import COMPARISON_METRICS

MetricsBySplit = Mapping[str, Mapping[str, Any]]


def format_estimate(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" + (f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else "")


def align_columns(rows: list[list[str]]) -> list[str]:
    """Returns one line per row, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_metrics(metrics: MetricsBySplit) -> str:
    """Returns a table of the main metrics, followed by the caveats that apply to them."""
    rows = [["", "n", *COMPARISON_METRICS]]
    for title, entry in _iterate_rows(metrics):
        intervals = entry.get("intervals", {})
        cells = [format_estimate(entry[name], intervals.get(name)) for name in COMPARISON_METRICS]
        rows.append([title, str(entry.get("n", "")), *cells])
    return "\n".join([*align_columns(rows), *_iterate_footnotes(metrics)])


def describe_missing_test(metrics: MetricsBySplit) -> str:
    if "withheld_images" in metrics.get("val", {}):
        return (
            "The test split has not been scored. To score it, run `biacnet evaluate RUN`, or "
            "repeat the command with train.evaluate_test=true (in a study, with --split test)."
        )
    return "There is no test split."


def _iterate_rows(metrics: MetricsBySplit) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for split, entry in metrics.items():
        yield split, entry
        if split.startswith("val") and "test" in metrics:
            continue
        if "by_group" in entry:
            yield "  by group", entry["by_group"]
        for column, subgroups in entry.get("by", {}).items():
            yield from ((f"  {column}: {value}", subgroup) for value, subgroup in subgroups.items())
        if "baseline" in entry:
            yield f"  always {entry['baseline']['class']}", entry["baseline"]


def _iterate_footnotes(metrics: MetricsBySplit) -> Iterator[str]:
    if any("intervals" in entry for entry in metrics.values()):
        yield "In brackets: 95% confidence intervals."
    for split, entry in metrics.items():
        if split.endswith("_unseen"):
            full_split = split.removesuffix("_unseen")
            yield (
                f"{metrics[full_split]['n'] - entry['n']} {full_split} images are leaked: they "
                "duplicate, or share a video, lesion or patient with, images that the model has "
                f"seen. {split} excludes them."
            )
            continue
        per_class = entry["per_class"].items()
        if unpredicted := [name for name, counts in per_class if not counts["predicted"]]:
            yield f"Never predicted in {split}, so precision 0: {', '.join(unpredicted)}"
        if absent := [name for name, counts in per_class if not counts["n"]]:
            yield f"No true example in {split}, so recall undefined: {', '.join(absent)}"
    if unseen_entries := [entry for split, entry in metrics.items() if split.endswith("_unseen")]:
        yield describe_leak_causes(unseen_entries)
    if "test" not in metrics:
        yield (
            f"{describe_missing_test(metrics)} "
            "The model was selected on the validation split, so these metrics are optimistic."
        )

"""Writes `report.html`, and its figures for print."""

import base64
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from biacnet_jax.artifacts.file_names import REPORT_FILE
from biacnet_jax.artifacts.history import find_best_epoch
from biacnet_jax.metrics.formatting import describe_missing_test
from biacnet_jax.metrics.leak_causes import describe_leak_causes
from biacnet_jax.reporting import charts
from biacnet_jax.reporting.context import ReportContext, ReportedSplit
from biacnet_jax.reporting.gallery import Gallery
from biacnet_jax.reporting.methods_section import describe_methods
from biacnet_jax.tasks.evaluation import MetricsDict
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.utils.files import write_atomically
from biacnet_jax.utils.plotting import save_figure, to_printable, use_plot_style

logger = logging.getLogger(__name__)

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("biacnet_jax.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: value if hasattr(value, "__html__") else to_printable(value),
    trim_blocks=True,
    lstrip_blocks=True,
)


class _EmbeddedChart(NamedTuple):
    url: str
    width_inches: float


def write_report(
    output_directory: Path,
    context: ReportContext,
    metrics: Mapping[str, MetricsDict],
    labeled: LabeledPredictions,
    unseen: Sequence[bool],
    gallery: Gallery | None = None,
) -> None:
    """Writes the report on the test split or, if `metrics` has none, on the validation split.

    Args:
        output_directory: Receives `report.html` and `figures/`.
        context: The model and the data.
        metrics: The content of `metrics.json`.
        labeled: The predictions for all images of that split.
        unseen: For each image, False if it is leaked. Leaked images are excluded from the tables
            and charts, unless all images are leaked.
        gallery: The example images, or None for a report without images of the data.
    """
    start_time = time.perf_counter()
    split = ReportedSplit.from_metrics(metrics)
    if split.has_excluded_images:
        labeled = labeled.select_rows(unseen)
    page = render_template(
        "page.html.jinja",
        context=context,
        split=split,
        metrics=split.metrics,
        selection_metric=context.metadata.task.selection_metric_title,
        non_argmax_count=_count_non_argmax_predictions(labeled),
        leakage_advice=describe_leak_causes([split.unseen_metrics or {}]),
        missing_test_reason=describe_missing_test(metrics),
        charts=_render_charts(output_directory / "figures", context, split.metrics, labeled),
        cards=gallery and gallery.build_cards(),
        saliency_method=gallery and gallery.explanations.saliency_method,
        audit=context.shortcuts,
        methods=describe_methods(context, split),
    )
    with write_atomically(output_directory / REPORT_FILE) as file:
        file.write(page.encode())
    logger.debug(f"Wrote the report in {time.perf_counter() - start_time:.1f} s")


def render_template(name: str, **variables: Any) -> str:
    """Renders one of this package's templates, with every value escaped as text."""
    return _TEMPLATES.get_template(name).render(**variables)


def _count_non_argmax_predictions(labeled: LabeledPredictions) -> int:
    probabilities = labeled.predictions.probabilities
    predicted_probabilities = probabilities[np.arange(len(labeled)), labeled.y_pred]
    return int((predicted_probabilities < probabilities.max(1)).sum())


@use_plot_style()
def _render_charts(
    figure_directory: Path,
    context: ReportContext,
    metrics: MetricsDict,
    labeled: LabeledPredictions,
) -> dict[str, _EmbeddedChart]:
    """Writes each applicable chart to `figure_directory`, and returns the charts by file stem."""
    plotters: dict[str, Callable[[], Figure]] = {
        "confusion": partial(charts.plot_confusion_matrix, labeled),
        "reliability": partial(charts.plot_reliability_diagram, labeled),
    }
    if "classwise_ece" in metrics:  # A `metrics.json` of an earlier release lacks it.
        plotters["class_calibration"] = partial(charts.plot_class_calibration, metrics)
    if metrics["auroc"] is not None:
        plotters["roc"] = partial(charts.plot_roc_curves, labeled, metrics)
        plotters["precision_recall"] = partial(
            charts.plot_precision_recall_curves, labeled, metrics
        )
    if context.run:
        history = context.run.read_history()
        best_epoch = int(find_best_epoch(history, context.metadata.task.selection_metric)["epoch"])
        for name, chart in charts.TRAINING_CHARTS.items():
            if name != "communication" or history[0]["alpha"]:
                plotters[name] = partial(charts.plot_training_curve, history, best_epoch, chart)
    return {name: _save_chart(figure_directory / name, plot()) for name, plot in plotters.items()}


def _save_chart(stem: Path, figure: Figure) -> _EmbeddedChart:
    width_inches = figure.get_figwidth()
    svg = save_figure(stem, figure, dpi=300 if width_inches < 8 else 150)["svg"]
    url = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return _EmbeddedChart(url, width_inches)

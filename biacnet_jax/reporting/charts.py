"""The report's Matplotlib figures. Call these functions inside `use_plot_style`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from biacnet_jax.metrics.calibration import compute_calibration_curve
from biacnet_jax.metrics.classification import compute_confusion_matrix, compute_threshold_counts
from biacnet_jax.tasks.evaluation import MetricsDict
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.utils.plotting import COLORS, GRAY, LINE_STYLES, to_printable


class TrainingChart(NamedTuple):
    y_label: str
    line_labels: Mapping[str, str]
    """The legend entry of each column of `history.csv`."""
    y_max: float = math.inf
    """The largest possible value."""


TRAINING_CHARTS = {
    "loss": TrainingChart("Loss", {"train_loss": "Training", "val_loss": "Validation"}),
    "validation": TrainingChart(
        "Validation metric",
        {
            "val_accuracy": "Accuracy",
            "val_balanced_accuracy": "Balanced accuracy",
            "val_macro_f1": "Macro-F1",
        },
        y_max=1,
    ),
    "communication": TrainingChart(
        "Communication coefficient", {"alpha": "α, local to global", "beta": "β, global to local"}
    ),
}
"""By the stem of the figure's file name."""

_JOURNAL_COLUMN_INCHES = 3.5
_MARKERS = "os^"
_REFERENCE_LINE: dict[str, Any] = {"color": GRAY, "linewidth": 0.7, "linestyle": ":"}
_MAX_NAME_LENGTH, _MAX_LABELED_CLASSES = 24, 60
_MAX_CALIBRATION_ROWS, _MAX_CALIBRATION_RATIO = 15, 1024


def plot_training_curve(
    history: Sequence[Mapping[str, str]], best_epoch: int, chart: TrainingChart
) -> Figure:
    figure, axes = _create_figure("Epoch", chart.y_label)
    epochs = [int(row["epoch"]) for row in history]
    axes.axvline(best_epoch, color=GRAY, linewidth=1)
    for index, (column, label) in enumerate(chart.line_labels.items()):
        values = [float(row[column] or "nan") for row in history]
        style = _get_line_style(index)
        axes.plot(epochs, values, label=label, marker=_MARKERS[index], ms=3, **style)
    if axes.get_ylim()[1] > chart.y_max:
        axes.set_ylim(top=1.005 * chart.y_max)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    return figure


def plot_confusion_matrix(labeled: LabeledPredictions) -> Figure:
    """Plots the counts, shaded by their fraction of the row so that rare classes stay visible."""
    matrix = compute_confusion_matrix(labeled.y_true, labeled.y_pred, len(labeled.classes))
    class_indices = np.flatnonzero(matrix.sum(0) + matrix.sum(1))
    matrix = matrix[np.ix_(class_indices, class_indices)]
    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    names = [to_printable(labeled.classes[index], _MAX_NAME_LENGTH) for index in class_indices]
    inches = min(2.6 + 0.055 * max(map(len, names)) + 0.22 * len(names), 14)
    figure = Figure(figsize=(inches + 0.5, inches), layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class")
    image = axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto"
    )
    figure.colorbar(image, aspect=8 * inches, label="Fraction of the true class")
    if len(names) <= _MAX_LABELED_CLASSES:
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*matrix.nonzero(), strict=True):
            color = "white" if fractions[row, column] > 0.55 else "black"
            text = str(matrix[row, column])
            axes.text(column, row, text, color=color, ha="center", va="center", in_layout=False)
    return figure


def plot_roc_curves(labeled: LabeledPredictions, metrics: MetricsDict) -> Figure:
    curves = {
        name: (np.r_[0, false_counts / false_counts[-1]], np.r_[0, true_counts / true_counts[-1]])
        for name, (true_counts, false_counts) in _count_positives(labeled).items()
    }
    figure, axes = _plot_class_curves(curves, metrics, "auroc", "1 − specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], **_REFERENCE_LINE)
    return figure


def plot_precision_recall_curves(labeled: LabeledPredictions, metrics: MetricsDict) -> Figure:
    """Plots step functions, whose areas equal the average precisions."""
    curves = {}
    for name, (true_counts, false_counts) in _count_positives(labeled).items():
        recall = np.r_[0, true_counts / true_counts[-1]]
        precision = true_counts / (true_counts + false_counts)
        curves[name] = recall.repeat(2)[1:-1], precision.repeat(2)
    return _plot_class_curves(curves, metrics, "average_precision", "Recall", "Precision")[0]


def plot_reliability_diagram(labeled: LabeledPredictions) -> Figure:
    figure, axes = _create_figure("Confidence", "Accuracy", height=3.5)
    axes.plot([0, 1], [0, 1], **_REFERENCE_LINE)
    uncalibrated = labeled.remove_calibration()
    is_calibrated = labeled.predictions.calibration != uncalibrated.predictions.calibration
    versions = ({"Calibrated": labeled} if is_calibrated else {}) | {"Uncalibrated": uncalibrated}
    for index, (name, version) in enumerate(versions.items()):
        curve = compute_calibration_curve(version.is_correct, version.predictions.confidences)
        label = f"{name} (ECE {curve.ece:.3f})"
        axes.plot(curve.confidence, curve.accuracy, label=label, **_get_line_style(index))
        areas = 4 + 150 * curve.counts / len(labeled)
        axes.scatter(curve.confidence, curve.accuracy, areas, COLORS[index], marker=_MARKERS[index])
    axes.set(xlim=(-0.02, 1.04), ylim=(-0.02, 1.04))
    figure.legend(loc="outside lower center")
    return figure


def plot_class_calibration(metrics: MetricsDict) -> Figure:
    """Plots each class's mean probability divided by its prevalence, on a logarithmic axis.

    With many classes, only those with a ratio farthest from 1 are shown.
    """
    ratios = {
        name: class_metrics["mean_probability"] / class_metrics["prevalence"]
        for name, class_metrics in metrics["per_class"].items()
        if class_metrics["n"]
    }
    log_ratios = {  # Clipped, since a ratio may be 0.
        name: np.log2(np.clip(ratio, 1 / _MAX_CALIBRATION_RATIO, _MAX_CALIBRATION_RATIO))
        for name, ratio in ratios.items()
    }
    farthest = sorted(ratios, key=lambda name: -abs(log_ratios[name]))[:_MAX_CALIBRATION_ROWS]
    names = [name for name in ratios if name in farthest]
    is_subset = len(names) < len(ratios)
    y_label = f"The {len(names)} of {len(ratios)} classes farthest from 1" if is_subset else ""
    figure, axes = _create_figure("", y_label, height=max(1.2 + 0.2 * len(names), 2))
    x_values, rows = [log_ratios[name] for name in names], range(len(names))
    axes.axvline(0, **_REFERENCE_LINE)
    axes.hlines(rows, 0, x_values, color=COLORS[0], linewidth=1.5)
    axes.plot(x_values, rows, "o", color=COLORS[0], ms=4)
    labels = [f"{to_printable(name, _MAX_NAME_LENGTH)} ({ratios[name]:.2f})" for name in names]
    axes.set_yticks(rows, labels, fontsize=8)
    exponent = max(int(np.ceil(np.abs(x_values).max())), 1)
    axes.set_xticks([-exponent, 0, exponent], [f"1/{2**exponent}", "1", str(2**exponent)])
    axes.set(xlim=(-1.1 * exponent, 1.1 * exponent), ylim=(len(names) - 0.5, -0.5))
    figure.supxlabel("Mean probability / prevalence", fontsize="medium")
    return figure


def plot_deletion_curves(
    fractions: Sequence[float], curves: Mapping[str, Sequence[float]]
) -> Figure:
    figure, axes = _create_figure(
        "Fraction of pixels deleted, most salient first", "Probability of the target class"
    )
    for index, (name, curve) in enumerate(curves.items()):
        style = _get_line_style(index)
        axes.plot(fractions, curve, label=name, marker=_MARKERS[index], ms=3, **style)
    axes.set_ylim(0, 1.02)
    axes.legend()
    return figure


def _create_figure(x_label: str, y_label: str, height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_JOURNAL_COLUMN_INCHES, height), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _get_line_style(index: int) -> dict[str, Any]:
    line_style = LINE_STYLES[index % len(LINE_STYLES)]
    return {"color": COLORS[index], "linestyle": line_style, "linewidth": 1.5}


def _count_positives(labeled: LabeledPredictions) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the one-vs-rest true and false positives by threshold, for each class present."""
    log_probabilities = labeled.predictions.log_probabilities
    return {
        labeled.classes[index]: compute_threshold_counts(
            labeled.y_true == index, log_probabilities[:, index]
        )
        for index in np.unique(labeled.y_true)
    }


def _plot_class_curves(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    metrics: MetricsDict,
    area_metric: str,
    x_label: str,
    y_label: str,
) -> tuple[Figure, Axes]:
    """Plots one curve per class. If colors run out, the classes with the largest areas are gray."""
    areas = {name: metrics["per_class"][name][area_metric] for name in curves}
    worst_classes = sorted(areas, key=areas.__getitem__)[: len(COLORS) - 1]
    colored_classes = list(curves) if len(curves) <= len(COLORS) else worst_classes
    gray_curves = [curve for name, curve in curves.items() if name not in colored_classes]
    labels = [
        f"{to_printable(name, _MAX_NAME_LENGTH)} ({areas[name]:.3f})" for name in colored_classes
    ]
    if gray_curves:
        labels.append(f"{len(gray_curves)} better classes")
    column_count = 2 if max(map(len, labels)) <= 22 else 1
    legend_height = 0.17 * math.ceil(len(labels) / column_count)

    figure, axes = _create_figure(x_label, y_label, height=3.2 + legend_height)
    gray_lines = [axes.plot(*curve, color=GRAY, linewidth=0.6)[0] for curve in gray_curves]
    lines = [
        axes.plot(*curves[name], **_get_line_style(index))[0]
        for index, name in enumerate(colored_classes)
    ]
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    figure.legend(lines + gray_lines[:1], labels, loc="outside lower center", ncols=column_count)
    return figure, axes

"""A study's results table, as text, Markdown, LaTeX, CSV and a forest plot."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from biacnet_jax.metrics.formatting import align_columns
from biacnet_jax.metrics.significance import COMPARISON_METRICS, Estimate
from biacnet_jax.utils.csv_files import write_csv
from biacnet_jax.utils.files import write_atomically
from biacnet_jax.utils.plotting import COLORS, save_figure, to_printable, use_plot_style

_METRIC_TITLES = dict(
    zip(COMPARISON_METRICS, ("Accuracy", "Balanced accuracy", "Macro-F1", "AUROC"), strict=True)
)
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "γ": r"$\gamma$",
}
_MAX_PLOT_LABEL_LENGTH = 40


@dataclass(frozen=True)
class ResultRow:
    """One row of a study's table: an ablation's config, a fold, or the pooled folds.

    Attributes:
        name: The row's name, followed by a note if it includes leaked images or lacks classes.
        images: The number of evaluated images.
        scores: The `(value, low, high)` of `accuracy`, `balanced_accuracy`, `macro_f1` and `auroc`:
            the mean over the seeds, and its 95% confidence interval. Undefined metrics are omitted.
        differences: The paired differences from the reference row, in the same form. Empty for
            the reference itself, for a row with other images, and in cross-validation.
        parameters: The model's parameter count.
        flops: The floating-point operations of a forward pass on one image.
        seconds: The mean time that one run spent in training steps.
    """

    name: str
    images: int
    scores: Mapping[str, Estimate]
    differences: Mapping[str, Estimate]
    parameters: int
    flops: int
    seconds: float


@dataclass(frozen=True)
class ResultTable:
    """The results of a study. `str(table)` formats them for a terminal.

    Attributes:
        lines: The rows. The first is an ablation's reference, or the pooled folds.
        caption: What was evaluated, and what the confidence intervals account for.
    """

    lines: Sequence[ResultRow]
    caption: str

    def __str__(self) -> str:
        return "\n".join([*align_columns(list(self._format_cells())), self.caption])

    def save(self, stem: Path) -> None:
        """Writes the table as `.md`, `.tex` and `.csv`, and its plot as `.svg`, `.pdf` and `.png`.

        Args:
            stem: The path of the files, without a suffix. Existing files are replaced.

        Raises:
            UserError: If a file cannot be written.
        """
        for suffix, text in ((".md", self._to_markdown()), (".tex", self._to_latex())):
            with write_atomically(stem.with_suffix(suffix)) as file:
                file.write(text.encode())
        self._write_csv(stem.with_suffix(".csv"))
        with use_plot_style():
            save_figure(stem, self._plot_estimates())

    def _format_cells(self) -> Iterator[list[str]]:
        yield ["", "Images", *_METRIC_TITLES.values(), "Parameters (M)", "GFLOP", "Minutes"]
        for row in self.lines:
            costs = (f"{x:.2f}" for x in (row.parameters / 1e6, row.flops / 1e9, row.seconds / 60))
            estimates = _format_estimates(row.scores, ".3f")
            yield [to_printable(row.name), f"{row.images:,}", *estimates, *costs]
            if row.differences:
                yield ["  difference", "", *_format_estimates(row.differences, "+.3f"), "", "", ""]

    def _to_markdown(self) -> str:
        header, *rows = (
            [re.sub(r"([\\`*_<>|\[\]&$~])", r"\\\1", name), *cells]
            for name, *cells in self._format_cells()
        )
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        return "\n".join([*lines, "", self.caption, ""])

    def _to_latex(self) -> str:
        escapes = str.maketrans(_LATEX_ESCAPES)
        header, *rows = (
            " & ".join(cell.translate(escapes) for cell in row) for row in self._format_cells()
        )
        # Without `{}`, a row that starts with `[` or `*` would be an argument of the line break.
        body = " \\\\{}\n".join(rows)
        lines = [r"\hline", rf"{header} \\", r"\hline", rf"{body} \\", r"\hline"]
        return "\n".join(
            [f"% {self.caption}", r"\begin{tabular}{lrrrrrrrr}", *lines, "\\end{tabular}\n"]
        )

    def _write_csv(self, path: Path) -> None:
        estimate_columns = [
            f"{metric}{quantity}{bound}"
            for quantity in ("", "_difference")
            for metric in COMPARISON_METRICS
            for bound in ("", "_low", "_high")
        ]
        header = ["name", "images", *estimate_columns, "parameters", "flops", "training_seconds"]
        rows = (
            [row.name, row.images, *_flatten_estimates(row), row.parameters, row.flops, row.seconds]
            for row in self.lines
        )
        write_csv(path, header, rows)

    def _plot_estimates(self) -> Figure:
        figure = Figure(figsize=(9, 1 + 0.3 * len(self.lines)), layout="constrained")
        subplots = figure.subplots(1, len(COMPARISON_METRICS), sharey=True)
        labels = [to_printable(row.name, _MAX_PLOT_LABEL_LENGTH) for row in self.lines]
        for axes, (metric, title) in zip(subplots, _METRIC_TITLES.items(), strict=True):
            for index, row in enumerate(self.lines):
                if metric in row.scores:
                    value, low, high = row.scores[metric]
                    axes.plot([low, high], [index, index], color=COLORS[0])
                    axes.plot(value, index, "o", color=COLORS[0])
            axes.set_yticks(range(len(labels)), labels)
            axes.set(xlabel=title, ylim=(len(labels) - 0.5, -0.5))
        return figure


def _format_estimates(estimates: Mapping[str, Estimate], format_spec: str) -> Iterator[str]:
    for metric in COMPARISON_METRICS:
        values = [format(value, format_spec) for value in estimates.get(metric, ())]
        yield "{} ({}, {})".format(*values) if values else "-"


def _flatten_estimates(row: ResultRow) -> Iterator[float | None]:
    for estimates in (row.scores, row.differences):
        for metric in COMPARISON_METRICS:
            yield from estimates.get(metric, (None, None, None))

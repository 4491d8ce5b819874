"""The files that each command writes. Paths are relative to its output directory."""

import glob
from dataclasses import dataclass
from pathlib import Path

BACKUP_PREFIX = "biacnet-backup-"


@dataclass(frozen=True)
class OutputKind:
    """The output directory of one command."""

    description: str
    """A noun phrase for messages."""
    marker: str
    """The hidden file that identifies the directory and contains its manifest."""
    signatures: tuple[tuple[str, ...], ...] = ()
    """Sets of files, each of which identifies the directory if a copy of it lacks the marker."""
    figure_patterns: tuple[str, ...] = ()
    """Patterns that match the generated images. `*` also matches `/`."""
    mirror_directory: str = ""
    """If set, only a subdirectory that also exists under this one contains figures."""
    legacy_patterns: tuple[str, ...] = ()
    """Patterns that match the outputs of the releases before 0.4.0, which had no manifest."""
    had_legacy_marker: bool = True
    """Whether those releases wrote an empty marker file."""
    completion_file: str | None = None
    """A file that exists only while all other outputs are complete."""
    is_incremental: bool = False
    """Whether earlier outputs stay valid when others are written."""


_REPORT_FIGURES = ("figures/*", "gradcam*")
_LEGACY_CHARTS = (
    *("confusion", "reliability", "class_calibration", "roc", "precision_recall"),
    *("loss", "validation", "communication"),
)
RUN = OutputKind(
    "a run",
    ".biacnet-run",
    signatures=(("config.json", "splits.csv", "checksums.csv"),),
    figure_patterns=_REPORT_FIGURES,
)
MODEL = OutputKind("a model", "", signatures=(("model.json", "weights.safetensors"),))
RESULTS = OutputKind(
    "the results of `evaluate`",
    ".biacnet-results",
    signatures=(("metrics.json", "predictions.csv", "report.html"),),
    figure_patterns=_REPORT_FIGURES,
    legacy_patterns=(
        *("metrics.json", "predictions.csv", "seen.csv", "groups.csv", "report.html"),
        *("gradcam.png", "gradcam-[0-9].png", "gradcam-[0-9][0-9].png"),
        *(
            f"figures/{name}.{suffix}"
            for name in _LEGACY_CHARTS
            for suffix in ("svg", "pdf", "png")
        ),
    ),
    completion_file="metrics.json",
)
CHECK = OutputKind(
    "the results of `check`",
    ".biacnet-check",
    signatures=(("check.json", "duplicates.csv"),),
    figure_patterns=("contact_sheets/*",),
    # splits.csv is excluded: users edit it and train from it, so it must not move to a backup.
    legacy_patterns=("check.json", "duplicates.csv", "contact_sheets/[0-9][0-9][0-9]-*.png"),
    completion_file="check.json",
)
EXPLAIN = OutputKind(
    "the results of `explain`",
    ".biacnet-explain",
    signatures=(("explanations.csv", "summary.json"),),
    figure_patterns=("*.png",),
    mirror_directory="maps",
)
_STUDY_TABLES = ("results", "results-val", "results-test")
STUDY = OutputKind(
    "a study",
    ".biacnet-study",
    signatures=tuple((f"{x}.csv", f"{x}.md", f"{x}.tex") for x in _STUDY_TABLES),
    figure_patterns=("results[.-]*png",),
    legacy_patterns=(
        *("predictions.csv", "seen.csv"),
        *(f"{x}.{y}" for x in _STUDY_TABLES for y in ("csv", "md", "tex", "svg", "pdf", "png")),
    ),
    is_incremental=True,
)
DIRECTORY_KINDS = (RUN, MODEL, STUDY, CHECK, EXPLAIN, RESULTS)


def get_table_kind(path: Path) -> OutputKind:
    """Returns the kind of a `predict` table. Each has its own manifest: jobs share directories."""
    return OutputKind(
        "a table of predictions",
        f".{path.name}.biacnet",
        legacy_patterns=(glob.escape(path.name),),
        had_legacy_marker=False,
    )


def get_embeddings_kind(path: Path) -> OutputKind:
    """Returns the kind of an `embed` file, which has its own manifest like a `predict` table."""
    return OutputKind("a file of embeddings", f".{path.name}.biacnet")

"""The style and the file formats that all figures share."""

import io
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from biacnet_jax.utils.console import suppress_logger
from biacnet_jax.utils.files import write_atomically

# The Okabe–Ito palette, which stays distinguishable under the common color vision deficiencies.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#857F1F")
LINE_STYLES = ("-", "--", "-.", ":")
GRAY = "#B0B0B0"
_RC_PARAMS = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, since journals reject Type 3 fonts.
    "svg.fonttype": "none",  # Keeps text as text: the viewer has fonts that Matplotlib lacks.
    "svg.hashsalt": "biacnet",  # Makes the element IDs reproducible.
    "text.parse_math": False,  # Class names may contain `$`.
}
_SAVEFIG_OPTIONS: dict[str, dict] = {
    "png": {"pil_kwargs": {"compress_level": 1}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
# The Unicode categories of control characters, surrogates and unassigned code points.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Cn")


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Replaces the user's rcParams with the project's style, and restores them on exit.

    Create and save figures inside this context. Use `Figure` directly: pyplot would select a
    backend for the whole process.
    """
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def to_printable(value: object, max_length: int | None = None) -> str:
    """Returns `value` as text, with unprintable characters replaced by U+FFFD.

    Text that is longer than `max_length` is shortened with an ellipsis in the middle.
    """
    text = "".join(
        "�" if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES else character
        for character in str(value)
    )
    if max_length is None or len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"


def save_figure(
    stem: Path, figure: Figure, formats: Sequence[str] = ("svg", "pdf", "png"), dpi: int = 300
) -> Mapping[str, bytes]:
    """Writes `figure` to `{stem}.{format}` for each format, and returns the contents by format."""
    contents = {}
    for file_format in formats:
        buffer = io.BytesIO()
        with suppress_logger("fontTools.subset"):  # It logs each font table of a PDF at INFO.
            figure.savefig(buffer, format=file_format, dpi=dpi, **_SAVEFIG_OPTIONS[file_format])
        figure.set_layout_engine("none")  # Reuses the layout, which costs as much as rendering.
        contents[file_format] = buffer.getvalue()
        with write_atomically(stem.with_name(f"{stem.name}.{file_format}")) as file:
            file.write(contents[file_format])
    return contents

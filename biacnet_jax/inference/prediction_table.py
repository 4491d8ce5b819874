"""Writes prediction tables: `predictions.csv`, `validation.csv`, and the output of `predict`.

This module is separate from `outputs` so that `predict` does not import the plotting libraries.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from biacnet_jax.data.examples import Example
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.csv_files import Row, print_rows, write_rows
from biacnet_jax.utils.files import write_atomically

UNLABELED_HEADER_PREFIX = b"path,prediction,"
"""The first bytes of a table without labels, by which `predict` recognizes its own output."""


class PredictionTableWriter:
    """Writes the columns `path`, `label` if there are labels, `prediction`, and `p_<class>`."""

    def __init__(
        self, write: Callable[[Iterable[Row]], None], classes: Sequence[str], has_labels: bool
    ) -> None:
        self._write = write
        label_columns = ["label"] if has_labels else []
        write([["path", *label_columns, *Predictions.get_column_names(classes)]])

    def append_rows(
        self, paths: Sequence[str], predictions: Predictions, labels: Sequence[str] | None = None
    ) -> None:
        columns = [paths] if labels is None else [paths, labels]
        rows = zip(*columns, predictions.format_rows(), strict=True)
        self._write([*leading_cells, *cells] for *leading_cells, cells in rows)


@contextmanager
def open_prediction_table(
    path: Path | None, classes: Sequence[str], has_labels: bool = False
) -> Iterator[PredictionTableWriter]:
    """Yields a writer to `path`, which is replaced atomically, or to standard output for None."""
    if path is None:
        yield PredictionTableWriter(print_rows, classes, has_labels)
    else:
        with write_atomically(path) as file:
            yield PredictionTableWriter(partial(write_rows, file), classes, has_labels)


def write_predictions(path: Path, examples: Sequence[Example], predictions: Predictions) -> None:
    """Writes the whole table of labeled `examples`."""
    with open_prediction_table(path, predictions.classes, has_labels=True) as table:
        table.append_rows([x.path for x in examples], predictions, [x.label for x in examples])

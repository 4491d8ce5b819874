"""The training history: one row per epoch, under the column names of `history.csv`."""

from collections.abc import Iterable, Mapping
from typing import Any


def find_best_epoch(
    history: Iterable[Mapping[str, Any]], selection_metric: str
) -> Mapping[str, Any]:
    """Returns the row with the highest validation metric, and among ties the lowest loss.

    If the metric is undefined, as for a validation split of one class, it returns the last row.
    """
    rows, column = list(history), f"val_{selection_metric}"
    if rows[-1][column] in (None, ""):
        return rows[-1]
    return max(rows, key=lambda row: (float(row[column]), -float(row["val_loss"])))

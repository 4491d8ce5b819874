"""Decodes one-hot columns, in label tables and in ISIC's ground truth."""

from collections.abc import Sequence

from biacnet_jax.data.sources.tables.csv_reader import BOOLEAN_VALUES

NO_CLASS_ERROR = "no class is marked"


def get_active_indices(cells: Sequence[str]) -> list[int]:
    """Returns the indices of the cells that are neither false nor empty."""
    return [index for index, cell in enumerate(cells) if BOOLEAN_VALUES.get(cell.lower(), True)]


def decode_one_hot(
    rows: Sequence[Sequence[str]], class_names: Sequence[str], default_label: str | None = None
) -> tuple[list[str], dict[int, str]]:
    """Converts one-hot rows to class names.

    Args:
        rows: The cells of each row, one per class.
        class_names: The class of each column.
        default_label: The class of a row of zeros. If it is None, such a row is invalid.

    Returns:
        The label of each row, and an error description for each invalid row, by index. The labels
        of invalid rows are meaningless.
    """
    active_indices = list(map(get_active_indices, rows))
    # If other rows have explicit zeros, a row of empty cells is unlabeled.
    has_zeros = any(
        sum(map(bool, row)) > len(active) for row, active in zip(rows, active_indices, strict=True)
    )
    row_errors = {}
    for index, (row, active) in enumerate(zip(rows, active_indices, strict=True)):
        if len(active) > 1 or (active and row[active[0]].lower() not in BOOLEAN_VALUES):
            row_errors[index] = f"it marks {', '.join(class_names[x] for x in active)}"
        elif not active and has_zeros and not any(row):
            row_errors[index] = "its cells are empty"
        elif not active and default_label is None:
            row_errors[index] = NO_CLASS_ERROR
    labels = [class_names[active[0]] if active else str(default_label) for active in active_indices]
    return labels, row_errors

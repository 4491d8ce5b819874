"""Decides whether the labels come from the class directories or from the table."""

import re
from collections.abc import Iterable, Sequence

from biacnet_jax.config import DataConfig
from biacnet_jax.data import keywords
from biacnet_jax.data.examples import Example, parse_split_name, to_nfc
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.data.sources.class_directories import label_by_directory
from biacnet_jax.data.sources.tables.column_names import has_label_word
from biacnet_jax.data.sources.tables.csv_reader import CsvTable
from biacnet_jax.data.sources.tables.label_columns import has_named_label_column, is_label_candidate
from biacnet_jax.errors import UserError, format_truncated_list

_NUMBERED_PART = re.compile(r"[-_ ](part|batch|shard|chunk)[-_ ]?\d+$", re.IGNORECASE)
_MAX_COMPETING_CLASSES = 20


def has_class_directories(paths: Iterable[str]) -> bool:
    """Returns whether the images are in several directories, apart from splits and shards."""

    def is_class_candidate(name: str) -> bool:
        is_container = keywords.has_only_keywords(name, keywords.CONTAINER | keywords.MASK)
        return bool(name) and not (
            parse_split_name(name) or is_container or _NUMBERED_PART.search(name)
        )

    parents = {path.rpartition("/")[0] for path in paths}
    return len({tuple(filter(is_class_candidate, x.split("/"))) for x in parents} - {()}) > 1


def find_directory_labels(
    files: Sequence[FileEntry],
    config: DataConfig,
    table: CsvTable,
    row_paths: Sequence[str],
    free_columns: list[int],
    group_columns: list[int],
) -> dict[str, Example] | None:
    """Returns the examples of the class directories by path, or None if `table` has the labels.

    Args:
        files: All images of the source.
        config: The data config.
        table: The concatenated tables.
        row_paths: The image path of each row of `table`.
        free_columns: The columns that contain neither files, groups nor splits.
        group_columns: The columns that contain groups.
    """
    # A table that the user did not pass never overrides the class directories.
    is_discovered = not config.labels and has_class_directories(file.path for file in files)
    prefers_directories = config.class_level or is_discovered
    if config.label_column == "" or (prefers_directories and config.label_column is None):
        return {example.path: example for example in label_by_directory(files, config)}
    if config.label_column or config.default_label or has_named_label_column(table, free_columns):
        return None
    if not has_class_directories(file.path for file in files):
        return None
    candidates = [column for column in free_columns if is_label_candidate(table, column)]
    try:
        examples = {example.path: example for example in label_by_directory(files, config)}
    except UserError as error:
        is_one_hot = sum(map(table.is_boolean, candidates)) > 1
        if is_one_hot or any(has_label_word(table.header[column]) for column in candidates):
            return None
        raise UserError(
            f"{table.name} has no column named label. Add one, or select a column with "
            f"data.label_column. The directories do not give the labels either. {error}"
        ) from error

    labels = [to_nfc(examples[path].label) for path in row_paths]
    classes = sorted(set(labels))

    def matches_directories(columns: list[int]) -> bool:
        """Returns whether the values of `columns` map one-to-one to the directory labels."""
        cells = [tuple(to_nfc(row[column]) for column in columns) for row in table.rows]
        return len(set(zip(labels, cells, strict=True))) == len(classes) == len(set(cells)) > 1

    if any(matches_directories([column]) for column in group_columns):
        return None  # One directory per patient.
    if not candidates:
        return examples
    are_numbered = all(re.search(r"\d{3}", name) for name in classes)
    if are_numbered or len(classes) > _MAX_COMPETING_CLASSES:
        return None
    # If both agree, the table's class names are used.
    if matches_directories(candidates) and (
        len(free_columns) == 1 or sum(map(table.is_boolean, candidates)) == len(candidates) > 1
    ):
        return None
    if any(matches_directories([column]) for column in candidates):
        return examples
    raise UserError(
        f"The labels could be the directories ({format_truncated_list(classes, 5)}), or in "
        f"{table.name}: {table.format_column_names(candidates)}. For the directories, pass --set "
        "data.label_column= without a value. For a column, pass --set data.label_column=NAME, or "
        "NAME,NAME,… if one-hot."
    )

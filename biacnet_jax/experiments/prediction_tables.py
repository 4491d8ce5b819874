"""Reads a model's predictions from a run, or from a CSV file that any tool wrote."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from biacnet_jax.artifacts.file_names import (
    CHECKSUMS_FILE,
    GROUPS_FILE,
    LEAKED_IMAGES_FILE,
    PREDICTIONS_FILE,
    SPLITS_FILE,
    VALIDATION_FILE,
)
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.data.examples import normalize_name
from biacnet_jax.data.listing import FileEntry, strip_image_suffix
from biacnet_jax.data.sources.tables.csv_reader import (
    CsvTable,
    normalize_column_name,
    read_csv_table,
)
from biacnet_jax.data.sources.tables.group_columns import find_group_columns
from biacnet_jax.data.sources.tables.image_tables import FILE_COLUMN_NAMES
from biacnet_jax.data.sources.tables.label_columns import LABEL_COLUMN_NAMES
from biacnet_jax.data.sources.tables.matching import FileMatcher
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.comparison import ModelPredictions
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Predictions
from biacnet_jax.utils.csv_files import read_csv, unescape_cell

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# Normalized column names, in order of preference.
_LABEL_COLUMNS = (*LABEL_COLUMN_NAMES, "truth", "true", "ytrue", "truelabel", "groundtruth")
_PREDICTION_COLUMNS = (
    *("prediction", "predicted", "pred"),
    *("ypred", "predictedlabel", "predictedclass"),
)
_PROBABILITY_COLUMN = re.compile(r"(?:p|prob|probability)[_ ](.+)", re.IGNORECASE)
_MIN_PROBABILITY = 1e-300  # Keeps the logarithm finite.
_MAX_LISTED_MISMATCHES = 5


@dataclass(frozen=True)
class PredictionTable:
    """One model's predictions. Each mapping is keyed by image path, and is empty if unknown.

    Attributes:
        source: The file or directory that the user named.
        predicted_labels: Has every image. A value is empty if the table gives no predicted class.
        probabilities: The probability of each class that has a column.
        labels: The ground truth.
        groups: The patient, lesion or other group.
        checksums: The SHA-256 of the image file.
        leaked_paths: The images that overlap with the model's training or validation data.
    """

    source: Path
    predicted_labels: Mapping[str, str]
    probabilities: Mapping[str, Mapping[str, float]]
    labels: Mapping[str, str]
    groups: Mapping[str, str]
    checksums: Mapping[str, str]
    leaked_paths: frozenset[str]

    @classmethod
    def from_path(cls, source: Path) -> Self:
        """Reads a CSV file, or the `predictions.csv` in a directory."""
        table_path = source / PREDICTIONS_FILE if source.is_dir() else source
        if table_path.name == PREDICTIONS_FILE:
            _check_test_evaluated(RunDirectory(table_path.parent))
        if not table_path.is_file():
            raise UserError(
                f"{table_path} does not exist. Pass a finished run, or a table of predictions."
            )
        table = read_csv_table(table_path, None, FILE_COLUMN_NAMES)
        paths = _get_column(table, FILE_COLUMN_NAMES)
        if repeated := [path for path, count in Counter(paths).items() if count > 1]:
            raise UserError(
                f"{table_path} has several rows for these images. Keep one row each, or include "
                f"the directories in the paths:{format_list(repeated)}"
            )
        probabilities = _parse_probabilities(table)
        group_columns = find_group_columns(table, None)

        def index_by_path(values: Sequence[Value]) -> dict[str, Value]:
            return dict(zip(paths, values, strict=False))  # A missing column has no values.

        return cls(
            source,
            index_by_path(_get_column(table, _PREDICTION_COLUMNS) or [""] * len(paths)),
            index_by_path(probabilities),
            labels=index_by_path(_get_column(table, _LABEL_COLUMNS)),
            groups=(
                _read_sibling_column(table_path, SPLITS_FILE, "group")
                or _read_sibling_column(table_path, GROUPS_FILE, "group")
                or index_by_path(table.get_column(group_columns[0]) if group_columns else [])
            ),
            checksums=_read_sibling_column(table_path, CHECKSUMS_FILE, "sha256"),
            leaked_paths=frozenset(_read_sibling_column(table_path, LEAKED_IMAGES_FILE, "path")),
        )

    def align_paths(self, reference: Self) -> Self:
        """Returns a copy with the paths of `reference`, which must have the same images."""
        new_paths = self._match_paths(reference)

        def replace_keys(values: Mapping[str, Value]) -> dict[str, Value]:
            return {new_paths[path]: value for path, value in values.items() if path in new_paths}

        return replace(
            self,
            predicted_labels=replace_keys(self.predicted_labels),
            probabilities=replace_keys(self.probabilities),
            labels=replace_keys(self.labels),
            groups=replace_keys(self.groups),
            checksums=replace_keys(self.checksums),
            leaked_paths=frozenset(new_paths[x] for x in self.leaked_paths if x in new_paths),
        )

    def to_model_predictions(
        self, labels: Mapping[str, str], groups: Mapping[str, str]
    ) -> ModelPredictions:
        """Returns the predictions for the paths in `labels`, with its spelling of the classes."""
        paths, true_classes = sorted(labels), set(labels.values())
        probabilities = self._complete_probabilities(true_classes)
        class_names = {
            normalize_name(name): name
            for name in (*next(iter(probabilities.values()), ()), *labels.values())
        }
        predicted_labels = {
            path: self.predicted_labels[path] or _get_top_class(probabilities.get(path, {}))
            for path in paths
        }
        if unknown := [
            f"{path}: {label or 'none'}"
            for path, label in predicted_labels.items()
            if normalize_name(label) not in class_names
        ]:
            raise UserError(
                f"{self.source} needs a prediction for each image, or a p_ column for each class. "
                f"Write the classes as {', '.join(sorted(true_classes))}:{format_list(unknown, 3)}"
            )
        task = MulticlassTask(tuple(sorted(class_names.values())))

        def attach_labels(logits: np.ndarray) -> LabeledPredictions:
            path_groups = [groups.get(path) or path for path in paths]
            return LabeledPredictions(
                Predictions(task, logits), [labels[path] for path in paths], path_groups
            )

        y_pred = task.encode_labels(
            [class_names[normalize_name(label)] for label in predicted_labels.values()]
        )
        hard_labels = attach_labels(np.eye(len(task.classes))[y_pred])
        if not probabilities:
            return ModelPredictions(hard_labels, None)
        rows = [
            {class_names[normalize_name(name)]: p for name, p in probabilities[path].items()}
            for path in paths
        ]
        matrix = np.maximum(
            [[row[name] for name in task.classes] for row in rows], _MIN_PROBABILITY
        )
        return ModelPredictions(hard_labels, attach_labels(np.log(matrix)))

    def _match_paths(self, reference: Self) -> dict[str, str]:
        """Maps each path to that of `reference`, ignoring directories and the file extension."""
        own_paths, reference_paths = self.predicted_labels, reference.predicted_labels
        matcher = FileMatcher([FileEntry(path, "", bytes) for path in reference_paths])
        matches = {
            path: matcher.find_files(path) or matcher.find_files(strip_image_suffix(path))
            for path in own_paths
        }
        new_paths = {path: files[0].path for path, files in matches.items() if len(files) == 1}
        matched_paths = set(new_paths.values())
        has_checksums = self.checksums and reference.checksums
        mismatches_by_cause = (
            [f"only in {self.source}: {x}" for x in own_paths if x not in new_paths],
            [f"only in {reference.source}: {x}" for x in reference_paths if x not in matched_paths],
            [
                f"different file contents: {new_path}"
                for path, new_path in new_paths.items()
                if has_checksums and self.checksums[path] != reference.checksums[new_path]
            ],
        )
        mismatches = [x for items in mismatches_by_cause for x in items[:_MAX_LISTED_MISMATCHES]]
        if mismatches or len(own_paths) != len(reference_paths):
            raise UserError(
                f"{reference.source} ({len(reference_paths):,} rows) and {self.source} "
                f"({len(own_paths):,}) were not evaluated on the same images. Train on the run's "
                f"{SPLITS_FILE}, and list only its test images:{format_list(mismatches)}"
            )
        return new_paths

    def _complete_probabilities(self, classes: set[str]) -> Mapping[str, Mapping[str, float]]:
        """Returns the probabilities if they cover `classes`, and an empty mapping otherwise.

        With two classes, one column is enough: the other is its complement.
        """
        given = set(map(normalize_name, next(iter(self.probabilities.values()), ())))
        missing = [name for name in classes if normalize_name(name) not in given]
        if (len(classes), len(given), len(missing)) == (2, 1, 1):
            return {
                path: {**row, missing[0]: 1 - sum(row.values())}
                for path, row in self.probabilities.items()
            }
        return {} if missing else self.probabilities


def _check_test_evaluated(run: RunDirectory) -> None:
    if not (run.exists() and run.is_finished()) or "test" in run.read_metrics():
        return
    if run.is_test_withheld():
        raise UserError(
            f"The test split of {run.path} has not been evaluated. Repeat its command with "
            f"train.evaluate_test=true, or pass {run.validation_path}."
        )
    logger.warning(f"{run.path} has no test split, so its validation predictions are used.")


def _read_sibling_column(table_path: Path, file_name: str, column: str) -> dict[str, str]:
    """Returns `column` by image path, from a file that this package writes beside `table_path`."""
    sibling_path = table_path.with_name(file_name)
    if table_path.name not in (PREDICTIONS_FILE, VALIDATION_FILE) or not sibling_path.is_file():
        return {}
    return {row["path"]: row[column] for row in read_csv(sibling_path)}


def _get_top_class(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__, default="")


def _get_column(table: CsvTable, column_names: tuple[str, ...]) -> list[str]:
    """Returns the cells of the first of `column_names` that `table` has, or an empty list."""
    columns = sorted(
        table.find_columns(column_names),
        key=lambda column: column_names.index(normalize_column_name(table.header[column])),
    )
    return list(map(unescape_cell, table.get_column(columns[0]))) if columns else []


def _parse_probabilities(table: CsvTable) -> list[dict[str, float]]:
    """Returns each row's probabilities by class, or an empty list without `p_` columns."""
    matches = map(_PROBABILITY_COLUMN.fullmatch, table.header)
    columns = {match[1]: column for column, match in enumerate(matches) if match}
    probabilities, row_errors = [], {}
    for index, row in enumerate(table.rows if columns else []):
        cells = {name: row[column] for name, column in columns.items()}
        try:
            probabilities.append({name: float(x.replace(",", ".")) for name, x in cells.items()})
            is_valid = all(0 <= probability <= 1 for probability in probabilities[-1].values())
        except ValueError:
            is_valid = False
        if not is_valid:
            row_errors[index] = ", ".join(cells.values())
    table.raise_row_errors(
        "each p_ column needs a probability from 0 to 1. Correct these rows", row_errors
    )
    return probabilities

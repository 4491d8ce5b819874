"""`biacnet predict`: streams the predictions for any number of files to a table."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from biacnet_jax.data.decoding.images import raise_if_unreadable
from biacnet_jax.data.input_images import find_input_images
from biacnet_jax.data.listing import FileEntry, create_file_entry
from biacnet_jax.errors import UserError, format_count
from biacnet_jax.inference.classifier import load
from biacnet_jax.inference.file_streams import ImageStream, check_output_suffix, stage_file
from biacnet_jax.inference.prediction_table import UNLABELED_HEADER_PREFIX, open_prediction_table
from biacnet_jax.inference.predictor import Predictor
from biacnet_jax.output_directories import check_replaceable, get_table_kind
from biacnet_jax.runtime import devices
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike

logger = logging.getLogger(__name__)


@with_default_logging
def predict(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    precision: str = "float32",
    flips: bool = False,
) -> int:
    """Writes a CSV table with each image's path, predicted class and calibrated probabilities.

    Args:
        model: A run directory or a model directory.
        images: One or more paths of image files or directories.
        out: The `.csv` file to write. By default the table goes to `sys.stdout`, which may be any
            text stream.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        flips: Whether to average the logits of each image and its three flips (test-time
            augmentation).

    Returns:
        The number of images in the table.

    Raises:
        UserError: If the model cannot be loaded, or if `out` exists and is not an unmodified output
            of `predict`. Also if files cannot be read, after the other rows have been written.
    """
    output_path = None if out is None else Path(out).expanduser()
    if output_path:
        _check_output_path(output_path)
    files = find_input_images(images)
    predict_files(load(model, precision, flips), files, output_path)
    return len(files)


def predict_files(
    predictor: Predictor, files: Sequence[FileEntry], output_path: Path | None = None
) -> None:
    """Writes the table of `predict` for any `Predictor`."""
    devices.log_device(predictor.precision)
    stream = ImageStream(predictor, files, "Predicting")
    staging = stage_file(output_path, get_table_kind(output_path)) if output_path else nullcontext()
    with staging as staged_path, open_prediction_table(staged_path, predictor.classes) as table:
        for predictions in predictor.stream_predictions(stream, len(files)):
            table.append_rows(stream.pop_paths(len(predictions)), predictions)
    if output_path:
        row_count = len(files) - len(stream.failures)
        logger.info(f"Wrote {format_count(row_count, 'prediction')} to {output_path}")
    raise_if_unreadable(stream.failures)


def _check_output_path(path: Path) -> None:
    check_output_suffix(path, ".csv")
    if path.exists():
        prefix = create_file_entry(path, "").read(len(UNLABELED_HEADER_PREFIX))
        if not UNLABELED_HEADER_PREFIX.startswith(prefix):
            raise UserError(f"{path} is not an output of `predict`. Pass --out with another file.")
    check_replaceable(path.parent, get_table_kind(path), [path.name])

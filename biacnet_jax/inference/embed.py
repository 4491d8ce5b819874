"""`biacnet embed`: streams the pooled features of any number of files to an `.npz` file."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from biacnet_jax.artifacts.model_directory import is_model_or_run
from biacnet_jax.data.decoding.images import raise_if_unreadable
from biacnet_jax.data.input_images import find_input_images
from biacnet_jax.errors import UserError, format_count
from biacnet_jax.inference.classifier import Classifier, load
from biacnet_jax.inference.file_streams import ImageStream, check_output_suffix, stage_file
from biacnet_jax.interop.pretrained import load_backbone_model
from biacnet_jax.models.weights import get_weight_shapes
from biacnet_jax.output_directories import STUDY, check_replaceable, get_embeddings_kind, is_marked
from biacnet_jax.runtime import devices
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, write_atomically

logger = logging.getLogger(__name__)


@with_default_logging
def embed(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike,
    precision: str = "float32",
    flips: bool = False,
    *,
    mean: Sequence[float] | str | None = None,
    std: Sequence[float] | str | None = None,
    image_size: int | None = None,
    backbone_args: Mapping[str, Any] | str | None = None,
) -> int:
    """Writes an `.npz` file with the arrays `paths`, of shape (N,), and `embeddings`, of (N, C).

    A model's embedding is the input of its classifier. A backbone's is the pooled feature that its
    own library computes, with that library's preprocessing.

    Args:
        model: A run directory, a model directory, or any other value of `model.backbone`.
        images: One or more paths of image files or directories.
        out: The `.npz` file to write.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        flips: Whether to average the embeddings of each image and its three flips.
        mean: A backbone's normalization mean for each RGB channel, in [0, 1]. It needs `std`.
        std: Its standard deviation. By default, both are the checkpoint's, or else assumed.
        image_size: A backbone's input size in pixels. By default, that of its checkpoint.
        backbone_args: A backbone's `model.backbone_args`.

    Returns:
        The number of images in the file.

    Raises:
        UserError: If `model` cannot be loaded, or if `out` exists and is not an unmodified output
            of `embed`. Also if files cannot be read, after the other rows have been written.
    """
    output_path = Path(out).expanduser()
    kind = get_embeddings_kind(output_path)
    check_output_suffix(output_path, ".npz")
    check_replaceable(output_path.parent, kind, [output_path.name])
    files = find_input_images(images)
    options = {"mean": mean, "std": std, "image_size": image_size, "backbone_args": backbone_args}
    classifier = _load_embedder(model, precision, flips, options)
    devices.log_device(classifier.precision)
    stream = ImageStream(classifier, files, "Embedding")
    with stage_file(output_path, kind) as staged_path:
        batches = classifier.compute_embeddings(stream, len(files))
        row_count = _write_embeddings(staged_path, batches, stream)
    logger.info(f"Wrote {format_count(row_count, 'embedding')} to {output_path}")
    raise_if_unreadable(stream.failures)
    return row_count


def _load_embedder(
    source: PathLike, precision: str, flips: bool, backbone_options: Mapping[str, Any]
) -> Classifier:
    path = Path(source).expanduser()
    if is_marked(path, STUDY):
        raise UserError(
            f"{path} is a study, and each of its runs has a feature space of its own. "
            "Pass one of its run directories."
        )
    if not is_model_or_run(path):
        metadata, weights = load_backbone_model(str(source), **backbone_options)
        # A backbone may have no classifier. Embeddings never read it, but the module has one.
        shapes = get_weight_shapes(metadata.architecture)
        zeros = {x: np.zeros(shapes[x], np.float32) for x in shapes if x.startswith("classifier.")}
        logger.info(f"Input: {metadata.preprocessing.describe_resizing()}")
        return Classifier(metadata, zeros | weights, precision, flips)
    if any(value is not None for value in backbone_options.values()):
        raise UserError(
            f"{path} is a model, which fixes its architecture and its preprocessing. "
            "Omit --image-size and --backbone-args, and --mean and --std."
        )
    return load(path, precision, flips)


def _write_embeddings(path: Path, batches: Iterable[np.ndarray], stream: ImageStream) -> int:
    """Returns the row count. The array's header needs it, so the rows are first spooled to disk."""
    paths: list[str] = []
    with write_atomically(path) as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        for batch in batches:
            paths += stream.pop_paths(len(batch))
            spool.write(batch.astype(np.float32).tobytes())
        spool.flush()
        embeddings = np.memmap(spool, np.float32, "r").reshape(len(paths), -1)
        np.savez(file, paths=np.array(paths), embeddings=embeddings)
    return len(paths)

"""`biacnet explain`: writes heatmaps for image files, and evaluates the heatmaps."""

import logging
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from biacnet_jax.config import DataConfig, ExplainConfig
from biacnet_jax.data.decoding.images import (
    UnreadableImageError,
    raise_if_unreadable,
    read_images_in_parallel,
)
from biacnet_jax.data.examples import Example
from biacnet_jax.data.input_images import find_input_images
from biacnet_jax.data.sources.masks import remove_masks
from biacnet_jax.errors import UserError, format_count
from biacnet_jax.explainability.masks import match_masks
from biacnet_jax.explainability.methods import SaliencyMethod
from biacnet_jax.inference.classifier import load
from biacnet_jax.inference.evaluation_data import group_external_examples, load_test_data
from biacnet_jax.inference.explanation_writer import ExplanationWriter
from biacnet_jax.inference.predictor import Predictor
from biacnet_jax.runtime import devices
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, check_directory_empty

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 64
_DEFAULT_DELETION_COUNT = 16


@with_default_logging
def explain(
    model: PathLike,
    images: PathLike | Iterable[PathLike] | None,
    out: PathLike,
    masks: PathLike | None = None,
    precision: str = "float32",
    *,
    layer: str = "auto",
    method: str = "auto",
    target: str | None = None,
    percentile: float = ExplainConfig.percentile,
    deletion: int | None = None,
) -> dict[str, Any]:
    """Writes a figure and a raw map for each image, and the saliency metrics of all images.

    Args:
        model: A run directory or a model directory.
        images: One or more paths of image files or directories, or None for the run's test split.
        out: A new or empty directory.
        masks: A directory or zip archive of lesion masks, for the localization metrics.
        precision: `float32`, `bfloat16`, or `auto` for the faster of them on this device.
        layer: `attention`, `fused`, `global`, `local`, `backbone`, or `auto` for the model's
            default.
        method: `gradcam`, `gradcam++`, or `auto` for the model's default.
        target: The name of the class to explain. By default, each image's predicted class.
        percentile: The percentile of a heatmap at which its region of interest starts.
        deletion: The number of images for the deletion curves. By default 16, or 0 with `masks`.

    Returns:
        The content of `summary.json`.

    Raises:
        UserError: If the model cannot be loaded or does not support `layer`, `method` or `target`,
            if `out` is not empty, or if the masks cannot be matched to the images. Also if files
            cannot be read, after the results of the others have been written.
    """
    settings: dict[str, Any] = {"layer": layer, "method": method, "percentile": percentile}
    config = ExplainConfig(**settings)
    output_directory = check_directory_empty(Path(out).expanduser())
    if deletion is None:
        deletion = 0 if masks else _DEFAULT_DELETION_COUNT
    if deletion < 0:
        raise UserError(f"--deletion={deletion} is negative. Pass a number of images, or 0.")
    classifier = load(model, precision)
    saliency_method = SaliencyMethod.from_config(config, classifier.description.architecture)
    classifier.get_target_index(target)  # Rejects an unknown class before the images are read.
    devices.log_device(classifier.precision)
    logger.debug(f"Saliency method: {saliency_method}")

    if images:
        examples = _find_examples(classifier, images, output_directory)
    else:
        examples = _load_test_examples(classifier, output_directory)
    files = [example.file for example in examples]
    mask_files = match_masks(files, Path(masks).expanduser()) if masks else {}
    deletion_paths = _sample_paths(examples, deletion)
    writer = ExplanationWriter(classifier, output_directory, examples, mask_files, deletion_paths)

    failures: list[UnreadableImageError] = []
    results = read_images_in_parallel(writer.read_input, files, failures, "Explaining")
    while inputs := [result for _, result in islice(results, _CHUNK_SIZE)]:
        pixels = [x.preview.pixels for x in inputs]
        original_sizes = [x.preview.original_size for x in inputs]
        explanations = classifier.explain_pixels(pixels, original_sizes, config, target, len(files))
        writer.write_chunk(inputs, explanations)
    if len(failures) == len(files):
        raise_if_unreadable(failures)
    summary = writer.write_summary(saliency_method, config.percentile)
    raise_if_unreadable(failures, f". The results of the others are in {output_directory}")
    return summary


def _find_examples(
    predictor: Predictor, images: PathLike | Iterable[PathLike], output_directory: Path
) -> list[Example]:
    """Returns each image once, with the group that the confidence intervals resample."""
    found = remove_masks(find_input_images(images, output_directory))
    files = {os.path.abspath(file.path): file for file in found}.values()  # noqa: PTH100
    examples = []
    for file in files:
        # The label only keeps the inference of groups from mistaking a class for a patient.
        label = next((name for name in predictor.classes if name in file.path.split("/")), "")
        examples.append(Example(file, label, file.path))
    return group_external_examples(examples, DataConfig(), predictor.runs)[0]


def _load_test_examples(predictor: Predictor, output_directory: Path) -> list[Example]:
    if not (run := predictor.run):
        raise UserError(
            f"The model {predictor.name} has no run directory of its own, so it has no test split. "
            "Pass the images to explain."
        )
    run.read_config().data.check_output_outside_data(output_directory)
    examples = load_test_data(run).examples
    logger.info(f"Explaining the test set: {format_count(len(examples), 'image')}")
    return examples


def _sample_paths(examples: Sequence[Example], sample_size: int) -> set[str]:
    indices = np.random.default_rng(0).permutation(len(examples))[:sample_size]
    return {examples[index].path for index in indices.tolist()}

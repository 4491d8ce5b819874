"""Times the metrics, their intervals and the page, on simulated predictions."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from biacnet_jax import ModelConfig
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.reporting.context import ReportContext
from biacnet_jax.reporting.page import write_report
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.evaluation import compute_split_metrics
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.predictions import Calibration, Predictions


def time_report(image_count: int, class_count: int, output_directory: Path) -> tuple[float, float]:
    """Returns the seconds for the metrics, and for the page with its figures."""
    rng, classes = np.random.default_rng(0), tuple(f"class {x}" for x in range(class_count))
    groups = rng.integers(image_count, size=image_count)
    y_true = groups % class_count
    logits = 2.5 * np.eye(class_count)[y_true] + rng.normal(size=(image_count, class_count))
    predictions = Predictions(MulticlassTask(classes), logits, calibration=Calibration(0.5))
    labeled = LabeledPredictions(predictions, [classes[x] for x in y_true], list(map(str, groups)))
    metadata = ModelMetadata(
        classes, ModelConfig().resolve_defaults(), Preprocessing(224), "nothing"
    )

    start = time.perf_counter()
    metrics = compute_split_metrics("test", labeled, unseen := [True] * image_count)
    metrics_end = time.perf_counter()
    write_report(
        output_directory,
        ReportContext("Simulated", "no data", metadata, None),
        metrics,
        labeled,
        unseen,
    )
    return metrics_end - start, time.perf_counter() - metrics_end


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--out", type=Path, help="keep the pages here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for count in (2, 7, 40):
            times = time_report(options.images, count, Path(options.out or directory, str(count)))
            print("{} classes: metrics {:.1f} s, page {:.1f} s".format(count, *times))

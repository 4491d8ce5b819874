"""Describes the calibration, the evaluated images and the statistics of a report."""

from collections.abc import Iterator, Sequence

from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.errors import format_count
from biacnet_jax.metrics.calibration import CALIBRATION_BIN_COUNT
from biacnet_jax.metrics.confidence_intervals import RESAMPLE_COUNT
from biacnet_jax.reporting.context import ReportContext, ReportedSplit
from biacnet_jax.reporting.methods_section.formatting import join_phrases

_LEAKAGE = "duplicated, or shared a patient, lesion or video with, images used to develop the model"


def describe_evaluation(
    context: ReportContext, split: ReportedSplit, records: Sequence[SplitRecord]
) -> Iterator[str]:
    """Yields the sentences on the evaluation. `records` are the run's, or empty without a run."""
    is_grouped = split.metrics["groups"] < split.metrics["n"]
    yield from _describe_calibration(context.metadata, records)
    yield from _describe_evaluated_images(context, split, is_grouped)
    if context.flips:
        yield (
            "Test-time augmentation averaged the logits of each image and of its horizontal, "
            "vertical and combined flips."
        )
    yield (
        "Metrics were computed per image and, from the mean probabilities, per single-label group."
        if split.metrics.get("by_group", {}).get("n")
        else "Metrics were computed per image."
    )
    yield (
        "The area under the receiver operating characteristic curve (AUROC) and average precision "
        "were computed one-vs-rest and macro-averaged. Expected calibration error was computed in "
        f"{CALIBRATION_BIN_COUNT} equal-width bins, for the predicted class and for each class "
        "against the rest."
    )
    yield from _describe_confidence_intervals(is_grouped)


def _describe_calibration(metadata: ModelMetadata, records: Sequence[SplitRecord]) -> Iterator[str]:
    calibration = metadata.calibration
    temperature = f"a temperature of {calibration.temperature:.2f}"
    if not calibration.offsets:
        yield (
            "No post hoc calibration was applied."
            if calibration.temperature == 1
            else f"Probabilities were calibrated by temperature scaling, with {temperature} fitted "
            "on the validation set."
        )
        return
    yield (
        f"Probabilities were calibrated by bias-corrected temperature scaling ({temperature} and "
        "one offset per class) to the class prevalence of the combined training and validation "
        "sets. The parameters were fitted on the validation set by maximum a posteriori "
        "estimation, with smoothed targets and Gaussian priors centered on the analytic correction "
        "for the class prior of training."
    )
    validation_classes = {record.label for record in records if record.split == "val"}
    if records and (absent := [x for x in metadata.classes if x not in validation_classes]):
        yield (
            f"The validation set had no image of {join_phrases(absent)}; absent classes received "
            "only the prior correction."
        )
    yield "The predicted class was the one with the largest logit, before calibration."


def _describe_evaluated_images(
    context: ReportContext, split: ReportedSplit, is_grouped: bool
) -> Iterator[str]:
    sample = format_count(split.metrics["n"], "image")
    if is_grouped:
        sample += f" in {format_count(split.metrics['groups'], 'group')}"
    text = f"The model was evaluated on {context.split_description} ({sample})"
    if context.precision != "float32":
        text += f" in {context.precision} mixed precision"
    if split.has_excluded_images:
        text += f", after excluding {format_count(split.leaked_count, 'image')} that {_LEAKAGE}"
    yield f"{text}."
    if split.leaked_count and not split.has_excluded_images:
        yield f"All of these images {_LEAKAGE}, so the estimates are optimistically biased."
    if split.is_validation:
        yield (
            "These images had also been used for model selection and calibration, so they were "
            "not an independent test set."
        )
    if context.run is None:
        yield "Overlap between these images and the training data could not be assessed."


def _describe_confidence_intervals(is_grouped: bool) -> Iterator[str]:
    bootstrap, unit, pseudo_unit = (
        ("cluster Bayesian bootstrap", "groups", "pseudo-cluster")
        if is_grouped
        else ("Bayesian bootstrap", "images", "pseudo-observation")
    )
    yield (
        f"The 95% confidence intervals were percentile intervals from a {bootstrap} over {unit} "
        f"({RESAMPLE_COUNT:,} resamples). Each resample was augmented with one {pseudo_unit}, "
        "misclassified for the lower bound and correctly classified for the upper bound; for a "
        "proportion of independent images, this yields the Clopper–Pearson interval up to Monte "
        "Carlo error. Intervals of average precision were widened for small-sample bias, and those "
        "of class-averaged metrics for small-sample bias and variance. The intervals did not "
        "include variation between training runs."
    )

"""Detects shortcuts: acquisition features from which a linear probe predicts the label."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.special import entr

from biacnet_jax.data.audit.linear_probe import (
    FOLD_COUNT,
    Indices,
    assign_folds,
    compute_balanced_accuracy_and_z_score,
    encode_features,
    predict_out_of_fold,
)
from biacnet_jax.data.audit.shortcut_features import ShortcutFeatures, extract_features
from biacnet_jax.data.examples import Example

_TITLES = {"size": "Image size", "format": "File format", "border": "Image border"}
_MAX_IMAGE_COUNT = 20_000
# High, since there are many tests, and the folds' training sets overlap, which adds variance.
_MIN_Z_SCORE = 4
# A z-score cannot exceed the square root of the group count.
_MIN_GROUP_COUNT = 20
# A weak signal closes less than this fraction of the gap from the baseline to a perfect score.
_MAX_WEAK_GAIN = 0.1
_MIN_CLASS_BALANCED_ACCURACY = 0.7
_MAX_CUE_COUNT, _MIN_CUE_RANGE = 5, 0.2


class ProbeMetrics(TypedDict):
    accuracy: float
    balanced_accuracy: float


class SourceResult(ProbeMetrics):
    title: str
    verdict: str
    """`[weakly] predicts the label`, `no clear signal` or `same in all images`."""
    is_shortcut: bool
    classes: dict[str, float]
    """The one-vs-rest balanced accuracy of each class that the source identifies."""
    cues: dict[str, dict[str, float]]
    """For the values that depend most on the class: their frequency in each class."""


class ShortcutAudit(TypedDict):
    """The `shortcuts` entry of `check.json`. Its keys are part of that format."""

    scope: str
    images: int
    skipped_classes: list[str]
    not_examined: str | None
    """Why `baseline` is None and `sources` is empty."""
    baseline: ProbeMetrics | None
    sources: dict[str, SourceResult]


def audit_training_data(examples: Sequence[Example], image_metadata: np.ndarray) -> ShortcutAudit:
    """Audits all but the test split, so that the result may guide tuning."""
    rows = [row for row, example in enumerate(examples) if example.split != "test"]
    return audit_shortcuts(
        [examples[row] for row in rows], image_metadata[rows], "training and validation images"
    )


def audit_shortcuts(
    examples: Sequence[Example], image_metadata: np.ndarray, scope: str
) -> ShortcutAudit:
    """Runs the linear probe on each source of features.

    `image_metadata` has one row per example. `scope` names the examples, as a plural noun.
    """
    rng = np.random.RandomState(0)
    sample = sorted(rng.permutation(len(examples))[:_MAX_IMAGE_COUNT].tolist())
    label_group_pairs = {(examples[row].label, examples[row].group) for row in sample}
    group_counts = Counter(label for label, _ in label_group_pairs)
    skipped = {x.label for x in examples if group_counts[x.label] < FOLD_COUNT}
    rows = [row for row in sample if examples[row].label not in skipped]
    classes, labels = np.unique([examples[row].label for row in rows], return_inverse=True)
    group_names, groups = np.unique([examples[row].group for row in rows], return_inverse=True)
    audit = ShortcutAudit(
        scope=scope,
        images=len(rows),
        skipped_classes=sorted(skipped),
        not_examined=None,
        baseline=None,
        sources={},
    )
    if len(classes) < 2 or len(group_names) < _MIN_GROUP_COUNT:
        audit["not_examined"] = (
            f"the {scope} need {_MIN_GROUP_COUNT} groups, and two classes of {FOLD_COUNT} groups"
        )
        return audit
    baseline = ProbeMetrics(
        accuracy=float(np.bincount(labels).max() / len(labels)), balanced_accuracy=1 / len(classes)
    )
    folds = assign_folds(labels, groups, rng)
    audit["baseline"] = baseline
    for name, features in extract_features(image_metadata[rows]).items():
        audit["sources"][name] = _audit_source(
            _TITLES[name], features, classes.tolist(), labels, groups, folds, baseline
        )
    return audit


def _audit_source(
    title: str,
    features: ShortcutFeatures,
    classes: Sequence[str],
    labels: Indices,
    groups: Indices,
    folds: Indices,
    baseline: ProbeMetrics,
) -> SourceResult:
    result = SourceResult(
        title=title,
        verdict="same in all images",
        is_shortcut=False,
        accuracy=baseline["accuracy"],
        balanced_accuracy=baseline["balanced_accuracy"],
        classes={},
        cues={},
    )
    inputs = encode_features(features)
    if not inputs.size:
        return result
    # Each metric gets the decision rule that maximizes it.
    scores = predict_out_of_fold(inputs, labels, folds, balanced=False)
    result["accuracy"] = float(np.mean(scores.argmax(1) == labels))
    scores = predict_out_of_fold(inputs, labels, folds, balanced=True)
    result["balanced_accuracy"], z_score = compute_balanced_accuracy_and_z_score(
        labels, scores.argmax(1), groups
    )
    for index, name in enumerate(classes):
        is_above_prior = scores[:, index] > 1 / len(classes)
        one_vs_rest, class_z_score = compute_balanced_accuracy_and_z_score(
            labels == index, is_above_prior, groups
        )
        if class_z_score >= _MIN_Z_SCORE and one_vs_rest >= _MIN_CLASS_BALANCED_ACCURACY:
            result["classes"][name] = one_vs_rest
    result["classes"] = _sort_descending(result["classes"])
    if result["classes"] or z_score >= _MIN_Z_SCORE:
        baseline_accuracy = baseline["balanced_accuracy"]
        gain = (result["balanced_accuracy"] - baseline_accuracy) / (1 - baseline_accuracy)
        is_weak = gain < _MAX_WEAK_GAIN and not result["classes"]
        result["verdict"], result["is_shortcut"] = "weakly " * is_weak + "predicts the label", True
        result["cues"] = _find_cues(features, classes, labels)
    else:
        result["verdict"] = "no clear signal"
    return result


def _sort_descending(values: dict[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda item: -item[1]))


def _find_cues(
    features: ShortcutFeatures, classes: Sequence[str], labels: Indices
) -> dict[str, dict[str, float]]:
    """Returns the categories of highest mutual information with the class, each only once."""
    candidates = []
    for template, column in features.categorical.items():
        values, codes = np.unique(column, return_inverse=True)
        counts = np.zeros((len(values), len(classes)), np.float32)
        np.add.at(counts, (codes, labels), 1)
        frequencies = counts / np.bincount(labels)
        for index in np.flatnonzero(np.ptp(frequencies, axis=1) >= _MIN_CUE_RANGE):
            outcomes = np.stack([frequencies[index], 1 - frequencies[index]])
            information = entr(outcomes.mean(1)).sum() - entr(outcomes).sum(0).mean()
            by_class = dict(zip(classes, frequencies[index].tolist(), strict=True))
            candidates.append((information, values[index], template, by_class))
    cues: dict[str, tuple[str, dict[str, float]]] = {}
    for _, value, template, by_class in sorted(candidates, key=lambda x: -x[0]):
        cues.setdefault(value, (template.format(value), _sort_descending(by_class)))
    return dict(list(cues.values())[:_MAX_CUE_COUNT])

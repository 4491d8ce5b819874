"""Compares the calibration with simpler ones: on simulated logits, or on a run's validation split.

Every figure is a cross-entropy on images that the fit did not see. No test split is read.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from biacnet_jax.artifacts.model_directory import read_metadata
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config
from biacnet_jax.config.resolved import ResolvedConfig, resolve_config
from biacnet_jax.tasks import MulticlassTask
from biacnet_jax.tasks.labeled_predictions import LabeledPredictions
from biacnet_jax.tasks.multiclass import compute_training_prior
from biacnet_jax.tasks.predictions import Calibration, Predictions
from biacnet_jax.utils.csv_files import read_csv

ISIC = (4694, 779, 769, 360, 229, 99, 81)
# The class counts of training and of validation.
SCENARIOS = {
    "ISIC's classes, 1,000": (ISIC, (670, 111, 110, 51, 33, 14, 11)),
    "ISIC's classes, 100": (ISIC, (67, 11, 11, 5, 3, 2, 1)),
    "ISIC's classes, 30, two absent": (ISIC, (21, 3, 3, 2, 1, 0, 0)),
    "3% positives, 50 + 50": ((9700, 300), (50, 50)),
    "26% positives, 8 + 8": ((3700, 1300), (8, 8)),
    "8 equal classes, 400": ((350,) * 8, (50,) * 8),
}
METHODS = ("Raw", "Temperature", "Prior correction", "Unregularized", "Ours")


def fit_methods(
    labeled: LabeledPredictions, train_counts: np.ndarray, config: ResolvedConfig
) -> list[Calibration]:
    """One calibration for each of `METHODS`."""

    def to_calibration(parameters: np.ndarray) -> Calibration:
        return Calibration(np.exp(parameters[0]), tuple(parameters[1:]))

    def fit_by_likelihood(offset_count: int) -> Calibration:
        result = minimize(
            lambda x: compute_losses(labeled, to_calibration(x)).mean(),
            np.zeros(1 + offset_count),
            bounds=[np.log((0.1, 10)), *[(None, None)] * offset_count],
        )
        return to_calibration(result.x)

    correction = np.log(train_counts / compute_training_prior(train_counts, config))
    return [
        Calibration(),
        fit_by_likelihood(0),
        Calibration(offsets=tuple(correction)),
        fit_by_likelihood(len(train_counts)),
        labeled.task.fit_calibration(
            labeled, np.repeat(np.arange(len(train_counts)), train_counts), config
        ),
    ]


def compute_losses(labeled: LabeledPredictions, calibration: Calibration) -> np.ndarray:
    predictions = labeled.apply_calibration(calibration).predictions
    return -predictions.log_probabilities[np.arange(len(labeled)), labeled.y_true]


def simulate_excess_loss(
    rng: np.random.Generator, train_counts: np.ndarray, validation_counts: Sequence[int]
) -> list[float]:
    """Each method's KL divergence from the true posterior, for one random network."""
    class_count, prevalence = len(train_counts), train_counts / train_counts.sum()
    classes, power = tuple(map(str, range(class_count))), rng.choice([0.5, 1])
    separation, scale = rng.uniform(1.5, 3), np.exp(rng.uniform(-0.4, 0.9))
    # A network that overfits takes on only a part of the sampler's prior shift.
    bias = -power * rng.uniform(0.3, 1.1) * np.log(prevalence)
    bias += rng.normal(0, 0.3, class_count)

    def sample_predictions(labels: np.ndarray) -> tuple[LabeledPredictions, np.ndarray]:
        features = rng.normal(separation * np.eye(class_count)[labels])
        posterior = log_softmax(separation * features + np.log(prevalence), 1)
        predictions = Predictions(MulticlassTask(classes), scale * (posterior + bias))
        names, groups = list(map(str, labels)), list(map(str, range(len(labels))))
        return LabeledPredictions(predictions, names, groups), posterior

    validation, _ = sample_predictions(np.repeat(np.arange(class_count), validation_counts))
    held_out, posterior = sample_predictions(rng.choice(class_count, 2000, p=prevalence))
    config = resolve_config(Config().override({"train.balance": power}))
    methods = fit_methods(validation, train_counts, config)
    estimates = (held_out.apply_calibration(x).predictions.log_probabilities for x in methods)
    return [(np.exp(posterior) * (posterior - x)).sum(1).mean() for x in estimates]


def cross_validate(run: RunDirectory, trial_count: int) -> Iterator[tuple[str, np.ndarray]]:
    """Fits on random groups of the validation split, and evaluates on the remaining ones."""
    metadata, records = read_metadata(run.model_directory), run.read_split_records()
    config = run.read_resolved_config()
    classes, calibration = metadata.classes, metadata.calibration
    rows, group_by_path = read_csv(run.validation_path), {x.path: x.group for x in records}
    probabilities = np.array([[float(row[f"p_{x}"]) for x in classes] for row in rows])
    logits = np.log(np.maximum(probabilities, 5e-9)) - (calibration.offsets or 0)
    predictions = Predictions(MulticlassTask(classes), calibration.temperature * logits)
    labeled = LabeledPredictions(
        predictions, [x["label"] for x in rows], [group_by_path[x["path"]] for x in rows]
    )
    train_counts = np.bincount([classes.index(x.label) for x in records if x.split == "train"])
    rng = np.random.default_rng(0)
    for fraction in (0.8, 0.1, 0.03):
        losses = []
        for _ in range(trial_count):
            ranks = rng.permutation(labeled.group_count)[labeled.group_indices]
            is_fitted = ranks < fraction * labeled.group_count
            methods = fit_methods(labeled.select_rows(is_fitted), train_counts, config)
            losses.append(
                [compute_losses(labeled.select_rows(~is_fitted), x).mean() for x in methods]
            )
        yield f"{fraction:.0%} of the groups", np.mean(losses, 0)


def simulate_scenarios(trial_count: int) -> Iterator[tuple[str, np.ndarray]]:
    for name, (train_counts, validation_counts) in SCENARIOS.items():
        arguments = np.random.default_rng(1), np.array(train_counts), validation_counts
        yield name, np.mean([simulate_excess_loss(*arguments) for _ in range(trial_count)], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", help="a finished run; without it, simulates")
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    if options.run:
        results = cross_validate(RunDirectory(options.run), options.trials)
    else:
        results = simulate_scenarios(options.trials)
    print("Validation", *METHODS, sep=" | ")
    for name, losses in results:
        print(name, *(f"{loss:.3f}" for loss in losses), sep=" | ")


if __name__ == "__main__":
    main()

"""Measures how much the streams of a trained run exchange, and the gradients of that exchange."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.models.weights import Weights, build_model
from biacnet_jax.training.dataset import SplitDataset
from biacnet_jax.training.gradients import compute_loss_and_gradients
from biacnet_jax.training.optimizer import HEAD

BATCH_SIZE, BATCH_COUNT = 32, 16


def print_communication(run: RunDirectory) -> None:
    config, classifier = run.read_config(), biacnet.load(run.path)
    metadata, weights = classifier.description, classifier.weights
    data = SplitDataset.from_config(config.data, config.model.image_size)
    data = data.apply_records(run.read_split_records())
    data = data.apply_intensity_ranges(metadata.preprocessing.intensity_ranges)
    ablated_architecture = replace(metadata.architecture, communication=False)

    @jax.jit
    def compute_relative_change(weights: Weights, images: jax.Array) -> jax.Array:
        """Returns the norm of what each stream receives over all steps, relative to its own."""
        full = build_model(metadata.architecture, weights).feature_maps(images)
        ablated = build_model(ablated_architecture, weights).feature_maps(images)
        pairs = (
            (full.global_stream, ablated.global_stream),
            (full.local_stream, ablated.local_stream),
        )
        return jnp.array([jnp.linalg.norm(x - base) / jnp.linalg.norm(base) for x, base in pairs])

    compute_gradients = jax.jit(partial(compute_loss_and_gradients, metadata, groups=[HEAD]))
    batches = np.random.default_rng(0).choice(data.get_indices("train"), (BATCH_COUNT, BATCH_SIZE))
    one_hot = np.eye(len(classifier.classes), dtype=np.float32)
    changes, gradients = [], []
    for indices in batches:
        images = metadata.preprocessing.normalise(jnp.asarray(data.cache.eval_images[indices]))
        targets = one_hot[data.targets[indices]] / BATCH_SIZE
        changes.append(compute_relative_change(weights, images))
        gradients.append(compute_gradients(weights, images, targets, jax.random.key(0))[1])

    print(f"{run.path}, on {BATCH_COUNT} batches of training images")
    print("Received, relative norm: global {:.2%}, local {:.2%}".format(*np.mean(changes, 0)))
    for name in ("alpha", "beta"):
        if (key := f"communication.{name}") in weights:
            values = np.array([x[key] for x in gradients])
            print(f"{name} = {weights[key]:.4f}; gradient {values.mean():.1e} ± {values.std():.1e}")
    for key in ("communication.phi.output.kernel", "local_stream.pointwise.kernel"):
        print(f"Gradient norm of {key}: {np.mean([np.linalg.norm(x[key]) for x in gradients]):.1e}")

    y_pred = data.predict_split(classifier, "val").y_pred
    ablated = biacnet.Classifier(replace(metadata, architecture=ablated_architecture), weights)
    count = np.count_nonzero(data.predict_split(ablated, "val").y_pred != y_pred)
    print(f"Validation predictions that change without communication: {count} of {len(y_pred):,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    biacnet.configure_runtime()
    for path in parser.parse_args().runs:
        print_communication(RunDirectory(path))

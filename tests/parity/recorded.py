"""Measures the errors against outputs that the reference implementation computed in float64.

`python -m tests.parity.recorded` prints them. The weights and inputs come from `seeded.py`.
"""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from einops import rearrange
from PIL import Image

from biacnet_jax import Classifier, Config, ModelConfig
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.augment.mixing import create_identity_mixup
from biacnet_jax.data.batches import Batch
from biacnet_jax.data.preprocessing import Preprocessing
from biacnet_jax.explainability.gradcam import compute_grad_cam
from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.weights import build_model, get_weight_shapes, is_batch_statistic
from biacnet_jax.runtime import devices
from biacnet_jax.training.schedule import Schedule
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.train_step import train_step
from tests.helpers import make_model_metadata
from tests.parity import seeded
from weights_conversion import from_torch, to_torch

RECORDINGS_DIRECTORY = Path(__file__).parent
LABELS = np.array([1, 5], np.int32)
PNG_SHAPES = [(450, 600), (1072, 1920), (150, 200)]
CASES = {
    "vit_b_16.paper": ModelConfig(variant="paper", num_classes=8),
    "vit_b_16": ModelConfig(variant="released", num_classes=8),
    "resnet101": ModelConfig(variant="released", num_classes=7, backbone="resnet101"),
}
# By the keys of the recordings. A limit is absolute for logits and losses, relative for gradient
# norms, and otherwise relative to the largest value.
LIMITS = {
    "logits": 1e-5,
    "features": 1e-4,
    "global_stream": 1e-4,
    "local_stream": 1e-4,
    "fused": 1e-4,
    "gradcam": 1e-4,
    "gradcam_pp": 1e-4,
    "loss": 1e-5,
    "grad_norms": 1e-3,
    "grad_heads": 1e-3,
    "picture_logits": 1e-5,
    "adamw_losses": 1e-3,
    "bn1_running_var_after": 1e-4,
}
TRAINING_QUANTITIES = ("adamw_losses", "bn1_running_var_after")
_UNUSED_PREFIXES = ("backbone.heads.", "backbone.fc.")


def list_quantities(case):
    with np.load(RECORDINGS_DIRECTORY / f"{case}.npz") as recorded:
        return [name for name in LIMITS if name in recorded]


def read_reference_shapes(case):
    """Returns the shapes of the reference state dict, without its unused ImageNet classifier."""
    path = RECORDINGS_DIRECTORY / f"{case.removesuffix('.paper')}.layout.json"
    shapes = json.loads(path.read_text())
    return {key: shape for key, shape in shapes.items() if not key.startswith(_UNUSED_PREFIXES)}


def compute_errors(case, training):
    """Returns the errors of the `TRAINING_QUANTITIES` if `training` is set, or else of the rest."""
    config = CASES[case].resolve_defaults()
    recorded = dict(np.load(RECORDINGS_DIRECTORY / f"{case}.npz"))
    names = [name for name in list_quantities(case) if (name in TRAINING_QUANTITIES) == training]
    if not names:
        return {}
    weights = from_torch(
        seeded.make_state_dict(read_reference_shapes(case)),
        get_weight_shapes(config),
        get_key_mapping(config),
        "reference",
    )
    images = rearrange(seeded.make_inputs(2), "B C H W -> B H W C")
    inputs = (config, weights, images, np.arange(1, config.num_classes + 1, dtype=np.float32))

    scales = {name: abs(recorded[name]).max() for name in names}
    scales |= dict.fromkeys(("logits", "loss", "picture_logits", "adamw_losses"), 1)
    if training:
        actual = _run_training_steps(*inputs)
    else:
        actual, gradients = _compute_outputs_and_gradients(*inputs)
        assert sorted(recorded["grad_names"]) == sorted(gradients)
        gradients = [gradients[name] for name in recorded["grad_names"]]
        actual["grad_norms"] = [np.linalg.norm(gradient.astype(float)) for gradient in gradients]
        actual["grad_heads"] = [np.resize(gradient, 4) for gradient in gradients]
        scales["grad_norms"] = recorded["grad_norms"]
        scales["grad_heads"] = np.array([[np.abs(gradient).max()] for gradient in gradients])
        if "picture_logits" in names:
            actual["picture_logits"] = _predict_png_files(config, weights)
    assert all(np.shape(actual[name]) == recorded[name].shape for name in names)
    return {name: np.max(abs(actual[name] - recorded[name]) / scales[name]) for name in names}


def _compute_outputs_and_gradients(config, weights, images, class_weights):
    task = make_model_metadata(config).task

    def compute_loss(parameters, weights):
        model = build_model(config, weights | parameters, select_compute_options(config, "float32"))
        maps = model.feature_maps(images)
        logits = model.forward_head(maps.fused)
        targets = task.compute_loss_targets(LABELS, class_weights, create_identity_mixup(2))
        loss = task.compute_loss(logits, targets)
        outputs = {name: x[..., ::32].transpose(0, 3, 1, 2) for name, x in maps._asdict().items()}
        outputs["gradcam"] = compute_grad_cam(model, maps)
        outputs["gradcam_pp"] = compute_grad_cam(model, maps, method="gradcam++")
        return loss, outputs | {"logits": logits, "loss": loss}

    parameters = {name: value for name, value in weights.items() if not is_batch_statistic(name)}
    gradients, outputs = jax.device_get(
        jax.jit(jax.grad(compute_loss, has_aux=True))(parameters, weights)
    )
    return outputs, to_torch(gradients, get_key_mapping(config), "reference")


def _predict_png_files(config, weights):
    with tempfile.TemporaryDirectory() as directory:
        for index, shape in enumerate(PNG_SHAPES):
            image = Image.fromarray(seeded.make_image(index, *shape))
            image.save(Path(directory, f"{index}.png"), compress_level=0)
        return Classifier(make_model_metadata(config), weights).predict(directory).logits


def _run_training_steps(config, weights, images, class_weights):
    """Takes four steps with the step function of `biacnet train`."""
    settings = {
        "augment.enabled": False,
        "train.learning_rate": 1e-5,
        "train.weight_decay": 0.05,
        "train.weight_decay_on": "all",
        "train.schedule": "step",
        "train.warmup": 0,
        "train.layer_decay": 1,
        "train.clip_norm": None,
        "train.stochastic_depth": 0,
    }
    identity = Preprocessing(224, mean=(0, 0, 0), std=(1 / 255,) * 3)
    metadata = replace(make_model_metadata(replace(config, dropout=0)), preprocessing=identity)
    builder = TrainStepBuilder(resolve_config(Config().override(settings)), metadata)
    schedule = Schedule(builder.config.train, 224, image_count=4 * 32)
    state = builder.create_state(jax.tree.map(jax.numpy.array, weights), schedule.get_phase(0))
    step = jax.jit(partial(train_step, builder.create_spec(224)), donate_argnums=0)
    batch, losses = Batch(images, np.ones((2, 2), np.int32), LABELS), []
    for learning_rate in schedule.get_learning_rates(np.arange(4)):
        state, loss = step(state, batch, learning_rate, class_weights, builder.constants)
        losses.append(float(loss))
    variance = state.weights.get("backbone.stem.norm.var")
    return {"adamw_losses": losses, "bn1_running_var_after": variance}


if __name__ == "__main__":
    print(f"jax {jax.__version__}, {devices.get_device_name()}")
    columns = [compute_errors(x, training=False) | compute_errors(x, training=True) for x in CASES]
    print(f"{'':<22}{'limit':>8}" + "".join(f"{case:>16}" for case in CASES))
    for name, limit in LIMITS.items():
        cells = (f"{errors[name]:.1e}" if name in errors else "-" for errors in columns)
        print(f"{name:<22}{limit:>8.0e}" + "".join(f"{cell:>16}" for cell in cells))

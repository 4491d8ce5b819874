from functools import partial

import jax
import numpy as np
import pytest

from biacnet_jax import Config, UserError
from biacnet_jax.config import STREAM_SWITCHES
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.augment.mixing import create_identity_mixup
from biacnet_jax.models.backbones.resnet import ResNetConfig
from biacnet_jax.models.kernel_selection import select_compute_options
from biacnet_jax.models.registry import BACKBONES
from biacnet_jax.models.weights import build_model, get_abstract_state
from biacnet_jax.runtime import devices
from biacnet_jax.training.gradients import compute_loss_and_gradients
from biacnet_jax.training.schedule import Phase
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.train_step import StepSpec
from tests.helpers import NO_STREAMS, make_model_config, make_model_metadata, make_random_weights

LABELS, CLASS_WEIGHTS = np.array([0, 2, 2, 1]), np.array([1, 2, 5], np.float32)


def compute_on_random_batch(config, image_size, remat=False, **settings):
    metadata = make_model_metadata(config)
    images = np.random.default_rng(0).standard_normal((4, image_size, image_size, 3), np.float32)
    targets = metadata.task.compute_loss_targets(LABELS, CLASS_WEIGHTS, create_identity_mixup(4))
    options = select_compute_options(config, "float32", for_training=True, remat=remat)
    compute = jax.jit(partial(compute_loss_and_gradients, metadata, options=options, **settings))
    return compute(make_random_weights(config), images, targets, jax.random.key(0))


@pytest.mark.parametrize(
    ("backbone", "drop_path_rate", "accumulation_steps"), [("vit_debug", 0.5, 2), ("resnet4", 0, 1)]
)
def test_remat_and_accumulation_preserve_gradients(
    backbone, drop_path_rate, accumulation_steps, monkeypatch
):
    monkeypatch.setitem(BACKBONES, "resnet4", ResNetConfig((1, 0, 0, 1), bottleneck=False))
    switches = dict.fromkeys(STREAM_SWITCHES, backbone == "vit_debug")
    config = make_model_config(backbone=backbone, image_size=32, **switches)
    compute = partial(compute_on_random_batch, config, 32, drop_path_rate=drop_path_rate)
    expected, actual = compute(), compute(remat=True, accumulation_steps=accumulation_steps)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), expected, actual)


def test_smaller_images_train_full_position_embedding():
    _, gradients, _ = compute_on_random_batch(make_model_config(image_size=96), 64)
    gradient = gradients["backbone.pos_embed"]
    assert gradient.shape == (1, 37, 32) and gradient.any(-1).all()


def test_patch_dropout_keeps_prefix_tokens_and_samples_per_image():
    config = make_model_config(backbone_args="reg_tokens=2", class_token=True, **NO_STREAMS)
    backbone = build_model(config, get_abstract_state(config)).backbone
    tokens = np.tile(np.arange(3 + 16)[:, None], (2, 1, 1))
    drop_patches = jax.jit(
        lambda x: backbone.drop_patches(x, jax.random.split(jax.random.key(0)), 0.25)
    )
    first, second = np.array(drop_patches(tokens))[..., 0].tolist()
    assert first[:3] == second[:3] == [0, 1, 2]
    assert len(first) == len(set(first)) == 3 + 12 and set(first) != set(second)


@pytest.mark.slow
def test_patch_dropout_trains_the_stem_on_the_kept_patches_with_any_accumulation():
    config = make_model_config(image_size=128, class_token=True, **NO_STREAMS)
    compute = partial(compute_on_random_batch, config, 128, patch_dropout_rate=0.99)
    expected = compute()
    assert 2 <= expected[1]["backbone.pos_embed"].any(-1).sum() <= 1 + len(LABELS)
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-5),
        expected,
        compute(accumulation_steps=2, unroll=True),
    )


def test_patch_dropout_with_rotary_positions_is_an_error():
    model = make_model_config(backbone_args="pos_embed=rope", class_token=True, **NO_STREAMS)
    config = resolve_config(Config(model=model).override({"train.patch_dropout": 0.5}))
    with pytest.raises(UserError, match="without rotary positions"):
        TrainStepBuilder(config, make_model_metadata(model))


def test_remat_and_accumulation_each_reduce_memory():
    metadata = make_model_metadata(make_model_config(image_size=384, **NO_STREAMS))

    def get_temporary_bytes(changes):
        settings = {"train.batch_size": 4, "train.micro_batch_size": 4, "augment.enabled": False}
        builder = TrainStepBuilder(resolve_config(Config().override(settings | changes)), metadata)
        program = builder.lower_steps(Phase(384, is_frozen=False)).compile()
        return program.memory_analysis().temp_size_in_bytes

    default = get_temporary_bytes({})
    assert get_temporary_bytes({"train.micro_batch_size": 2}) < 0.9 * default
    assert get_temporary_bytes({"train.rematerialise": True}) < 0.9 * default


@pytest.mark.parametrize(
    ("batch_size", "device_count", "max_size", "expected"),
    [(32, 1, None, 1), (32, 1, 64, 1), (32, 1, 12, 4), (32, 4, 4, 2), (7, 1, 6, 7)],
)
def test_accumulation_uses_fewest_equal_micro_batches(batch_size, device_count, max_size, expected):
    spec = StepSpec(None, None, None, 224, device_count, max_size)
    assert spec.get_accumulation_steps(batch_size) == expected


@pytest.mark.skipif(not devices.is_cpu(), reason="concerns XLA's CPU backend")
@pytest.mark.parametrize(
    "changes",
    [{}, {"train.trainable_blocks": 0, "train.views": None, "train.micro_batch_size": 16}],
)
def test_cpu_step_has_no_convolution_inside_a_loop(changes, monkeypatch):
    monkeypatch.setitem(BACKBONES, "resnet4", ResNetConfig((1, 0, 0, 1), bottleneck=False))
    metadata = make_model_metadata(make_model_config(backbone="resnet4", **NO_STREAMS))
    config = Config().override({"augment.enabled": False} | changes)
    config = resolve_config(config, supports_drop_path=False)
    lowered = TrainStepBuilder(config, metadata).lower_steps(Phase(64, is_frozen=bool(changes)))
    [main] = [x for x in lowered.as_text().split("func.func ") if x.startswith("public @main")]
    assert "stablehlo.convolution" in lowered.as_text()
    assert main.count("stablehlo.while") == 0

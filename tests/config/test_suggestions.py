import re

import pytest

from biacnet_jax import Config, ModelConfig, TrainConfig, UserError
from biacnet_jax.config.suggestions import _SUGGESTIONS
from tests.helpers import assert_user_error


def get_error_message(key):
    with pytest.raises(UserError, match=f"There is no config key {key}") as error:
        Config().override({key: 1})
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.epoch", "train.epochs"),
        ("model.step", "model.steps"),
        ("model.batch_size", "train.batch_size"),
        ("train.lr", "train.learning_rate"),
        ("optimizer.lr", "train.learning_rate"),
        ("drop_path", "train.stochastic_depth"),
        ("model.drop_path_rate", "train.stochastic_depth"),
        ("drop-path-rat", "train.stochastic_depth"),
        ("gradient_checkpoint", "train.rematerialise"),
        ("train.rematerialize", "train.rematerialise"),
        ("accumulate_grad_batches", "train.micro_batch_size"),
        ("max_grad_norm", "train.clip_norm"),
        ("train.img_size", "model.image_size"),
        ("augment.grayscale", "augment.grey"),
        ("WeightedSampler", "train.balance"),
        ("train.steps", "train.epochs"),
        ("augment.alpha", "augment.mixup_alpha"),
        ("data.seed", "data.split_seed"),
        ("linear_probe", "train.trainable_blocks"),
        ("model.frozen_stages", "train.trainable_blocks"),
    ],
)
def test_unknown_key_suggests_config_key(key, expected):
    assert f"Did you mean {expected}?" in get_error_message(key)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.grad_accum_steps", "effective batch size"),
        ("warmup_steps", "fraction of all steps"),
        ("tta", "--flips"),
        ("model.patch_size", "model.backbone_args"),
    ],
)
def test_suggestion_explains_different_meaning(key, expected):
    assert expected in get_error_message(key)


@pytest.mark.parametrize(
    "key",
    [
        "label_smoothing",
        "train.ema",
        "beta1",
        "model.patch_size",
        "augment.shear",
        "xyz",
        "augment.gamma",
        "augment.prob",
        "attn_drop_rate",
    ],
)
def test_name_without_counterpart_suggests_no_key(key):
    assert "Did you mean" not in get_error_message(key)


def test_constructor_suggests_keys_of_all_sections():
    with pytest.raises(UserError, match=r"Did you mean train\.learning_rate"):
        TrainConfig(learningrate=1e-3)
    with pytest.raises(UserError, match=r"Did you mean train\.stochastic_depth"):
        ModelConfig(drop_path_rate=0.1)
    with pytest.raises(UserError, match=r"Did you mean train\.epochs"):
        Config(epochs=3)


def test_set_option_suggests_config_key(cli):
    assert_user_error(cli("train", "--set", "drop_path=0.1"), "train.stochastic_depth")


def test_suggestions_name_only_existing_keys():
    keys = Config().to_flat_dict().keys()
    for name, (key, remark) in _SUGGESTIONS.items():
        assert key is None or key in keys, name
        assert set(re.findall(r"\b[a-z]+\.[a-z_]+", remark)) <= keys, name
        if name not in keys:
            assert (key or remark) in get_error_message(name)

import pytest

from biacnet_jax import Config, TrainConfig, UserError


def test_override_converts_strings_to_field_types():
    changes = {"train.epochs": "3", "model.gate": "false", "augment.crop_area": "0.5,1"}
    config = Config().override(changes)
    assert (config.train.epochs, config.model.gate) == (3, False)
    assert config.augment.crop_area == (0.5, 1.0)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.epochs", "many", "train.epochs cannot be 'many'"),
        ("data.mean", "128,128,128", "scale of 0 to 1"),
        ("train.epochs", 0, "train.epochs cannot be 0"),
        ("train.learning_rate", "nan", "train.learning_rate cannot be"),
        ("train.precision", "float16", "'bfloat16'"),
        ("augment.crop_area", "1,0.5", "lower bound comes first"),
        ("augment.blur_kernel", 4, "odd"),
        ("data.mean", "0.5", "more numbers"),
    ],
)
def test_invalid_value_raises_user_error(key, value, message):
    with pytest.raises(UserError, match=message):
        Config().override({key: value})


def test_mixing_probabilities_must_not_exceed_one():
    with pytest.raises(UserError, match="more than 1"):
        Config().override({"augment.mixup": 0.4, "augment.cutmix": 0.7})


def test_balance_conflicts_with_sampler_power():
    with pytest.raises(UserError, match="both control the sampling"):
        TrainConfig(balance=1, sampler_power=1)

import pytest

from biacnet_jax import AugmentConfig, Config, ModelConfig, TrainConfig, UserError
from biacnet_jax.config.resolved import resolve_augment_config, resolve_config
from biacnet_jax.models.registry import get_backbone_config


def resolve_train_config(**settings):
    return resolve_config(Config(train=TrainConfig(**settings))).train


def get_initial_image_size(image_size, **settings):
    config = Config(model=ModelConfig(image_size=image_size), train=TrainConfig(**settings))
    round_image_size = get_backbone_config(config.model).round_image_size
    return resolve_config(config, round_image_size=round_image_size).train.initial_image_size


def test_default_balance_is_zero_with_another_class_correction():
    assert resolve_train_config().balance == 0.5
    assert resolve_train_config(class_weight_power=1).balance == 0
    assert resolve_train_config(sampler_power=1).balance == 0
    assert resolve_train_config(class_weight_power=1, balance=0.2).balance == 0.2


def test_default_drop_path_rate_grows_with_epoch_count():
    rates = [resolve_train_config(epochs=x).stochastic_depth for x in (1, 5, 8, 20, 100)]
    assert rates == pytest.approx([0, 0, 0.04, 0.2, 0.2])
    assert resolve_train_config(epochs=1, stochastic_depth=0.3).stochastic_depth == 0.3
    assert resolve_config(Config(), supports_drop_path=False).train.stochastic_depth == 0


def test_default_drop_path_rate_is_the_backbones():
    assert resolve_config(Config(), default_drop_path_rate=0.1).train.stochastic_depth == 0.1
    assert resolve_train_config(trainable_blocks=0).stochastic_depth == 0


def test_fixed_views_disable_progressive_resizing():
    assert get_initial_image_size(224, trainable_blocks=1) is None
    assert get_initial_image_size(224, trainable_blocks=1, views=None) == 160


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 4),
        ({"augment.enabled": False, "augment.mixup": 0.5}, 1),
        ({"train.views": None, "augment.mixup": 0.5}, None),
        ({"train.trainable_blocks": None}, None),
    ],
)
def test_view_count_needs_frozen_layers_and_augmentation(changes, expected):
    config = Config().override({"train.trainable_blocks": 0} | changes)
    assert resolve_config(config).view_count == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.pretrained": False}, "would freeze random weights"),
        ({"augment.mixup": 0.5}, "train.views=none"),
        ({"augment.cutmix": 0.5}, "train.views=none"),
        ({"train.patch_dropout": 0.5}, "trainable_blocks=0 leaves none"),
        ({"train.patch_dropout": 0.5, "train.trainable_blocks": 1}, "model.class_token=true"),
    ],
)
def test_frozen_layers_reject_conflicting_setting(changes, message):
    with pytest.raises(UserError, match=message):
        Config().override({"train.trainable_blocks": 0} | changes)


def test_initial_image_size_is_multiple_of_16_and_at_least_64():
    assert list(map(get_initial_image_size, (32, 64, 80, 112, 224))) == [None, None, 64, 80, 160]
    assert get_initial_image_size(100, small_size=1) is None
    assert get_initial_image_size(224, small_steps=0) is None


@pytest.mark.parametrize(
    ("settings", "is_radiograph", "expected"),
    [
        ({}, False, ("paper", (0.5, 0.5))),
        ({}, True, ("radiograph", (0, 0))),
        ({"preset": "paper"}, True, ("paper", (0.5, 0.5))),
        ({"horizontal_flip": 0.2}, True, ("radiograph", (0.2, 0))),
    ],
)
def test_preset_sets_unset_flip_probabilities(settings, is_radiograph, expected):
    augment = resolve_augment_config(AugmentConfig(**settings), is_radiograph)
    assert (augment.preset, augment.flip_probabilities) == expected

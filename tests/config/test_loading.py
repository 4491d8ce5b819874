import pytest

from biacnet_jax import UserError, load_config
from biacnet_jax.config.loading import find_bundled_configs
from biacnet_jax.config.resolved import resolve_config
from tests.helpers import ROOT


def test_bundled_configs_load_by_name_and_by_path():
    names = {"demo", "isic2018", "kvasir", "kvasir_v2", "paper/isic2018", "paper/kvasir"}
    names |= {"fast", "baselines/first_recipe", "baselines/vit", "baselines/resnet152"}
    assert set(find_bundled_configs(".py")) == names
    for name in names:
        assert load_config(name) == load_config(ROOT / "configs" / f"{name}.py")


def test_paper_config_differs_in_split_and_learning_rate():
    default, paper = load_config("isic2018"), load_config("paper/isic2018")
    assert (default.data.split_by, paper.data.split_by) == ("group", "image")
    assert (default.train.learning_rate, paper.train.learning_rate) == (5e-4, 1e-3)
    assert default.model == paper.model
    assert default.train.epochs == paper.train.epochs == 25


def test_paper_config_disables_default_recipe():
    paper = resolve_config(load_config("paper/kvasir"))
    train, augment = paper.train, paper.augment
    assert (train.balance, train.new_layers, train.initial_image_size) == (0, "random", None)
    assert train.stochastic_depth == 0
    assert (augment.rotation, augment.erase, augment.mixup, augment.hue) == (20, 0.25, 0.4, 0.05)
    assert augment.brightness == augment.contrast == augment.saturation == 0.2


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1", "must define get_config"), ("def get_config():\n    return y", "line 2: NameError")],
)
def test_invalid_config_file_is_named_in_error(tmp_path, source, message):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(UserError, match=rf"custom\.py.*{message}"):
        load_config(tmp_path / "custom.py")

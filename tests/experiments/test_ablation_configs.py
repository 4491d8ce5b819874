import pytest

from biacnet_jax import UserError, load_config
from biacnet_jax.experiments.ablation_configs import load_ablation_configs
from biacnet_jax.models.flops import count_parameters
from tests.helpers import assert_user_error, make_test_config


@pytest.mark.parametrize("name", ["paper", "steps", "strengths", "fusion", "variants", "splits"])
def test_bundled_ablation_has_distinct_valid_configs(name, image_directory):
    base_config = make_test_config(image_directory, {"model.num_classes": 3})
    configs = [row.config for row in load_ablation_configs(base_config, name).values()]
    assert len(set(configs)) == len(configs) > 1
    assert all(count_parameters(config.model.resolve_defaults()) for config in configs)


@pytest.mark.parametrize("name", ["paper", "steps", "strengths", "fusion"])
def test_bundled_ablation_rejects_a_config_without_its_parts(name):
    with pytest.raises(UserError, match=r"disables model\."):
        load_ablation_configs(load_config("fast"), name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: {model.step: 2}", "row a: There is no config key model.step"),
        ("a: {}\na: {model.steps: 2}", "two rows with the same name"),
        ("T=2: {}\nt 2: {}", "only in case or punctuation"),
        ("- model.steps: 2", "must map each row's name"),
        ("a: model.steps=2", "KEY: VALUE"),
    ],
)
def test_invalid_rows_fail_before_any_run_starts(content, message, image_directory, cli, tmp_path):
    rows_path, output_directory = tmp_path / "rows.yaml", tmp_path / "out"
    rows_path.write_text(content)
    arguments = ["--data", image_directory, "--rows", rows_path, "--out", output_directory]
    assert_user_error(cli("study", "ablation", *arguments), message)
    assert not output_directory.exists()

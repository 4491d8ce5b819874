"""`earlier_configs.json` has the defaults and the bundled configs of each earlier run format."""

import copy
import dataclasses
from pathlib import Path

import pytest

from biacnet_jax import Config, DataConfig, UserError, load_config
from biacnet_jax.artifacts import run_migrations
from biacnet_jax.artifacts.resume_settings import apply_retained_defaults, format_retained_defaults
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.run_migrations import RUN_FORMAT_VERSION
from biacnet_jax.experiments.plan import PlannedRun, inherit_earlier_settings
from biacnet_jax.utils.files import read_json, write_json

RELEASES = read_json(Path(__file__).with_name("earlier_configs.json"))
COMMANDS = [(int(x), name) for x in RELEASES for name in (None, *RELEASES[x]["configs"])]


def write_earlier_run(directory, format_version, config_name=None, changes=None):
    release = RELEASES[str(format_version)]
    content = copy.deepcopy(release["defaults"])
    for key, value in (release["configs"].get(config_name, {}) | (changes or {})).items():
        section, _, name = key.rpartition(".")
        (content[section] if section else content)[name] = value
    content |= {"format_version": format_version, "resolved": {"augment_preset": "paper"}}
    write_json(directory / "config.json", content)
    (directory / "splits.csv").touch()
    (directory / "model").mkdir()
    return RunDirectory(directory)


@pytest.mark.parametrize(("format_version", "config_name"), COMMANDS)
def test_unchanged_command_resumes_with_recorded_settings(format_version, config_name, tmp_path):
    run = write_earlier_run(tmp_path, format_version, config_name)
    config = load_config(config_name) if config_name else Config()
    run.check_config_matches(config)
    resumed = apply_retained_defaults(config, run.find_retained_defaults(config))
    expected = run.read_config().override({"augment.preset": "paper"})
    assert dataclasses.replace(resumed, explain=expected.explain) == expected
    data = resumed.data
    assert (data.class_level, data.mask_directories, data.group_pattern) == (1, "", "")


def test_format_retained_defaults_omits_layout_keys(tmp_path):
    config = Config().override({"augment.hue": 0.3})
    run = write_earlier_run(tmp_path, 1, changes={"augment.hue": 0.3})
    text = format_retained_defaults(run.find_retained_defaults(config))
    assert "augment.mixup=0.4" in text and "train.class_weight_power=0.5" in text
    assert "augment.hue" not in text and "data." not in text


@pytest.mark.parametrize(
    ("format_version", "config_name", "recorded", "requested", "expected"),
    [
        (1, None, {}, {"train.epochs": 5}, "train.epochs was 20, and is now 5"),
        (1, None, {}, {"augment.rotation": 5}, "augment.rotation was 20.0, and is now 5.0"),
        (1, None, {}, {"augment.mixup": 0}, "augment.mixup was 0.4, and is now 0.0"),
        (2, None, {"augment.mixup": 0.1}, {}, "augment.mixup was 0.1, and is now 0.0"),
        (3, None, {"augment.mixup": 0.4}, {}, "augment.mixup was 0.4, and is now 0.0"),
        (2, None, {"model.image_size": 96}, {"model.image_size": 128}, "image_size was 96"),
        (3, "kvasir", {}, {"data.split_by": "image"}, "data.split_by was 'group'"),
        (4, "paper/kvasir", {"data.split_by": "group"}, {}, "data.split_by was 'group'"),
        (4, None, {}, {"data.class_level": 2}, "is now 2, but the run is older than this key"),
    ],
)
def test_check_config_matches_rejects_a_changed_setting(
    format_version, config_name, recorded, requested, expected, tmp_path
):
    run = write_earlier_run(tmp_path, format_version, config_name, recorded)
    config = (load_config(config_name) if config_name else Config()).override(requested)
    with pytest.raises(UserError, match=expected) as error:
        run.check_config_matches(config, explicit_keys=requested)
    assert str(error.value).count("\n") == 1


def test_renamed_paper_kvasir_run_retains_split_by(tmp_path):
    run = write_earlier_run(tmp_path, 3, "paper/kvasir", {"name": "mine"})
    retained = run.find_retained_defaults(load_config("paper/kvasir").override({"name": "mine"}))
    assert retained["data.split_by"].value == "group"


def test_run_of_the_current_format_retains_no_default(tmp_path):
    recorded = dataclasses.asdict(Config().override({"data.class_level": 1}))
    write_json(tmp_path / "config.json", recorded | {"format_version": RUN_FORMAT_VERSION})
    with pytest.raises(UserError, match=r"data\.class_level was 1, and is now None"):
        RunDirectory(tmp_path).check_config_matches(Config())


def test_later_run_format_does_not_change_how_format_5_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(run_migrations, "RUN_FORMAT_VERSION", 6)
    resolved = {"augment_preset": "paper", "group_pattern": "(case[0-9]+)"}
    content = dataclasses.asdict(Config()) | {"format_version": 5, "resolved": resolved}
    run = RunDirectory(tmp_path)
    write_json(run.config_path, content)
    assert not run.is_before_format_5() and not run.find_retained_defaults(Config())
    assert run.get_group_pattern() == "(case[0-9]+)"


def test_update_data_paths_does_not_migrate_config_json(tmp_path):
    run, data = write_earlier_run(tmp_path, 1), DataConfig(path="/x", labels=("/a.csv", "/b.csv"))
    expected = read_json(tmp_path / "config.json")
    expected["data"] |= {"path": "/x", "labels": ["/a.csv", "/b.csv"]}
    run.update_data_paths(data)
    assert read_json(tmp_path / "config.json") == expected
    assert run.read_config().data.labels == data.labels
    inode = (tmp_path / "config.json").stat().st_ino
    run.update_data_paths(data)
    assert (tmp_path / "config.json").stat().st_ino == inode


def test_run_of_0_1_0_rewritten_as_format_3_retains_its_defaults(tmp_path):
    run = write_earlier_run(tmp_path, 1)
    content = run_migrations.migrate_config_json(read_json(run.config_path))
    content |= {"format_version": 3, "versions": {"biacnet-jax": "0.1.0"}}
    write_json(tmp_path / "config.json", content)
    assert run.find_retained_defaults(Config())["augment.mixup"].value == 0.4


def test_new_runs_of_an_earlier_study_inherit_its_settings(tmp_path):
    earlier, config = write_earlier_run(tmp_path, 3, "paper/kvasir"), load_config("paper/kvasir")
    other_data = config.override({"data.dataset": "kvasir_v2"})
    plan = [
        PlannedRun(earlier, config, frozenset()),
        PlannedRun(RunDirectory(tmp_path / "seed"), config, frozenset()),
        PlannedRun(RunDirectory(tmp_path / "row"), config, frozenset({"data.split_by"})),
        PlannedRun(RunDirectory(tmp_path / "data"), other_data, frozenset({"data.dataset"})),
    ]
    first, *others = inherit_earlier_settings(plan)
    assert first == plan[0]
    assert [(x.config.data.split_by, x.split_reference) for x in others] == [
        ("group", earlier),
        ("image", earlier),
        ("group", None),
    ]

"""Grouping of external data, and loading of the data of runs before format 5."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import biacnet_jax as biacnet
from biacnet_jax import DataConfig
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.inference.evaluation_data import load_run_dataset
from biacnet_jax.utils.csv_files import SPLITS_HEADER, write_csv
from tests.helpers import make_noise_image, write_images


@pytest.fixture
def run(finished_run, tmp_path):
    return RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))


def rewrite_run(run, records, format_version, **sections):
    content = json.loads((run.path / "config.json").read_text())
    content |= {name: content[name] | changes for name, changes in sections.items()}
    (run.path / "config.json").write_text(json.dumps(content | {"format_version": format_version}))
    write_csv(run.path / "splits.csv", SPLITS_HEADER, (record[:4] for record in records))
    write_csv(run.path / "checksums.csv", ("path", "sha256"), ((x.path, x.sha256) for x in records))


@pytest.mark.parametrize("format_version", [4, 5])
def test_run_pattern_finds_training_patients_in_external_data(run, tmp_path, format_version):
    records = []
    for index, record in enumerate(run.read_split_records()):
        path = f"{record.label}/{index // 2}_{index % 2}.png"
        split = "test" if index < 2 else "train"
        records.append(record._replace(path=path, group=path, split=split))
    pattern = r"/(\d+)_" if format_version == 5 else None
    rewrite_run(run, records, format_version, resolved={"group_pattern": pattern})
    # Patient 0 was a test patient, 7 a training patient, and 99 is new.
    label = records[0].label
    images = write_images(tmp_path / "external", [f"{label}/{x}_9.png" for x in (0, 7, 99)])
    metrics = biacnet.evaluate(run.path, images)
    assert (metrics["test"]["n"], metrics["test_unseen"]["n"]) == (3, 2)
    ungrouped = DataConfig(path=images, group_pattern="")
    assert "test_unseen" not in biacnet.evaluate(run.path, ungrouped)


def test_duplicates_in_external_data_form_one_group(finished_run, tmp_path):
    label = biacnet.load(finished_run).classes[0]
    images = write_images(tmp_path, [f"{label}/{name}.png" for name in "abc"])
    Image.fromarray(np.fliplr(make_noise_image(0))).save(images / label / "d.png")
    assert biacnet.evaluate(finished_run, images)["test"]["by_group"]["n"] == 3


def test_format_4_run_loads_a_layout_that_the_loader_rejects(run, tmp_path):
    paths = ["a/train/1.png", "a/2.png", "a/2_gt.png", "b/masks/3.png"]
    template = run.read_split_records()[0]
    records = [template._replace(path=x, label=x[0], group=x) for x in paths]
    rewrite_run(run, records, 4, data={"path": str(write_images(tmp_path / "data", paths))})
    assert [(x.path, x.label) for x in load_run_dataset(run)] == [(x, x[0]) for x in paths]

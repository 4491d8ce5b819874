"""Kvasir's video frames in the split, in the messages and in recorded runs."""

import json
import uuid
from collections import Counter
from dataclasses import asdict, replace

import pytest

from biacnet_jax import UserError, load_config
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.summary import format_dataset_summary
from biacnet_jax.reporting.methods_section import describe_split
from biacnet_jax.utils.csv_files import SPLITS_HEADER, write_csv
from tests.helpers import write_images

VIDEO_IDS = [str(uuid.UUID(int=index)) for index in range(3)]
FRAMES = [f"colitis/{video}_{frame:08}.jpg" for video in VIDEO_IDS for frame in range(6)]
STILL_IMAGES = [
    f"{x}/{uuid.UUID(int=10 + index)}.jpg" for index in range(22) for x in ("colitis", "z")
]


@pytest.fixture(scope="module")
def kvasir_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("kvasir"), [*FRAMES, *STILL_IMAGES, "z/a_1.jpg"])


def split_images(config_name, kvasir_directory):
    config = load_config(config_name).override({"data.path": kvasir_directory})
    dataset_index = DatasetIndex.from_config(config.data, 0).split_and_scale()
    records = [SplitRecord(x.path, x.label, x.group, x.split, "") for x in dataset_index.examples]
    return config, dataset_index, records


@pytest.mark.parametrize("config_name", ["kvasir", "kvasir_v2"])
def test_each_video_stays_in_one_split(config_name, kvasir_directory):
    config, dataset_index, records = split_images(config_name, kvasir_directory)
    video_splits = {(x.path.partition("_")[0], x.split) for x in records if x.path in FRAMES}
    assert len(video_splits) == len(VIDEO_IDS)
    assert all(x.group == x.path for x in records if x.path not in FRAMES)
    counts = Counter(x.split for x in records if x.label == "colitis")
    assert counts == {"train": 28, "val": 4, "test": 8}
    assert "18 images in 3 groups" in "\n".join(format_dataset_summary(dataset_index))
    text = describe_split(config, records, dataset_index.group_pattern)
    assert "video of 18 images" in text and "no group spanned" in text
    assert "may have occurred in more than one split" in text


def test_paper_protocol_splits_by_image_and_reports_leakage(kvasir_directory):
    config, dataset_index, records = split_images("paper/kvasir", kvasir_directory)
    leaked_paths = {example.path for example in dataset_index.find_leaked_examples()["test"]}
    assert leaked_paths == {x.path for x in records if x.split == "test"} & set(FRAMES)
    assert "test_unseen" in "\n".join(format_dataset_summary(dataset_index))
    assert "split was made at the image level" in describe_split(
        config, records, dataset_index.group_pattern
    )


def test_format_3_kvasir_run_reports_videos_in_several_splits(kvasir_directory, tmp_path):
    config, _, records = split_images("paper/kvasir", kvasir_directory)
    write_csv(tmp_path / "splits.csv", SPLITS_HEADER, ((*x[:2], x.path, x.split) for x in records))
    write_csv(tmp_path / "checksums.csv", ("path", "sha256"), ((x.path, "") for x in records))
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 3, **asdict(config)}))
    assert RunDirectory(tmp_path).read_split_records() == records
    assert "3 groups spanned more than one split" in describe_split(config, records, "")


@pytest.mark.parametrize(
    ("config_name", "folds", "is_resumable"),
    [("paper/kvasir", None, True), ("paper/kvasir", 5, True), ("paper/isic2018", None, False)],
)
def test_paper_kvasir_run_split_by_group_is_resumable(config_name, folds, is_resumable, tmp_path):
    config = load_config(config_name).override({"data.folds": folds})
    recorded = replace(config, data=replace(config.data, split_by="group"))
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 3, **asdict(recorded)}))
    if is_resumable:
        RunDirectory(tmp_path).check_config_matches(config)
    else:
        with pytest.raises(UserError, match=r"data\.split_by was 'group'"):
            RunDirectory(tmp_path).check_config_matches(config)

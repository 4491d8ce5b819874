import logging
import shutil

from biacnet_jax import DataConfig
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.summary import format_dataset_summary, log_dataset_summary
from tests.helpers import write_images


def test_summary_logs_problems_as_warnings_and_counts_as_info(tmp_path, caplog):
    write_images(tmp_path, ["a/1.png", "a/2.png", "b/1.png"])
    shutil.copy(tmp_path / "a/1.png", tmp_path / "b/2.png")
    (tmp_path / "b/empty.png").touch()
    dataset = DatasetIndex.from_config(DataConfig(path=tmp_path, skip_unreadable=True), 0)
    caplog.clear()
    with caplog.at_level(logging.INFO, "biacnet_jax"):
        log_dataset_summary(dataset)
    warnings = [x.message for x in caplog.records if x.levelno == logging.WARNING]
    assert caplog.messages[0] == "Data: 4 images of 2 classes in 3 groups"
    assert warnings == [
        "No patient or lesion is known to have several images. If one has, they may leak between "
        "splits: pass --labels with a patient_id column, or set data.group_pattern.",
        "Conflicting labels in 1 set of duplicates. The labels are used unchanged:\n"
        "  a/1.png (a) = b/2.png (b)",
        "Skipped 1 unreadable file:\n  b/empty.png: the file is empty",
    ]
    assert format_dataset_summary(dataset) == [
        f"Warning: {text}" if text in warnings else text for text in caplog.messages
    ]

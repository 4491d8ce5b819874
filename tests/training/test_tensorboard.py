import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from biacnet_jax.training.tensorboard import remove_scalars_after, write_scalars
from biacnet_jax.utils.csv_files import read_csv

# The event file that release 0.4.0 wrote for `{"epoch": 1, "train_loss": 0.5}`.
EARLIER_EVENT_FILE = bytes.fromhex(
    "200000000000000029eda95009ae0799a82fd0da4110012a"
    "130a110a0a747261696e5f6c6f7373150000003fad075288"
)


def read_scalars(directory):
    """Returns the (step, value) pairs of each tag, as TensorBoard loads them."""
    events = EventAccumulator(str(directory)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in tags}


def test_event_files_contain_history(finished_run):
    history = read_csv(finished_run / "history.csv")
    assert read_scalars(finished_run / "tensorboard") == {
        column: [(int(row["epoch"]), pytest.approx(float(row[column]))) for row in history]
        for column in history[0].keys() - {"epoch"}
    }


def test_resumed_run_continues_earlier_release_without_repeating_points(tmp_path):
    (tmp_path / "events.out.tfevents.000001").write_bytes(EARLIER_EVENT_FILE)
    for epoch in (2, 3):
        write_scalars(tmp_path, {"epoch": epoch, "train_loss": 1.0})
    remove_scalars_after(tmp_path, 2)
    write_scalars(tmp_path, {"epoch": 2, "train_loss": 0.25, "alpha": None})
    assert read_scalars(tmp_path) == {"train_loss": [(1, 0.5), (2, 0.25)]}

"""Data-parallel runs on simulated CPU devices must match a run on one device."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.utils.csv_files import read_csv
from tests.helpers import BIACNET, make_test_config, make_test_options, read_probabilities
from tests.training.frozen_helpers import write_backbone

pytestmark = pytest.mark.slow


def start_training(data, run, *options, device_count=1, **variables):
    command = [*BIACNET, "train", "--data", data, "--out", run, *make_test_options(), *options]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment | variables, **pipes)


@pytest.fixture
def start_two_processes(image_directory):
    processes = []

    def start_processes(run, *options, device_count=1):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        variables = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
        variables["device_count"] = device_count
        processes.extend(
            start_training(image_directory, run, *options, JAX_PROCESS_ID=x, **variables)
            for x in "01"
        )
        return processes[-2:]

    yield start_processes
    for process in processes:
        process.kill()


def wait_for_exit(process, expected_status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == expected_status, err
    return out, err


def wait_for_checkpoint(run, process):
    while not RunDirectory(run).has_checkpoint():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def assert_same_as_one_device(run, expected_run):
    losses, expected = (
        [float(row[x]) for row in read_csv(y / "history.csv") for x in ("train_loss", "val_loss")]
        for y in (run, expected_run)
    )
    assert losses == pytest.approx(expected, abs=1e-4)
    metrics, expected_metrics = (
        json.loads((x / "metrics.json").read_text())["test"] for x in (run, expected_run)
    )
    for name in ("n", "accuracy", "macro_f1", "auroc", "loss"):
        assert metrics[name] == pytest.approx(expected_metrics[name], abs=1e-4)
    for path, expected in read_probabilities(expected_run / "predictions.csv").items():
        assert read_probabilities(run / "predictions.csv")[path] == pytest.approx(
            expected, abs=1e-4
        )


def test_four_devices_with_accumulation_match_and_resume_on_one(
    image_directory, finished_run, tmp_path, cli
):
    process = start_training(
        image_directory, tmp_path / "four", "--set", "train.micro_batch_size=1", device_count=4
    )
    assert "× 4" in wait_for_exit(process)[1]
    assert_same_as_one_device(tmp_path / "four", finished_run)

    options = ("--set", "train.micro_batch_size=1", "--set", "train.checkpoint_minutes=0")
    process = start_training(image_directory, tmp_path / "run", *options, device_count=4)
    wait_for_checkpoint(tmp_path / "run", process)
    process.kill()
    process.communicate()
    resumed = cli(
        "train", "--data", image_directory, "--out", tmp_path / "run", *make_test_options()
    )
    assert "Resuming" in resumed.err and "Epoch 3/3" in resumed.err
    assert_same_as_one_device(tmp_path / "run", finished_run)


def test_two_processes_resume_after_one_is_killed(start_two_processes, finished_run, tmp_path):
    primary, secondary = start_two_processes(tmp_path, "--set", "train.checkpoint_minutes=0")
    wait_for_checkpoint(tmp_path, primary)
    secondary.kill()
    assert "Lost another process" in wait_for_exit(primary, 1)[1]
    assert not (tmp_path / "metrics.json").exists()

    primary, secondary = start_two_processes(tmp_path)
    (out, err), (secondary_out, _) = wait_for_exit(primary), wait_for_exit(secondary)
    assert "2 processes" in err and "Resuming" in err and "Epoch 3/3" in err
    assert "accuracy" in out and "accuracy" not in secondary_out
    assert_same_as_one_device(tmp_path, finished_run)


def test_frozen_run_on_two_processes_with_two_devices_matches(
    start_two_processes, image_directory, tmp_path, monkeypatch
):
    settings = {
        "model.backbone": write_backbone(tmp_path / "model"),
        "model.pretrained": True,
        "train.trainable_blocks": 1,
        "explain.images": 0,
    }
    monkeypatch.setenv("BIACNET_CACHE", str(tmp_path / "cache"))
    options = make_test_options(settings)
    for process in start_two_processes(tmp_path / "run", *options, device_count=2):
        wait_for_exit(process)
    config = make_test_config(image_directory, settings | {"train.feature_cache": False})
    assert_same_as_one_device(tmp_path / "run", biacnet.train(config, tmp_path / "one").folder)


@pytest.mark.parametrize("signaled_indices", [(0, 1), (1,)])
def test_early_sigterm_stops_both_processes(signaled_indices, start_two_processes, tmp_path):
    processes = start_two_processes(tmp_path)
    for line in processes[0].stderr:
        if line.startswith("Data: "):  # The processes are connected, and have not trained.
            break
    for index in signaled_indices:
        processes[index].send_signal(signal.SIGTERM)
    for process in processes:
        wait_for_exit(process, 128 + signal.SIGTERM)
    assert not (tmp_path / "history.csv").exists()


def test_user_error_in_one_process_stops_both(start_two_processes, tmp_path):
    (tmp_path / "thesis.tex").touch()
    primary, secondary = start_two_processes(tmp_path)
    assert "not a run" in wait_for_exit(primary, 1)[1]
    assert "Another process" in wait_for_exit(secondary, 1)[1]

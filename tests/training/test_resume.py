import logging
import shutil
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import biacnet_jax as biacnet
from biacnet_jax.artifacts.model_directory import read_model, write_model
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import STREAM_SWITCHES
from biacnet_jax.errors import Interrupted
from biacnet_jax.models.backbones.resnet import ResNetConfig
from biacnet_jax.models.registry import BACKBONES
from biacnet_jax.training import trainer, writer
from biacnet_jax.training.optimizer import BACKBONE, get_trained_groups
from biacnet_jax.training.programs import RunPrograms
from biacnet_jax.training.schedule import Schedule
from biacnet_jax.training.step_builder import TrainStepBuilder
from biacnet_jax.training.writer import WriteBudget
from biacnet_jax.utils.csv_files import read_csv
from biacnet_jax.utils.files import read_json, write_json
from tests.helpers import (
    assert_same_result,
    assert_user_error,
    make_model_config,
    make_model_metadata,
    make_random_weights,
    make_test_config,
    make_test_options,
)


@pytest.fixture(autouse=True)
def one_step_per_dispatch(monkeypatch):
    """A run can then stop after any step. `finished_run` takes an epoch per dispatch."""
    split = Schedule.split_into_dispatches
    monkeypatch.setattr(Schedule, "split_into_dispatches", lambda self, x, _: split(self, x, 1))


def call_before_step(monkeypatch, step, action):
    """Calls `action` with the state before `step`. It may return a replacement."""
    bind = TrainStepBuilder.bind_constants

    def bind_with_action(builder, program):
        run_steps = bind(builder, program)
        return lambda state, *rest: run_steps(
            (int(state.step) == step and action(state)) or state, *rest
        )

    monkeypatch.setattr(TrainStepBuilder, "bind_constants", bind_with_action)


def set_params_to_nan(state):
    return state._replace(params={name: x * np.nan for name, x in state.params.items()})


def raise_memory_error(_):
    raise MemoryError


def read_weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def train_in_subprocess(arguments, prelude):
    main = "import sys; from biacnet_jax.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", f"{textwrap.dedent(prelude)}\n{main}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def command(image_directory, tmp_path):
    return ["train", "--data", image_directory, "--out", tmp_path / "run", *make_test_options()]


def test_run_resumes_after_sigkill_during_checkpoint(command, cli, finished_run, tmp_path):
    kill_while_writing_step_8 = f"""
        import os, pathlib, threading, time
        def kill_on_write():
            while not list(pathlib.Path({str(tmp_path)!r}).glob("run/checkpoints/8*")):
                time.sleep(0.001)
            os.kill(os.getpid(), 9)
        threading.Thread(target=kill_on_write, daemon=True).start()
    """
    every_dispatch = [*command, "--set", "train.checkpoint_minutes=0"]
    killed = train_in_subprocess(every_dispatch, kill_while_writing_step_8)
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "run/metrics.json").exists()
    assert "Resuming" in cli(*command).err
    assert_same_result(tmp_path / "run", finished_run)


@pytest.mark.parametrize(("signal_number", "step"), [(signal.SIGINT, 1), (signal.SIGTERM, 7)])
def test_run_resumes_after_signal(
    signal_number, step, command, cli, finished_run, tmp_path, monkeypatch
):
    call_before_step(monkeypatch, step, lambda _: signal.raise_signal(signal_number))
    stopped = cli(*command)
    assert stopped.status == 128 + signal_number and f"Stopped after step {step + 1}" in stopped.err
    assert f"after step {step + 1}" in cli(*command).err
    assert_same_result(tmp_path / "run", finished_run)


def test_signal_during_compilation_stops_before_step(command, cli, monkeypatch):
    monkeypatch.setattr(RunPrograms, "get_step", lambda *_: signal.raise_signal(signal.SIGTERM))
    stopped = cli(*command)
    assert stopped.status == 128 + signal.SIGTERM and "Stopped after step 0" in stopped.err


def test_run_restarts_after_sigkill_before_first_checkpoint(command, cli, finished_run, tmp_path):
    kill_before_third_epoch = """
        import os
        from biacnet_jax.training import trainer, writer
        writer._LATENCY_SECONDS = 100
        train_epoch = trainer.Trainer._train_epoch
        def train_or_kill(self, *arguments):
            if len(self.progress.history) == 2:
                self.writer.wait_for_all()
                os.kill(os.getpid(), 9)
            train_epoch(self, *arguments)
        trainer.Trainer._train_epoch = train_or_kill
    """
    run = tmp_path / "run"
    assert train_in_subprocess(command, kill_before_third_epoch).returncode == -9
    assert len(read_csv(run / "history.csv")) == 2 and not RunDirectory(run).has_checkpoint()
    assert biacnet.load(run).classes == biacnet.load(finished_run).classes

    assert "is unfinished" in cli("evaluate", run).err

    corrupt = shutil.copytree(run, tmp_path / "corrupt", ignore=lambda *_: ["checkpoints"])
    assert_user_error(cli(*command, "--out", corrupt), "missing or corrupt")
    assert "restarts from epoch 1" in cli(*command).err
    assert_same_result(run, finished_run)


@pytest.mark.parametrize("stop_step", [3, 5], ids=["at the best epoch", "after it"])
def test_resuming_restores_best_model_of_checkpoint(stop_step, command, cli, tmp_path, monkeypatch):
    """After a kill, `model/` and the history may be newer than the checkpoint."""
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        call_before_step(patch, stop_step, lambda _: signal.raise_signal(signal.SIGTERM))
        cli(*command)
    expected, history = read_weights(run), (run / "history.csv").read_text()
    metadata = read_model(run)[0]
    write_model(run / "model", metadata, make_random_weights(metadata.architecture))
    (run / "history.csv").write_text(history + history.splitlines(keepends=True)[-1])
    (run / "tensorboard/events.out.tfevents.000002").touch()

    call_before_step(monkeypatch, stop_step + 1, raise_memory_error)
    assert_user_error(cli(*command), "Out of memory")
    assert read_weights(run) == expected and (run / "history.csv").read_text() == history
    assert len(list((run / "tensorboard").iterdir())) == 1


def test_format_3_checkpoint_takes_best_weights_from_model(
    command, cli, finished_run, tmp_path, monkeypatch
):
    run, save = tmp_path / "run", writer.save_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(
            writer,
            "save_checkpoint",
            lambda run, checkpoint: save(run, checkpoint._replace(best_weights=None)),
        )
        call_before_step(patch, 9, lambda _: signal.raise_signal(signal.SIGTERM))
        cli(*command)
    write_json(run / "config.json", read_json(run / "config.json") | {"format_version": 3})
    expected = read_weights(run)
    with monkeypatch.context() as patch:
        call_before_step(patch, 10, lambda _: signal.raise_signal(signal.SIGTERM))
        assert "Stopped after step 11" in cli(*command).err
    assert read_weights(run) == expected
    shutil.rmtree(run / "model")  # The new checkpoint no longer depends on it.
    assert "after step 11" in cli(*command).err
    assert_same_result(run, finished_run)


def test_pending_best_model_is_written_after_error(command, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(WriteBudget, "is_available", lambda _: False)
    expected = {}
    call_before_step(monkeypatch, 6, set_params_to_nan)
    call_before_step(
        monkeypatch, 4, lambda state: expected.update(jax.tree.map(np.array, state.weights))
    )
    assert_user_error(cli(*command), "not finite")
    assert not RunDirectory(tmp_path / "run").has_checkpoint()
    np.testing.assert_equal(read_model(tmp_path / "run")[1], expected)


@pytest.mark.parametrize(
    ("dispatch_seconds", "write_seconds", "expected_steps"),
    [
        (1, 100, [12]),  # Only the final checkpoint
        (50, 1, [4, 8, 12]),  # After each epoch, where that is cheap
        (110, 30, [5, 10, 12]),  # Early enough to be on disk within ten minutes
        (110, 900, [3, 6, 9, 12]),  # But at most twice as often, however slow the disk
    ],
)
def test_checkpoint_interval_follows_elapsed_time(
    dispatch_seconds, write_seconds, expected_steps, command, cli, monkeypatch
):
    clock, saved_steps = SimpleNamespace(now=0.0), []
    clock.monotonic = lambda: clock.now
    dispatch = trainer.Trainer._dispatch_steps

    def dispatch_slowly(self, *arguments):
        self.writer.wait_for_all()
        self.writer.checkpoint_budget.duration = write_seconds
        dispatch(self, *arguments)
        clock.now += dispatch_seconds
        self.progress.epoch_seconds += dispatch_seconds

    for module in (trainer, writer):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(writer, "save_checkpoint", lambda _, x: saved_steps.append(x.state.step))
    monkeypatch.setattr(trainer.Trainer, "_dispatch_steps", dispatch_slowly)
    monkeypatch.setattr(writer.RunWriter, "is_idle", lambda _: True)
    assert cli(*command, "--set", "explain.images=0").status == 0
    assert saved_steps == expected_steps


def test_non_finite_loss_preserves_last_checkpoint(
    command, cli, finished_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        call_before_step(patch, 6, set_params_to_nan)
        assert_user_error(cli(*command, "--set", "train.checkpoint_minutes=0"), "not finite")
    assert "after step 6" in cli(*command).err
    assert_same_result(tmp_path / "run", finished_run)


def test_full_disk_preserves_last_checkpoint(command, cli, finished_run, tmp_path):
    fill_disk_after_first_checkpoint = """
        import resource
        from biacnet_jax.training import writer
        save = writer.save_checkpoint
        def save_and_fill(run, checkpoint):
            if checkpoint.state.step > 4:
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            save(run, checkpoint)
        writer.save_checkpoint = save_and_fill
    """
    every_dispatch = [*command, "--set", "train.checkpoint_minutes=0"]
    stopped = train_in_subprocess(every_dispatch, fill_disk_after_first_checkpoint)
    assert stopped.returncode == 1 and "is the disk full?" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert "after step 4" in cli(*command).err
    assert_same_result(tmp_path / "run", finished_run)


def test_failed_checkpoint_restores_hook_and_log_filters(command, cli, monkeypatch):
    def get_host_state():
        return sys.unraisablehook, [list(logging.getLogger(x).filters) for x in ("asyncio", "absl")]

    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.save", raise_disk_full)
    monkeypatch.setattr("biacnet_jax.artifacts.checkpoints._DRAIN_SECONDS", 0)
    call_before_step(monkeypatch, 0, lambda _: signal.raise_signal(signal.SIGTERM))
    expected = get_host_state()
    assert_user_error(cli(*command), "is the disk full?", "No space left")
    assert get_host_state() == expected


def test_resumed_run_restores_resolved_defaults(command, cli, finished_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        call_before_step(patch, 5, lambda _: signal.raise_signal(signal.SIGTERM))
        cli(*command)
    monkeypatch.setattr("biacnet_jax.config.resolved._DEFAULT_BALANCE_POWER", 0)
    assert "after step 6" in cli(*command).err
    assert_same_result(tmp_path / "run", finished_run)


def test_progressive_resizing_switches_and_resumes_within_epoch(
    image_directory, tmp_path, monkeypatch
):
    changes = {"model.image_size": 96, "train.epochs": 1, "explain.images": 0}
    changes |= {f"model.{x}": False for x in ("global_stream", "communication", "gate")}
    config = make_test_config(image_directory, changes | {"augment.enabled": False})
    sizes, dispatch = [], trainer.Trainer._dispatch_steps

    def dispatch_and_record(self, *arguments):
        sizes.append(self.phase.image_size)
        dispatch(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "_dispatch_steps", dispatch_and_record)
    uninterrupted = biacnet.train(config, tmp_path / "uninterrupted").folder
    assert sizes == [64, 64, 64, 96]
    report = (uninterrupted / "report.html").read_text("utf-8")
    assert "70% of the training steps used 64 × 64" in report
    call_before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        biacnet.train(config, tmp_path / "run")
    assert_same_result(biacnet.train(config, tmp_path / "run").folder, uninterrupted)


def test_frozen_resnet_keeps_params_updates_batch_stats_and_resumes(
    image_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(BACKBONES, "resnet10", ResNetConfig((1, 1, 1, 1), bottleneck=False))
    architecture = make_model_config(backbone="resnet10", image_size=32)
    write_model(
        tmp_path / "initial", make_model_metadata(architecture), make_random_weights(architecture)
    )
    changes = {
        "model.backbone": tmp_path / "initial",
        "model.pretrained": True,
        **{f"model.{x}": False for x in STREAM_SWITCHES},
        "augment.enabled": False,
        "train.epochs": 2,
        "train.batch_size": 14,
        "train.freeze_epochs": 1,
        "explain.images": 0,
    }
    config = make_test_config(image_directory, changes)
    is_backbone_trained = []

    def record_backbone_training(state):
        is_backbone_trained.append(BACKBONE in get_trained_groups(state.opt_state))

    with monkeypatch.context() as patch:
        for step in range(4):
            call_before_step(patch, step, record_backbone_training)
        uninterrupted = biacnet.train(config, tmp_path / "uninterrupted").folder
    assert is_backbone_trained == [False, False, True, True]

    for step in (1, 2):  # The last frozen step, and the first unfrozen one
        call_before_step(monkeypatch, step, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        biacnet.train(config, tmp_path / "run")
    before, after = make_random_weights(architecture), read_model(tmp_path / "run")[1]
    for name in ("backbone.stem.kernel", "backbone.stages.3.0.layers.1.norm.scale"):
        np.testing.assert_array_equal(after[name], before[name])
    for name in ("backbone.stem.norm.var", "backbone.stem.norm.mean"):
        assert not np.allclose(after[name], before[name])
    assert (
        after["backbone.stem.norm.num_batches_tracked"]
        == before["backbone.stem.norm.num_batches_tracked"] + 2
    )
    with pytest.raises(Interrupted):
        biacnet.train(config, tmp_path / "run")
    assert_same_result(biacnet.train(config, tmp_path / "run").folder, uninterrupted)

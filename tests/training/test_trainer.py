"""Resident and streamed input, and the programs that a run compiles."""

import shutil
from collections import Counter
from types import SimpleNamespace

import jax
import pytest

import biacnet_jax as biacnet
from biacnet_jax.data import loaders
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.runtime import devices, memory
from biacnet_jax.runtime.compiler import BackgroundCompiler
from biacnet_jax.training import dataset
from biacnet_jax.training.step_builder import TrainStepBuilder
from tests.helpers import NO_STREAMS, assert_same_result, make_test_config


@pytest.mark.parametrize(
    ("max_resident_bytes", "training_reads", "evaluation_reads"),
    [(10**9, 1, 4 + 12), (0, 3, 3 * 4 + 12)],
    ids=["resident", "streamed"],
)
def test_resident_and_streamed_images_give_same_result(
    max_resident_bytes,
    training_reads,
    evaluation_reads,
    image_directory,
    finished_run,
    tmp_path,
    monkeypatch,
):
    """There are 3 epochs of one dispatch, and 4 validation and 8 test images."""
    reads, read_rows = [], loaders.read_rows
    for module in (loaders, dataset):

        def read_and_count(array, indices, module=module):
            reads.extend([module] * (array.ndim == 4))
            return read_rows(array, indices)

        monkeypatch.setattr(module, "read_rows", read_and_count)
    monkeypatch.setattr(memory, "_MAX_CPU_RESIDENT_BYTES", max_resident_bytes)
    assert_same_result(
        biacnet.train(make_test_config(image_directory), tmp_path).folder, finished_run
    )
    assert Counter(reads) == {loaders: training_reads, dataset: evaluation_reads}


@pytest.mark.parametrize(
    ("image_gigabytes", "step_gigabytes", "expected"),
    [(0.1, 9.5, True), (2, 4, True), (2, 6, False), (5, 0, False)],
)
def test_images_are_resident_only_if_every_step_fits(
    image_gigabytes, step_gigabytes, expected, monkeypatch
):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 10e9})
    monkeypatch.setattr(devices, "get_device", lambda: device)
    monkeypatch.setattr(memory, "_get_memory_limit", lambda: 16e9)
    monkeypatch.setattr(memory, "_get_required_bytes", lambda gigabytes: gigabytes * 1e9)
    assert memory.has_device_capacity(image_gigabytes * 1e9, [0, step_gigabytes]) == expected


def test_each_program_compiles_once_and_step_starts_before_decoding(
    image_directory, tmp_path, monkeypatch
):
    events, from_examples = [], DatasetIndex.from_examples.__func__
    compile_program = BackgroundCompiler.compile

    def record_compilation(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            events.append(fun_name)

    def record_decoding(cls, *arguments):
        events.append("decode")
        return from_examples(cls, *arguments)

    def record_request(compiler, lower, *arguments):
        events.append(lower)
        return compile_program(compiler, lower, *arguments)

    monkeypatch.setattr(DatasetIndex, "from_examples", classmethod(record_decoding))
    monkeypatch.setattr(BackgroundCompiler, "compile", record_request)
    changes = {f"model.{name}": value for name, value in NO_STREAMS.items()}
    changes |= {"model.image_size": 16, "augment.enabled": False, "train.precision": "bfloat16"}
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        biacnet.train(make_test_config(image_directory, changes), tmp_path)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert events.index(TrainStepBuilder.lower_steps) < events.index("decode")
    inference_programs = ("compute_batch_logits", "compute_saliency_maps")
    counts = [events.count(f"jit({name})") for name in ("run_steps", *inference_programs)]
    assert counts == [1, 2, 1]  # The logits in bfloat16 for validation, and in float32.


def test_class_without_readable_images_is_dropped(image_directory, finished_run, tmp_path):
    """The step that was compiled during decoding then has too many classes."""
    data = shutil.copytree(image_directory, tmp_path / "data")
    (data / "unreadable").mkdir()
    (data / "unreadable/empty.png").touch()
    run = biacnet.train(make_test_config(data, {"data.skip_unreadable": True}), tmp_path / "run")
    assert_same_result(run.folder, finished_run)

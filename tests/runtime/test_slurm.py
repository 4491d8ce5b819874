"""With mocked environment variables. No test here contacts Slurm, a GPU or another process."""

import os

import jax
import pytest

from biacnet_jax.runtime import distributed
from biacnet_jax.runtime.slurm import get_local_device_ids


def make_environment(tasks_per_node, local_id, visible, **variables):
    environment = {
        "SLURM_STEP_NUM_TASKS": "8",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_LOCALID": str(local_id),
    }
    return environment | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}) | variables


@pytest.mark.parametrize(
    ("tasks_per_node", "local_id", "visible", "variables", "expected"),
    [
        ("4(x2)", 3, "0,1,2,3", {}, [3]),  # --gpus-per-node=4
        ("4(x2)", 3, "0", {"SLURM_GPUS_PER_TASK": "1"}, [0]),  # A cgroup renumbers the GPU.
        ("4(x2)", 3, "3", {}, [0]),  # --gpu-bind=single:1
        ("4(x2)", 3, "GPU-8f6e", {"SLURM_GPUS_ON_NODE": "4"}, [0]),
        ("4(x2)", 3, "0,1,2,3", {"SLURM_GPUS_PER_TASK": "1"}, [3]),  # With --gpu-bind=none
        ("2(x4)", 1, "2,3", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2(x4)", 1, "2,3", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"}, [0, 1]),
        ("2(x4)", 1, "2,3", {"SLURM_TRES_PER_TASK": "gres:gpu:2"}, [0, 1]),
        ("2(x4)", 1, "2,3", {"SLURM_GPU_BIND": "verbose,per_task:2"}, [0, 1]),
        ("2(x4)", 1, "2,3", {"SLURM_TRES_PER_TASK": "cpu=8"}, [1]),
        ("2(x4)", 1, "0,1,2,3", {}, [2, 3]),
        ("2(x3),1(x2)", 0, "0,1,2,3", {}, [0, 1]),
        ("1(x8)", 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("1(x8)", 0, None, {"SLURM_GPUS_ON_NODE": "2"}, [0, 1]),
        ("1(x8)", 0, None, {}, []),
        ("", 0, "0,1", {"SLURM_STEP_NUM_NODES": "8"}, [0, 1]),
        ("4(x2)", 3, None, {}, None),
        ("4(x2)", 3, "0,1,2,3", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_each_task_gets_its_own_visible_gpus(
    tasks_per_node, local_id, visible, variables, expected
):
    environment = make_environment(tasks_per_node, local_id, visible, **variables)
    assert get_local_device_ids(environment) == expected


def test_without_slurm_jax_chooses_the_gpus():
    assert get_local_device_ids({"CUDA_VISIBLE_DEVICES": "0,1"}) is None


def test_initialize_distributed_passes_the_gpus_and_disables_the_preemption_handler(monkeypatch):
    calls, settings = [], {}
    monkeypatch.setattr(os, "environ", make_environment("4(x2)", 3, "3"))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed, "is_primary_process", lambda: True)
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda *_, **options: calls.append((options["local_device_ids"], dict(settings))),
    )
    distributed.initialize_distributed()
    assert calls == [([0], {"jax_enable_preemption_service": False})]

"""Selects the GPUs of a Slurm task among those that it sees.

By default JAX takes the one GPU with the index `SLURM_LOCALID`. That index does not exist if Slurm
binds GPUs to tasks, and it leaves GPUs idle if a node has more GPUs than tasks.
"""

import re
from collections.abc import Mapping

_VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Each pattern captures the number of GPUs per task, which may follow a GPU type.
_PER_TASK_PATTERNS = {
    "SLURM_GPUS_PER_TASK": r"(?:^|:)(\d+)$",  # 2, a100:2
    "SLURM_TRES_PER_TASK": r"gpu(?::[^:=,]+)?[:=](\d+)(?:,|$)",  # cpu=8,gres/gpu:a100=2
    "SLURM_GPU_BIND": r"per_task:(\d+)",
    "SLURM_TRES_BIND": r"gpu:[^+]*per_task:(\d+)",
}


def get_local_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Returns `local_device_ids` for `jax.distributed.initialize`: None is its default, [] all."""
    if "SLURM_STEP_NUM_TASKS" not in environment or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpu_count, task_count = _count_visible_gpus(environment), _count_tasks_per_node(environment)
    is_bound = 0 < gpu_count <= _count_gpus_per_task(environment)
    if task_count == 1 or is_bound:
        return list(range(gpu_count))
    if not gpu_count:
        return None
    shard_size = max(gpu_count // task_count, 1)
    start = int(environment.get("SLURM_LOCALID", 0)) * shard_size % gpu_count
    return list(range(start, start + shard_size))


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    """Returns 0 if the count is unknown."""
    for name in _VISIBLE_DEVICE_VARIABLES:
        if devices := environment.get(name):
            return len(devices.split(","))
    return int(environment.get("SLURM_GPUS_ON_NODE") or 0)


def _count_tasks_per_node(environment: Mapping[str, str]) -> int:
    """Returns the maximum over nodes, so that all tasks get equally many GPUs. Parses `4(x2),3`."""
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    if counts:
        return max(int(count.partition("(")[0]) for count in counts.split(","))
    node_count = int(environment.get("SLURM_STEP_NUM_NODES", 1))
    return -(-int(environment["SLURM_STEP_NUM_TASKS"]) // node_count)


def _count_gpus_per_task(environment: Mapping[str, str]) -> int:
    """Returns 0 if the job did not request a count."""
    for name, pattern in _PER_TASK_PATTERNS.items():
        if match := re.search(pattern, environment.get(name, "")):
            return int(match[1])
    return 0

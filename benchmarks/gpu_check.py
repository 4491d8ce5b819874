"""Every check that needs a GPU: its tests, the step with its profile, and the whole command.

It needs the `dev` and `torch` extras, and no network. A stage that fails or times out does not stop
the others, and the timeouts add up to less than ten minutes.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

_SPEED = "benchmarks.speed --models vit_base_patch16_224:224 --parts"
_STAGES = {
    "pytest -m gpu -n 8 --tb=short tests/test_gpu.py": 130,
    f"{_SPEED} training": 150,
    f"{_SPEED} run --eager-epochs 2": 300,
}
"""The timeout of each module's command line, in seconds."""


def run_stage(command: str, timeout: float) -> str:
    print(f"\n== python -m {command}", flush=True)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *command.split()],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},  # Processes share the GPU.
        start_new_session=True,
    ) as process:
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return f"timed out after {timeout} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    # In another process, since JAX would keep its memory on the GPU.
    probe = "import jax; raise SystemExit(jax.default_backend() != 'gpu')"
    if subprocess.run([sys.executable, "-c", probe]).returncode:
        sys.exit("JAX finds no GPU. Install the cuda12 or cuda13 extra.")
    results = {command: run_stage(command, timeout) for command, timeout in _STAGES.items()}
    print("", *(f"{result}: {command}" for command, result in results.items()), sep="\n")
    sys.exit(set(results.values()) != {"passed"})

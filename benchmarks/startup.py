"""Times the demo from cold caches: until its first step begins, and until it exits.

Several checkouts alternate, in one environment. The pretrained weights are on disk.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The step is the only program that is called through `Compiled`.
_DEMO = """
import sys, time, jax
from biacnet_jax.cli import main
call = jax.stages.Compiled.__call__
def call_and_report(*arguments):
    jax.stages.Compiled.__call__ = call
    print(time.time())
    return call(*arguments)
jax.stages.Compiled.__call__ = call_and_report
sys.exit(main(["train", "--config", "demo", "--out", sys.argv[1]]))
"""


def time_demo(checkout: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"BIACNET_CACHE": f"{directory}/cache"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command, start = [sys.executable, "-c", _DEMO, f"{directory}/run"], time.time()
        output = subprocess.check_output(
            command, cwd=checkout, env=environment, stderr=subprocess.DEVNULL
        )
        return float(output.split()[0]) - start, time.time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[Path(__file__).parents[1]])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [list(map(time_demo, options.checkouts)) for _ in range(options.rounds)]
    for checkout, timings in zip(options.checkouts, zip(*rounds, strict=True), strict=True):
        first_step, total = map(statistics.median, zip(*timings, strict=True))
        print(f"{checkout}: first step after {first_step:.1f} s, exit after {total:.1f} s")

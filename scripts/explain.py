"""The same program as `biacnet explain`."""

import sys

from biacnet_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["explain", *sys.argv[1:]]))

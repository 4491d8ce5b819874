"""The same program as `biacnet export`."""

import sys

from biacnet_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["export", *sys.argv[1:]]))

"""The same program as `biacnet embed`."""

import sys

from biacnet_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["embed", *sys.argv[1:]]))

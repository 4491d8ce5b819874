"""The same program as `biacnet study`."""

import sys

from biacnet_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["study", *sys.argv[1:]]))

"""The same program as `biacnet compare`."""

import sys

from biacnet_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["compare", *sys.argv[1:]]))

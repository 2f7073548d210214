"""`python -m jax_cluster` runs a small transformer block on this machine, and checks it against `jax.nn`."""

import sys

from jax_cluster._self_check import main

if __name__ == "__main__":
    sys.exit(main())

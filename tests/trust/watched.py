"""The process that compute-sanitizer watches. It only loads a compiled program and runs it."""

import pathlib
import pickle
import sys

import jax
from jax.experimental import serialize_executable

import jax_cluster  # noqa: F401 (registers the kernels' handlers)


def save(path, function, arguments):
    """Compiles here, where it is quick. Returns a function that reads what the watched process computed."""
    leaves, argument_tree = jax.tree.flatten(arguments)
    traced = jax.jit(lambda *leaves: function(*argument_tree.unflatten(leaves))).trace(*leaves)
    path.write_bytes(pickle.dumps((serialize_executable.serialize(traced.lower().compile()), leaves)))

    def take_results():
        results = path.with_suffix(".results")
        try:
            return pickle.loads(results.read_bytes())
        finally:
            results.unlink()

    return take_results


def main(path):
    program, leaves = pickle.loads(path.read_bytes())
    run = serialize_executable.deserialize_and_load(*program, execution_devices=jax.devices()[:1])
    print("loaded", flush=True)
    path.with_suffix(".results").write_bytes(pickle.dumps(jax.device_get(run(*leaves))))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))

"""What users have stored still loads. The release wrote `released_pickles.json`, in pickle's text protocol."""

import json
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster
from jax_cluster._runtime.tuning.search import Tuned

RELEASED = json.loads(pathlib.Path(__file__).with_name("released_pickles.json").read_text())
VALUES = [
    jax_cluster.KVCache(1, 2, 3, None, "HND"),
    jax_cluster.MatmulConfig(tile_m=64),
    jax_cluster.AttentionConfig(stages=3),
    jax_cluster.DeviceInfo(name="cpu"),
    jax_cluster.FallbackWarning("why"),
    Tuned("call", None, 1.0, 2.0),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_released_pickle_loads(value):
    for stored in RELEASED[type(value).__name__].encode(), pickle.dumps(value):
        loaded = pickle.loads(stored)
        assert type(loaded) is type(value) and repr(loaded) == repr(value)


def test_a_pickle_may_be_the_first_to_import_the_package():
    result = subprocess.run(
        [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer))"],
        input=RELEASED["Tuned"],
        cwd=pathlib.Path(jax_cluster.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == repr(VALUES[-1]), result.stderr


def test_users_still_name_the_cache_in_their_exports():
    """The release registered no name, so users chose their own. JAX refuses a second one for the same class."""
    jax.export.register_pytree_node_serialization(
        jax_cluster.KVCache,
        serialized_name="their.KVCache",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )
    cache = jax_cluster.KVCache(*jnp.ones((2, 1, 2, 8, 4)), layout="HND")
    stored = jax.export.export(jax.jit(lambda cache: cache))(cache).serialize()
    loaded = jax.export.deserialize(stored).call(cache)
    assert loaded.layout == "HND"
    assert jax.tree.structure(cache).node_data()[1] == ("HND",)  # What the release gave them to store.
    np.testing.assert_array_equal(loaded.v, cache.v)

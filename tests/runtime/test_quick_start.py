"""What keeps a first call, and a call outside `jit`, quick."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster
from jax_cluster._runtime import dispatch
from tests.support.compiled import lower_for_h100

X = np.float32(np.random.default_rng(0).normal(size=(2, 8, 2, 16)))
CALLS = {
    "matmul": lambda x: jax_cluster.matmul(x, x, transpose_b=True, activation="gelu", out_dtype=jnp.float32),
    "dot_general": lambda x: jax_cluster.dot_general(x, x, (((3,), (3,)), ((0,), (0,)))),
    "attention": lambda x: jax_cluster.dot_product_attention(x, x, x, scale=0.5, local_window_size=(2, 0)),
    "decode": lambda x: jax_cluster.decode_attention(x, jax_cluster.KVCache(x, x), jnp.array([8, 8])),
}


@pytest.mark.filterwarnings("ignore::jax_cluster.FallbackWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_is_not_traced_again(name):
    with dispatch.recorded_decisions() as decisions:
        _, second = (CALLS[name](jnp.asarray(x)) for x in (2 * X, X))
    assert len(decisions) == 1
    np.testing.assert_allclose(second, jax.jit(CALLS[name])(X), atol=1e-5)


def test_a_function_that_closes_over_something_new_is_traced_again():
    x, shift = jnp.ones((2, 2)), [0]
    activation = lambda y: y + shift[0]
    for shift[0] in (1, 2):
        assert (jax_cluster.matmul(x, x, activation=activation, implementation="xla") == 2 + shift[0]).all()


def test_equal_numbers_of_another_type_are_checked_again():
    attend = functools.partial(jax_cluster.dot_product_attention, *[jnp.asarray(X)] * 3, implementation="xla")
    attend(local_window_size=(1, 0))
    with pytest.raises(TypeError, match="local_window_size"):
        attend(local_window_size=(1.0, 0))


def test_a_kernels_bytes_do_not_depend_on_what_came_before_or_on_its_caller():
    """JAX's persistent cache would miss."""
    matmul = functools.partial(jax_cluster.matmul, implementation="kernel")

    def kernel(function, depth):
        jax.clear_caches()
        x = jax.ShapeDtypeStruct((depth, depth), jnp.bfloat16)
        return re.findall(r'module = "(.*?)", ', lower_for_h100(function, x).as_text())

    first, other = (kernel(lambda x: matmul(x, x), depth) for depth in (64, 128))
    assert first == kernel(lambda x: -matmul(x, x), 64) != other

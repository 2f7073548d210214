"""`einsum` against `jnp.einsum`, on small integers."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import einsum, quantize
from tests.ops.matmul.cases import F32, assert_same, integers

SIZES = {"b": 2, "t": 24, "d": 16, "n": 3, "h": 8}


@pytest.mark.parametrize("subscripts", ["btd,dnh->btnh", "btnh,nhd->dtb", "btd,bhd->bth", "td,dh,hn->tn"])
def test_values_and_gradients(subscripts, implementation):
    shapes = [[SIZES[axis] for axis in term] for term in subscripts.split("->")[0].split(",")]
    operands = [integers(seed, shape, bound=1) for seed, shape in enumerate(shapes)]

    def with_gradients(function):
        out, pull_back = jax.vjp(functools.partial(function, subscripts), *operands)
        return out, pull_back(jnp.sign(out))

    jax.clear_caches()  # `jnp.einsum` remembers the back end of its last trace.
    ours = jax.jit(lambda: with_gradients(functools.partial(einsum, implementation=implementation)))()
    jax.tree.map(assert_same, ours, with_gradients(jnp.einsum))


def test_it_takes_the_keywords_and_the_lists_of_jnp():
    a, b = integers(0, (4, 8)), integers(1, (8, 2))
    arguments, how = (a, [0, 1], b, [1, 2]), {"preferred_element_type": F32, "optimize": "greedy"}
    assert_same(einsum(*arguments, **how, implementation="xla"), jnp.einsum(*arguments, **how))


def test_what_the_kernel_cannot_take_is_named():
    x = jnp.ones((8, 8))
    with pytest.raises(ValueError, match="the operands are float32"):
        einsum("ij,jk", x, x, implementation="kernel")
    with pytest.raises(TypeError, match="cannot be a Quantized"):
        einsum("ij,jk", x, quantize(x, jnp.int8, block=(None, 1)))

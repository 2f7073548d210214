"""Loops that take a kernel's in-place operand from a stack, or put its in-place result on one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_step, dot_product_attention, linear_cross_entropy, ragged_dot
from jax_cluster._runtime import dispatch, extension
from tests.runtime.transforms.helpers import assert_alike, normal, with_gradients
from tests.support.compiled import compile_for_h100

POOL, TOKEN, LENGTHS = (
    normal(0, 3, 2, 64, 4, 64),
    normal(1, 3, 2, 1, 4, 64),
    np.int32([[5, 64], [1, 9], [33, 2]]),
)
ROWS, WEIGHTS = normal(2, 3, 64, 64), normal(3, 3, 2, 64, 64)


def step(new, k, v, lengths):
    return decode_step(new, new, new, KVCache(k, v), lengths, implementation="kernel")


def append(new, k, v, lengths):
    return KVCache(k, v).append(new, new, lengths[:, None] - 1)


def loss(x, w):
    """The pullback holds the weight's float32 gradient."""
    mean = lambda x, w: linear_cross_entropy(x, w, np.arange(64), implementation="kernel")
    return jax.tree.leaves(jax.vjp(mean, x, w))


def grouped(lhs, rhs, lengths):
    return with_gradients(lambda lhs, rhs: ragged_dot(lhs, rhs, lengths, implementation="kernel"))(lhs, rhs)


def attention(query, key):
    return with_gradients(lambda q, k: dot_product_attention(q, k, k, implementation="kernel"))(query, key)


BODIES = {
    step: (TOKEN, POOL, -POOL, LENGTHS),
    append: (TOKEN, POOL, -POOL, LENGTHS),
    loss: (ROWS, WEIGHTS[:, 0]),
    grouped: (ROWS, WEIGHTS, LENGTHS),
    attention: (POOL, -POOL),
}


def looped(body):
    return lambda *stacks: jax.lax.map(lambda arrays: body(*arrays), stacks)


def sliced_in_place_buffers(hlo):
    """Of the calls that XLA has fused with slices, the aliased operands and results that are such slices."""
    for fusion in re.findall(r"(?ms)^%dynamic-slice-fusion.*?^}", hlo):
        for operands, aliases in re.findall(
            r"custom-call\((.*?)\).*output_to_operand_aliasing=(\S.*?\)})", fusion
        ):
            names = re.findall(r"%[\w.-]+", operands)
            for result, operand in re.findall(r"{(\d*)}: \((\d+)", aliases):
                is_parameter = re.search(rf"{re.escape(names[int(operand)])} = \S+ parameter", fusion)
                element = re.search(rf"(%\S+) = \S+ get-tuple-element\(\S+\), index={result}\b", fusion)
                root = re.search(r"ROOT .*", fusion)[0]
                if not is_parameter or not ("custom-call(" in root or (element and element[1] in root)):
                    yield names[int(operand)]


@pytest.mark.parametrize("body", [step, append, loss])
def test_xla_keeps_operand_and_result_in_one_buffer(body, monkeypatch):
    if body is not loss and extension.obstacle():
        pytest.skip(extension.obstacle())
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    hlo = compile_for_h100(looped(body), *BODIES[body]).as_text()
    assert "output_to_operand_aliasing" in hlo
    assert not list(sliced_in_place_buffers(hlo))


@pytest.mark.gpu
@pytest.mark.parametrize("body", BODIES)
def test_a_loop_gives_what_its_steps_give(body):
    steps = [jax.jit(body)(*(stack[i] for stack in BODIES[body])) for i in range(3)]
    assert_alike(jax.jit(looped(body))(*BODIES[body]), jax.tree.map(lambda *x: jnp.stack(x), *steps))

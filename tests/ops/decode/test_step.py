"""decode_step against the oracle."""

import dataclasses
import re

import jax
import numpy as np
import pytest

from jax_cluster import KVCache, decode_step
from tests.ops.decode.cases import BF16, F16, F32, FP8, INT8, Case, check_step, rope_tables
from tests.support.compiled import lower_for_h100

STEPS = [
    (Case(), None, "neox"),
    (Case(capacity=20_000, dim=64), rope_tables(400, 64), "neox"),
    (Case(page_size=None, dtype=F16, layout="HND", layers=3), rope_tables(100, 128, F16), "gptj"),
    (Case(cache_dtype=FP8, scaled=True, tokens=3, dim=96), rope_tables(400, 22, BF16), "neox"),
    (Case(cache_dtype=INT8, layers=2, bad_pages=True, tokens=20, page_size=8), rope_tables(400, 6), "gptj"),
    (
        Case(tokens=9, mask="tree", query_lengths=(9, 4, 0), window=5, cache_dtype=F16),
        rope_tables(400, 64),
        "neox",
    ),
    (
        Case(lengths=(0, -7, 2**31 - 1, 98, 2), capacity=96, tokens=4, scaled=True),
        rope_tables(50, 128),
        "neox",
    ),
]


@pytest.mark.parametrize("case, rope, style", STEPS, ids=[str(case) for case, *_ in STEPS])
def test_step(case, rope, style, implementation):
    check_step(case, implementation, rope, style)


def test_float32():
    check_step(Case(dtype=F32, tokens=2, dim=20, page_size=5), "xla", rope_tables(400, 10))


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("dim", [128, 256])
def test_a_batch_that_fills_the_chip(dim):
    case = Case(lengths=tuple(range(1, 900, 9)), heads=16, kv_heads=4, dim=dim, tokens=2)
    check_step(case, "kernel", rope_tables(1000, dim))


@pytest.mark.parametrize(
    ("case", "rope"),
    [
        (Case(tokens=3, query_lengths=(3, 1, 2), cache_dtype=FP8, scaled=True), rope_tables(400, 64)),
        (Case(heads=3, kv_heads=3, dim=64), None),
        (
            Case(tokens=2, query_lengths=(2, 1, 2), packed=True, kv_heads=1, dim=192, value_dim=128),
            rope_tables(400, 64),
        ),
    ],
    ids=["rope", "no rope", "latent"],
)
def test_query_key_and_value_in_one_array(case, rope, implementation):
    check_step(dataclasses.replace(case, joined=True), implementation, rope)


def step_on(heads, k, v):
    lengths, rope = np.full(len(k), 9), rope_tables(64, 128)
    return decode_step(heads, None, None, KVCache(k, v), lengths, rope=rope, implementation="kernel")


def test_xqa_reads_the_one_array_where_it_is():
    heads, pool = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((4, 12, 128), (4, 64, 2, 128)))
    lowered = lower_for_h100(step_on, heads, pool, pool).as_text()
    (names,) = re.findall(r'operands = "(.*?)"', lowered)
    assert {"joined", "query", "key", "value"} & set(names.split()) == {"joined"}


def test_the_one_array_must_have_whole_groups():
    heads, pool = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((4, 7, 128), (4, 64, 2, 128)))
    with pytest.raises(ValueError, match="a multiple of the cache's 2 heads and then 4 more"):
        jax.eval_shape(step_on, heads, pool, pool)

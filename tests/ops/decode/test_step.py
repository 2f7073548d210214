"""decode_step against the oracle."""

import pytest

from tests.ops.decode.cases import BF16, F16, F32, FP8, INT8, Case, check_step, rope_tables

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

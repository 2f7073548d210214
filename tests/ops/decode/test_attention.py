"""decode_attention against the oracle: the definition on any machine, and the kernel on a GPU."""

import dataclasses

import numpy as np
import pytest

from jax_cluster._ops.decode import reference
from tests.ops.decode.cases import BF16, F16, F32, FP8, INT8, Case, check_attention

OPTIONS = [
    Case(),
    Case(page_size=None, dtype=F16, heads=9, kv_heads=3, dim=64),
    Case(page_size=8, layout="HND", dim=96, layers=3, scaled=True),
    Case(page_size=24, cache_dtype=FP8, scaled=True, scale=-0.2),
    Case(page_size=None, layout="HND", cache_dtype=INT8, layers=2),
    Case(cache_dtype=F16, sinks=BF16, soft_cap=2.0),
    Case(window=0),
    Case(window=100, tokens=5, sinks=F32),
    Case(window=2**31 - 1, tokens=2),
    Case(window=-1, sinks=F16),
    Case(lengths=(300, 2, 70, 0, 9), tokens=4, query_lengths=(2, 4, 0, 3, 99)),
    Case(lengths=(300, 3, 70), tokens=7, mask="shared tree"),
    Case(lengths=(300, 20, 70), tokens=13, mask="tree", query_lengths=(13, 6, -4), window=2),
    Case(lengths=(130, 5, 70), tokens=20, mask="random", window=30, soft_cap=30.0),
    Case(lengths=(200, 64), tokens=64, mask="tree", heads=4),
    Case(lengths=(200, 80), tokens=70, heads=4),
    Case(bad_pages=True, page_size=8, tokens=3),
    Case(lengths=(0, -7, -(2**31), 2**31 - 1, 98, 50), capacity=96, tokens=4),
    Case(lengths=(2**31 - 1, 110, 500), capacity=100, page_size=None, tokens=3, window=20, mask="tree"),
]


@pytest.mark.parametrize("case", OPTIONS, ids=str)
def test_options(case, implementation):
    check_attention(case, implementation)


@pytest.mark.parametrize(
    "case", [Case(dtype=F32, tokens=3, dim=20, page_size=5), Case(dtype=F32, cache_dtype=FP8)], ids=str
)
def test_float32(case):
    check_attention(case, "xla")


@pytest.mark.parametrize("rows", [1, 8])
def test_the_sums_that_give_a_gpu_its_scores(rows):
    rng = np.random.default_rng(0)
    query, keys = (rng.integers(-99, 99, (2, 3, size, 24)) for size in (rows, 50))
    got = reference._summed_scores(query.astype(BF16), keys.astype(BF16))
    np.testing.assert_array_equal(got, query @ keys.mT)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("case", OPTIONS, ids=str)
def test_options_when_divided_by_length(case):
    """With room for long sequences, the blocks share out the tiles."""
    check_attention(dataclasses.replace(case, capacity=20_000), "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("cache_dtype", [BF16, F16, FP8, INT8])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
@pytest.mark.parametrize("tokens", [1, 4])
def test_every_kernel(cache_dtype, dim, tokens):
    case = Case(lengths=(1500, 17, 0, 2222), capacity=50_000, heads=32, kv_heads=8, seed=dim)
    check_attention(dataclasses.replace(case, cache_dtype=cache_dtype, dim=dim, tokens=tokens), "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("page_size", [8, 32, 64, 128, 256, None])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pages(page_size, layout):
    check_attention(Case(lengths=(9001, 255, 1025), page_size=page_size, layout=layout), "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(
    "heads, kv_heads, tokens",
    [
        (32, 32, 1),
        (28, 4, 1),
        (40, 8, 1),
        (9, 3, 1),
        (64, 1, 1),
        (11, 11, 2),
        (60, 12, 3),
        (64, 1, 64),
        (35, 7, 9),
    ],
)
def test_head_groups(heads, kv_heads, tokens):
    case = Case(
        lengths=(700, 64, 130), capacity=30_000, heads=heads, kv_heads=kv_heads, tokens=tokens, dim=64
    )
    check_attention(case, "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("page_size", [8, None])
def test_the_longest_tile(page_size):
    """256 tokens: 32 copies, or one of the largest size."""
    case = Case(lengths=(70_000, 255, 1025), kv_heads=1, dim=64, cache_dtype=FP8, window=60_000)
    check_attention(dataclasses.replace(case, page_size=page_size, bad_pages=True), "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("num_splits", [1, 2, 3, 8, 32, 500])
def test_fixed_splits(num_splits):
    check_attention(Case(lengths=(40_000, 100, 0), num_splits=num_splits, sinks=F32, tokens=2), "kernel")


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("longest", [16, 70])
@pytest.mark.parametrize("cache_dtype", [BF16, FP8])
def test_many_short_sequences(longest, cache_dtype):
    """They keep the ring full, which exposes a slot that is released too early."""
    lengths = tuple(np.random.default_rng(0).integers(0, longest, 1000).tolist())
    check_attention(Case(lengths=lengths, heads=8, kv_heads=8, dim=64, cache_dtype=cache_dtype), "kernel")


def random_case(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    batch, tokens, kv_heads = pick(1, 2, 5, 19), pick(1, 1, 2, 5, 17), pick(1, 2, 3, 4, 6, 8, 16)
    dtype, cache_dtype = pick((BF16, BF16), (F16, F16), (BF16, FP8), (F16, FP8), (BF16, INT8), (BF16, F16))
    page_size = pick(None, 8, 16, 40, 64, 256)
    return Case(
        lengths=tuple(rng.integers(1, 4000 // batch, batch).tolist()),
        tokens=tokens,
        heads=kv_heads * pick(1, 2, 3, 8),
        kv_heads=kv_heads,
        dim=pick(64, 96, 128, 256),
        page_size=page_size,
        capacity=page_size and pick(None, 100_000),
        layout=pick("NHD", "HND"),
        dtype=dtype,
        cache_dtype=cache_dtype,
        layers=pick(None, 2),
        scaled=pick(False, True),
        query_lengths=pick(None, tuple(rng.integers(0, tokens + 1, batch).tolist())),
        mask=pick(None, "tree", "random"),
        window=pick(None, None, 3, 150),
        soft_cap=pick(None, None, 5.0),
        sinks=pick(None, F32),
        bad_pages=pick(False, False, True),
        num_splits=pick(None, None, None, 4),
        seed=seed,
    )


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("seed", range(40))
def test_random_combinations(seed):
    check_attention(random_case(seed), "kernel")

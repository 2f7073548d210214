"""Packed batches, latent caches and the other calls that only the paged kernel takes."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_attention, decode_step
from jax_cluster._runtime import hardware
from tests.ops.attention.interpreter import interpreted
from tests.ops.decode import oracle
from tests.ops.decode.cases import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    Case,
    check_attention,
    check_step,
    inputs,
    normal,
    on_both,
    random_paged_case,
    rope_tables,
)

latent = functools.partial(Case, kv_heads=1, dim=576, value_dim=512)
# Between them they take each branch of the kernel, on a chip of three SMs.
CASES = {
    "mixed batch": Case(
        lengths=(0, 1900, 140, 7, 1),
        tokens=50,
        query_lengths=(0, 1, 50, 0, 3),
        packed=True,
        heads=3,
        kv_heads=1,
        bad_pages=True,
        sinks=F32,
        layers=2,
    ),
    "8-bit drafts in a window": Case(
        lengths=(300, 8),
        tokens=13,
        query_lengths=(13, 6),
        mask="random",
        window=150,
        heads=24,
        dim=80,
        cache_dtype=FP8,
        scaled=True,
        layout="HND",
        soft_cap=5.0,
    ),
    "latent": latent(lengths=(200, 3), heads=16, dim=192, value_dim=136, window=99, num_splits=2, dtype=F16),
    # The first token sees all of its last tile but one slot.
    "three parts": latent(lengths=(192, 70), tokens=2, heads=8, dim=192, value_dim=128, num_splits=3),
}
MORE_CASES = {
    "a chunk that starts inside a page": Case(lengths=(137,), tokens=100, query_lengths=(100,), packed=True),
    "latent drafts": latent(lengths=(130, 3), heads=128, tokens=2, mask="tree", cache_dtype=INT8, scale=0.1),
    "garbage lengths": Case(
        lengths=(0, -7, -(2**31), 2**31 - 1, 98, 2),
        capacity=96,
        tokens=4,
        query_lengths=(4,) * 6,
        packed=True,
    ),
}


@on_both
@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_attention(name, implementation):
    check_attention((CASES | MORE_CASES)[name], implementation)


@pytest.mark.parametrize("name", CASES)
def test_interpreted(name, monkeypatch):
    monkeypatch.setattr(hardware, "H100", dataclasses.replace(hardware.H100, sm_count=3))
    check_attention(CASES[name], "kernel", run=interpreted)
    jax.clear_caches()  # Traced kernels hold the number of SMs.


@on_both
@pytest.mark.parametrize(
    "case, rope, style, with_positions",
    [
        (CASES["mixed batch"], rope_tables(400, 64), "neox", True),
        (MORE_CASES["garbage lengths"], rope_tables(50, 128), "neox", False),
        (MORE_CASES["latent drafts"], rope_tables(400, 48), "gptj", False),
        (Case(tokens=5, mask="tree", window=2), rope_tables(400, 64), "gptj", True),
    ],
    ids=["positions", "garbage lengths", "latent", "positions on XQA"],
)
def test_step(case, rope, style, with_positions, implementation):
    check_step(case, implementation, rope, style, with_positions)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_combinations(seed):
    check_attention(random_paged_case(seed), "kernel")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [*range(16, 257, 16), 512])
def test_every_head_dimension(dim):
    check_attention(
        Case(lengths=(1500, 17, 0), tokens=20, query_lengths=(1, 17, 0), packed=True, dim=dim), "kernel"
    )


@on_both
def test_gaps_and_garbage_in_query_starts(implementation):
    """All logits are equal, and a token's value is its row, so its output is the mean of the rows that it sees."""
    zeros, rows = np.zeros((160, 1, 64), BF16), np.arange(160.0)
    value = np.broadcast_to(rows[:, None, None], zeros.shape).astype(BF16)
    cache = jax.tree.map(lambda pool: pool + np.nan, KVCache.zeros(5, 160, 1, 64, BF16))
    step = jax.jit(functools.partial(decode_step, out_dtype=F32, implementation=implementation))
    for given, meant in [
        ([0, 0, 1, 130, 130, 131], [0, 0, 1, 130, 130, 131]),
        ([-5, 9, 2, -(2**31), 2**31 - 1, 40], [0, 9, 9, 9, 160, 160]),
        ([7, 0, 0, 0, 0, 0], [7] * 6),
    ]:
        output, after = step(zeros, zeros, value, cache, np.diff(meant), query_starts=np.int32(given))
        expected, stored = np.zeros(160), np.full((5, 160), np.nan)
        for sequence, (start, end) in enumerate(itertools.pairwise(meant)):
            expected[start:end], stored[sequence, : end - start] = (
                (start + rows[start:end]) / 2,
                rows[start:end],
            )
        np.testing.assert_allclose(output[:, 0, 0], expected, rtol=1e-5)
        np.testing.assert_array_equal(oracle.wide(after.v)[:, :, 0, 0], stored)


@on_both
def test_a_packed_batch_of_no_sequences(implementation):
    query, cache = np.ones((3, 1, 64), BF16), KVCache.zeros(2, 8, 1, 64, BF16, value_dim=16)
    output = decode_attention(
        query, cache, [], np.zeros((0, 2), int), query_starts=[1], implementation=implementation
    )
    np.testing.assert_array_equal(oracle.wide(output), np.zeros((3, 1, 16)), strict=True)


@on_both
def test_vmap_gives_each_packed_batch_its_own_pool(implementation):
    query, cache, lengths, table, _ = inputs(Case(lengths=(40, 9), tokens=4, heads=2, dim=64))
    starts, scales = np.int32([[0, 1, 4], [1, 3, 3]]), np.float32([0.1, 0.3])

    def step(query, starts, scale):
        options = {"query_starts": starts, "scale": scale, "num_splits": 1, "implementation": implementation}
        return decode_step(query, query, -query, cache, lengths, table, **options)

    together = jax.jit(jax.vmap(step))(query, starts, scales)
    apart = jax.tree.map(lambda *x: np.stack(x), *map(jax.jit(step), query, starts, scales))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(oracle.wide(x), oracle.wide(y)), together, apart)


@pytest.mark.parametrize(
    "implementation, dtype", [("xla", F32), pytest.param("kernel", BF16, marks=pytest.mark.gpu)]
)
def test_a_latent_cache_gives_deepseeks_attention_with_its_keys_and_values_expanded(implementation, dtype):
    rng, (tokens, heads, rank, plain_dims, rope_dims) = np.random.default_rng(0), (70, 16, 512, 128, 64)
    draw = lambda *shape, deviation=1.0: oracle.wide(normal(rng, shape, dtype, deviation))
    latents, key_rope = draw(tokens, rank), draw(tokens, 1, rope_dims)
    query_plain, query_rope = draw(tokens, heads, plain_dims), draw(tokens, heads, rope_dims)
    up_keys, up_values = draw(2, heads, rank, plain_dims, deviation=rank**-0.5)
    rope, scale = rope_tables(tokens, rope_dims), (plain_dims + rope_dims) ** -0.5

    rotate = lambda x: np.stack([oracle.rotated(heads, t, rope, "gptj") for t, heads in enumerate(x)])
    query = np.concatenate([query_plain, rotate(query_rope)], axis=2).swapaxes(0, 1)
    keys = np.concatenate([latents @ up_keys, rotate(key_rope).swapaxes(0, 1).repeat(heads, 0)], axis=2)
    weights = np.exp(query @ keys.mT * scale) * np.tri(tokens)
    expected = weights / weights.sum(2, keepdims=True) @ (latents @ up_values)

    absorbed = np.concatenate([np.einsum("tnd,nrd->tnr", query_plain, up_keys), query_rope], axis=2)
    key = np.concatenate([latents[:, None], key_rope], axis=2)
    cache = KVCache.zeros(2, 64, 1, rank + rope_dims, dtype, value_dim=rank)
    new = (jnp.asarray(x[None].astype(dtype)) for x in (absorbed, key))
    options = {"rope": rope, "rope_style": "gptj", "scale": scale, "implementation": implementation}
    output, _ = decode_step(*new, None, cache, [tokens], [[1, 0]], **options)
    ours = oracle.wide(output[0]).swapaxes(0, 1) @ up_values
    error = np.linalg.norm(ours - expected, axis=2) / np.linalg.norm(expected, axis=2)
    assert error.max() < (2 * float(jnp.finfo(BF16).eps) if dtype == BF16 else 1e-5)

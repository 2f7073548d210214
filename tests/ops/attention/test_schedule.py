"""The tiles that a mask lets a kernel skip or leave unmasked, and how jobs are dealt to blocks."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.schedule import goes_by_head, schedule
from jax_cluster._ops.attention.kernel.tiling import Tiling
from jax_cluster._ops.attention.operands import Operands, Options

B, N = 2, 2


def random_call(seed):
    """Operands and options, and the [B, N, T, S] visibility that they stand for."""
    rng = np.random.default_rng(seed)
    T, S = rng.choice([40, 256, 700], 2).tolist()
    query, key = np.arange(T)[:, None], np.arange(S)
    low, high = int(rng.choice([-T, rng.integers(-T, S)])), int(rng.choice([S, rng.integers(-T, S)]))
    visible = np.broadcast_to((low <= key - query) & (key - query <= high), (B, N, T, S))
    arrays = {}
    if seed % 2:
        arrays |= {"query_lengths": rng.integers(0, T + 1, B), "key_lengths": rng.integers(0, S + 1, B)}
        visible = visible & (query < arrays["query_lengths"][:, None, None, None])
        visible = visible & (key < arrays["key_lengths"][:, None, None, None])
    if seed % 3 == 1:
        arrays |= {"query_segments": query.T // 300, "key_segments": key[None] // 333}
        visible = visible & (query // 300 == key // 333)
    if seed % 3 == 2:
        arrays["mask"] = np.stack([query + 100 > key, query < key + 300])[None]
        visible = visible & arrays["mask"]
    operands = Operands(None, None, None, **{name: jnp.asarray(x) for name, x in arrays.items()})
    return operands, Options(scale=1.0, band=(low, high)), visible


@pytest.mark.parametrize("keys_are_rows", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_spans_cover_what_is_visible(seed, keys_are_rows):
    operands, options, visible = random_call(seed)
    visible = visible.swapaxes(2, 3) if keys_are_rows else visible
    tiling = Tiling(*visible.shape, 128 if keys_are_rows else 192, 64, keys_are_rows)
    spans = [
        np.broadcast_to(x, (B, N, len(tiling.first_rows))) for x in Mask.of(operands, options, tiling).spans()
    ]
    for b, n, (r, row) in itertools.product(range(B), range(N), enumerate(tiling.first_rows)):
        start, stop, clear_start, clear_stop = (x[b, n, r] for x in spans)
        rows = visible[b, n, max(row, 0) : row + tiling.row_tile]
        assert 0 <= start < stop <= tiling.column_tiles
        assert not rows[:, : start * 64].any() and not rows[:, stop * 64 :].any()
        for tile in range(max(start, clear_start), min(stop, clear_stop)):
            assert rows[:, tile * 64 : tile * 64 + 64].sum() == len(rows) * 64


@pytest.mark.parametrize(
    "arrays", [{}, {"mask": np.tri(512, dtype=bool)[None, None]}, {"band": np.int32([[-512, 0]])}], ids=list
)
def test_a_causal_mask_skips_half_and_masks_the_diagonal(arrays):
    band = None if "band" in arrays else (-512, 512 if arrays else 0)
    operands = Operands(None, None, None, **{name: jnp.asarray(x) for name, x in arrays.items()})
    spans = Mask.of(operands, Options(scale=1.0, band=band), Tiling(1, 1, 512, 512, 128, 128)).spans()
    assert np.ravel(spans.stop - spans.start).tolist() == [1, 2, 3, 4]
    assert np.ravel(np.maximum(spans.clear_stop - spans.clear_start, 0)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("how", [{}, {"in_step": True}, {"owners": (1, 7)}], ids=list)
def test_every_job_is_dealt_once_and_evenly(traced, how):
    lengths = jnp.full(3, 4096) if traced else None
    tiling = Tiling(3, 21, 4096, 4096, 128, 128, keys_are_rows=True)
    mask = Mask.of(
        Operands(None, None, None, key_lengths=lengths), Options(scale=1.0, band=(-4096, 0)), tiling
    )
    plan = schedule(mask, heads=21, blocks=50, bytes_per_head=1 << 21, **how)
    lists = [np.asarray(plan.fields)[block, : plan.counts[block]] for block in range(plan.blocks)]
    dealt = sorted(map(tuple, np.concatenate(lists)[:, :3].tolist()))
    assert dealt == list(itertools.product(range(3), range(21), range(0, 4096, 128)))
    if "owners" in how:
        homes = {(head // 3, row, block) for block, jobs in enumerate(lists) for _, head, row, *_ in jobs}
        assert len(homes) == 7 * 32
    else:
        loads = [(jobs[:, 4] - jobs[:, 3]).sum() for jobs in lists]
        assert max(loads) < 1.07 * np.mean(loads)


@pytest.mark.parametrize("keys_are_rows", [False, True])
def test_spans_are_exact_for_every_end_of_a_band(keys_are_rows):
    """An error of one shows only where an end meets a tile's corner."""
    size, tile = 256, 64
    distance = np.arange(size) - np.arange(size)[:, None]
    for end in range(-size, size + 1):
        for low, high in ((end, size), (-size, end)):
            visible = (low <= distance) & (distance <= high)
            tiles = (visible.T if keys_are_rows else visible).reshape(2, 2 * tile, 4, tile)
            tiling = Tiling(1, 1, size, size, 2 * tile, tile, keys_are_rows)
            spans = Mask.of(Operands(None, None, None), Options(scale=1.0, band=(low, high)), tiling).spans()
            start, stop, clear_start, clear_stop = (x.reshape(2, 1) for x in spans)
            some, every, index = tiles.any(axis=(1, 3)), tiles.all(axis=(1, 3)), np.arange(4)
            some[~some.any(axis=1), 0] = True  # A job with no keys still takes one step.
            np.testing.assert_array_equal((start <= index) & (index < stop), some, f"band {low, high}")
            np.testing.assert_array_equal(
                (clear_start <= index) & (index < clear_stop), every, f"band {low, high}"
            )


def dealt(operands, tiling, bytes_per_head=1 << 17, **how):
    """Each block's rows of the table."""
    mask = Mask.of(operands, Options(scale=1.0, band=(-tiling.rows, tiling.columns)), tiling)
    plan = schedule(mask, heads=tiling.heads, blocks=132, bytes_per_head=bytes_per_head, **how)
    return [np.asarray(plan.fields)[block, : plan.counts[block]] for block in range(plan.blocks)]


def test_examples_of_any_lengths_load_the_blocks_evenly():
    lengths = jnp.asarray(np.random.default_rng(0).integers(64, 513, 32))
    operands = Operands(None, None, None, query_lengths=lengths, key_lengths=lengths)
    lists = dealt(operands, Tiling(32, 12, 512, 512, 128, 128, keys_are_rows=True), in_step=True)
    assert len({tuple(work[:3]) for works in lists for work in works}) == 32 * 12 * 4
    loads = [(works[:, 4] - works[:, 3]).sum() for works in lists]
    assert max(loads) < 1.12 * np.mean(loads)


@pytest.mark.parametrize(("heads", "length"), [(16, 8192), (24, 6144), (48, 3072)])
def test_a_mask_array_keeps_few_heads_in_flight_and_the_blocks_even(heads, length):
    operands = Operands(None, None, None, mask=jnp.tri(length, dtype=bool)[None, None])
    tiling = Tiling(1, heads, length, length, 128, 64, keys_are_rows=True)
    lists = dealt(operands, tiling, bytes_per_head=1 << 25, in_step=True)
    assert len({tuple(work[:3]) for works in lists for work in works}) == heads * length // 128
    assert len({works[0, 1] for works in lists}) == heads // 2
    loads = [(works[:, 4] - works[:, 3]).sum() for works in lists]
    assert max(loads) < 1.02 * np.mean(loads)


@pytest.mark.parametrize("lengths", [None, jnp.full(8, 1024)], ids=["static", "traced"])
def test_examples_that_share_a_bias_go_head_by_head(lengths):
    operands = Operands(None, None, None, jnp.zeros((1, 16, 2, 2)), key_lengths=lengths)
    lists = dealt(operands, Tiling(8, 16, 1024, 1024, 128, 128), by_head=goes_by_head(operands))
    assert len({tuple(work[:3]) for works in lists for work in works}) == 8 * 16 * 8
    assert {works[0, 1] for works in lists} == {0, 1, 2}

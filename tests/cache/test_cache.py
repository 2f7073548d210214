"""KVCache's own methods."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache
from jax_cluster._runtime import dispatch
from tests.ops.decode import oracle
from tests.ops.decode.cases import BF16, F16, F32, FP8, INT8, Case, assert_stored, inputs, normal

layouts = pytest.mark.parametrize("layout", ["NHD", "HND"])
TABLE = np.array([[2, 0], [3, -1], [4, 1]])  # The pool has 4 pages of 4.


def tokens_of(cache, layer=None):
    """The first element of each slot of k, `[pages, page_size]`. v must be its negative."""
    k, v = (oracle.token_major(oracle.wide(pool), cache, layer) for pool in (cache.k, cache.v))
    np.testing.assert_array_equal(v, -k)
    np.testing.assert_array_equal(k, np.broadcast_to(k[..., :1, :1], k.shape))
    return k[..., 0, 0]


def heads(values):
    return np.broadcast_to(np.asarray(values, F32)[..., None, None], (*np.shape(values), 2, 8))


@layouts
def test_zeros(layout):
    cache = KVCache.zeros(5, 16, 2, 8, FP8, layers=3, k_scale=0.5, v_scale=np.ones((3, 2)), layout=layout)
    assert cache.k.shape == cache.v.shape == ((3, 5, 16, 2, 8) if layout == "NHD" else (3, 5, 2, 16, 8))
    assert [leaf.dtype for leaf in jax.tree.leaves(cache)] == [FP8, FP8, F32, F32]
    assert not oracle.wide(cache.k).any()
    assert jax.tree.map(jnp.shape, cache).layout == layout


def test_a_new_cache_can_be_donated():
    scale = jnp.float32(2)
    cache = KVCache.zeros(3, 4, 2, 8, BF16, k_scale=scale, v_scale=scale)
    append = jax.jit(KVCache.append, donate_argnums=0)
    after = append(cache, heads([[6]] * 3), heads([[-6]] * 3), np.array([[1]] * 3))
    assert cache.k.is_deleted() and not scale.is_deleted()
    np.testing.assert_array_equal(tokens_of(after), [[0, 3, 0, 0]] * 3)


@layouts
def test_append_drops_what_has_no_place(layout):
    slots = np.array([[0, 7, 8, -1], [3, 4, -4, 2**40], [0, 5, -(2**31), 2**31 - 1]])
    values = np.arange(1, 13).reshape(3, 4)
    cache = KVCache.zeros(4, 4, 2, 8, BF16, layers=2, layout=layout)
    cache = cache.append(heads(values), heads(-values), slots, TABLE, layer=jnp.int8(1))
    np.testing.assert_array_equal(tokens_of(cache, 0), 0)
    np.testing.assert_array_equal(
        tokens_of(cache, 1), [[0, 0, 0, 2], [0, 10, 0, 0], [1, 0, 0, 0], [0, 0, 0, 5]]
    )


def test_without_a_table_a_sequence_keeps_to_its_page():
    cache = KVCache.zeros(3, 2, 2, 8, F16).append(
        heads([[1, 2], [3, 4]]), heads([[-1, -2], [-3, -4]]), [[1, 2], [0, 2]]
    )
    np.testing.assert_array_equal(tokens_of(cache), [[0, 1], [3, 0], [0, 0]])


@pytest.mark.parametrize(
    "dtype, expected",
    [(FP8, [2.5, 448, -448, 448]), (INT8, [2, 127, -128, 127]), (F16, [2.5, 65504, -65504, 65504])],
)
def test_append_scales_and_saturates(dtype, expected):
    values = heads([[5, 1e9, -1e9, np.inf]])
    cache = KVCache.zeros(1, 4, 2, 8, dtype, k_scale=2, v_scale=[2, 2]).append(values, values, [[0, 1, 2, 3]])
    for pool in cache.k, cache.v:
        np.testing.assert_array_equal(oracle.wide(pool), heads([expected]))


@layouts
def test_move_reads_everything_first_in_every_layer(layout):
    before = np.arange(1, 33).reshape(2, 4, 4)
    k = heads(before).astype(BF16)
    k = k.swapaxes(2, 3) if layout == "HND" else k
    sources, destinations = [[0, 5, 1], [4, 0, 1], [-1, 8, 4]], [[5, 0, -1], [0, 5, 8], [4, 5, 6]]
    after = jax.jit(KVCache.move)(
        KVCache(k, -k, layout=layout), np.array(sources), np.array(destinations), TABLE
    )
    expected = before.copy()
    expected[:, 0, 1], expected[:, 2, 0], expected[:, 1, 2] = (
        before[:, 2, 0],
        before[:, 0, 1],
        before[:, 1, 0],
    )
    np.testing.assert_array_equal([tokens_of(after, layer) for layer in (0, 1)], expected)


def test_methods_keep_scales_and_layout():
    cache = KVCache.zeros(1, 4, 2, 8, INT8, k_scale=2, layout="HND")
    after = cache.append(heads([[1]]), heads([[1]]), [[0]]).move([[0]], [[1]])
    assert jax.tree.structure(after) == jax.tree.structure(cache) and after.k_scale == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.k = cache.k


WRITES = [
    Case(),
    Case(page_size=None, dtype=F16, layout="HND", kv_heads=3, heads=3, dim=96),
    Case(cache_dtype=FP8, scaled=True, layers=3, bad_pages=True, kv_heads=8),
    Case(cache_dtype=INT8, layout="HND", page_size=24, dim=256),
    Case(cache_dtype=F16, dim=64, kv_heads=1),
]


def check_append(case):
    _, cache, _, table, options = inputs(case)
    rng, layer = np.random.default_rng(0), options.get("layer")
    slots = np.stack([rng.permutation(np.arange(-20, 400))[:301] for _ in case.lengths]).astype(np.int32)
    slots[:, :2] = -(2**31), 2**31 - 1
    if table is not None:  # Unused entries name one page, whose slots would be written twice.
        table[table == cache.k.shape[-4] - 1] = -1
    key, value = (normal(rng, (*slots.shape, case.kv_heads, case.dim), case.dtype, 200) for _ in "kv")
    after = jax.device_get(jax.jit(KVCache.append)(cache, key, value, slots, table, layer=layer))
    for pool, new, scale in (cache.k, key, cache.k_scale), (cache.v, value, cache.v_scale):
        pool = oracle.token_major(pool, cache, layer)
        entries = np.arange(len(slots))[:, None] if table is None else table
        for (b, t), slot in np.ndenumerate(slots):
            entry, token = divmod(slot, pool.shape[1])
            if 0 <= entry < entries.shape[1] and 0 <= entries[b, entry] < len(pool):
                pool[entries[b, entry], token] = oracle.stored(
                    new[b, t], oracle.scale_of(scale, layer), pool.dtype
                )
    assert_stored(after.k, cache.k)
    assert_stored(after.v, cache.v)


@pytest.mark.parametrize("case", WRITES, ids=str)
def test_a_prompt_on_xla(case, monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: "the test says so")
    check_append(case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", WRITES, ids=str)
def test_a_prompt_on_the_kernel(case):
    new = np.zeros((3, 1, case.kv_heads, case.dim), case.dtype)
    _, cache, lengths, table, options = inputs(case)
    program = jax.jit(KVCache.append).lower(
        cache, new, new, lengths[:, None], table, layer=options.get("layer")
    )
    assert "jax_cluster_decode_write" in program.as_text()
    check_append(case)


@pytest.mark.parametrize("table", [None, np.array([[1], [0]])])
def test_append_transforms_alike_on_both_paths(table, monkeypatch):
    """On a CPU the kernel's path, rules and all, ends in its definition."""
    keys = normal(np.random.default_rng(0), (3, 2, 4, 2, 64), BF16)

    def total(key):
        cache = KVCache.zeros(2, 8, 2, 64, BF16).append(key, keys[0], [[0, 1, 2, 9], [7, -1, 3, 4]], table)
        return (cache.k * cache.v).astype(F32).sum()

    results = []
    for obstacle in None, "the test says so":
        monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: obstacle)
        with jax.default_device(jax.devices("cpu")[0]):
            results.append([oracle.wide(jax.vmap(f)(keys)) for f in (total, jax.grad(total))])
    for on_kernel, on_xla in zip(*results, strict=True):
        assert on_xla.any()
        np.testing.assert_array_equal(on_kernel, on_xla)


@layouts
@pytest.mark.parametrize("dtype, real_dtype", [(BF16, BF16), (INT8, F32)])
def test_read_gives_real_values_and_zeros_for_what_append_drops(layout, dtype, real_dtype):
    slots = np.array([[0, 7, 8, -1], [3, 4, -4, 2**40], [0, 5, -(2**31), 2**31 - 1]])
    values, is_stored = np.arange(1, 13).reshape(3, 4), np.array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0]])
    scales = {"k_scale": [[1, 1], [0.5, 0.25]], "v_scale": -0.125}
    cache = jax.tree.map(jnp.ones_like, KVCache.zeros(4, 4, 2, 8, dtype, layers=2, layout=layout))
    cache = dataclasses.replace(cache, **{name: np.array(x) for name, x in scales.items()})
    cache = cache.append(heads(values), heads(-values), slots, TABLE, layer=1)
    key, value = cache.read(slots, TABLE, layer=1)
    assert key.dtype == value.dtype == real_dtype
    np.testing.assert_array_equal(oracle.wide(key), heads(values * is_stored))
    np.testing.assert_array_equal(oracle.wide(value), heads(-values * is_stored))
    np.testing.assert_array_equal(oracle.wide(cache.read(slots, TABLE, layer=jnp.int32(2))[0]), 0)


def test_a_latent_cache_stores_moves_and_reads_one_pool():
    cache = KVCache.zeros(1, 4, 1, 8, FP8, k_scale=2, value_dim=6)
    assert [leaf.shape for leaf in jax.tree.leaves(cache)] == [(1, 4, 1, 8), ()]
    token = np.arange(8, dtype=F32).reshape(1, 1, 1, 8)
    key, value = jax.jit(lambda x: x.append(token, None, [[1]]).move([[1]], [[3]]))(cache).read([[3]])
    np.testing.assert_array_equal(key, token, strict=True)
    np.testing.assert_array_equal(value, token[..., :6], strict=True)

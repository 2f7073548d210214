"""Decoding on 8 CPU devices: its values, and the collectives that it needs."""

import functools

import jax
import numpy as np
import pytest
from jax import P

from jax_cluster import KVCache, decode_attention, decode_step
from tests.runtime.transforms.helpers import assert_alike, each_mesh, make_mesh, normal, run_sharded, shard

pytestmark = pytest.mark.usefixtures("each_path_on_cpu")
HEADS = P("data", "model")
QUERY, LENGTHS = normal(0, 4, 8, 64), np.int32([32, 1, 17, 9])
TABLE = np.int32([[3, 0], [7, -1], [2, 5], [1, 6]])


def pools(pages, page_size, heads=4):
    return normal(1, pages, page_size, heads, 64), normal(2, pages, page_size, heads, 64)


def attend(query, k, v, lengths, table=None):
    return decode_attention(query, KVCache(k, v), lengths, table)


def step(query, k, v, lengths, table=None):
    new = query.reshape(len(query), -1, 2, 64)[:, :, 0]
    output, cache = decode_step(query, new, -new, KVCache(k, v), lengths, table)
    return output, cache.k, cache.v


@each_mesh
@pytest.mark.parametrize("fn", [attend, step])
def test_a_contiguous_cache_stays_where_it_is(kind, fn):
    specs = [HEADS, *[P("data", None, "model")] * 2, P("data")]
    assert not run_sharded(fn, kind, (QUERY, *pools(4, 32), LENGTHS), specs)[1]


@each_mesh
def test_a_paged_cache_stays_where_it_is(kind):
    specs = [HEADS, *[P(None, None, "model")] * 2, P("data"), P("data")]
    assert not run_sharded(attend, kind, (QUERY, *pools(8, 16), LENGTHS, TABLE), specs)[1]


@each_mesh
def test_every_replica_of_a_pool_gets_every_write(kind):
    specs = [HEADS, *[P(None, None, "model")] * 2, P("data"), P("data")]
    (_, k, _), _ = run_sharded(step, kind, (QUERY, *pools(8, 16), LENGTHS, TABLE), specs)
    for replica in k.addressable_shards:
        np.testing.assert_array_equal(replica.data, np.asarray(k)[replica.index])


@each_mesh
@pytest.mark.parametrize("heads", [1, 2])
def test_fewer_key_heads_than_devices(kind, heads):
    run_sharded(attend, kind, (QUERY, *pools(4, 32, heads), LENGTHS), [HEADS, *[P("data")] * 3])


@each_mesh
@pytest.mark.parametrize("layers", [None, 2])
def test_append_and_move_keep_the_cache_sharded(kind, layers):
    def write(k, v, new, slots):
        cache = KVCache(k, v).append(new, -new, slots, TABLE, layer=layers and 1)
        return cache.move(slots, slots + 1, TABLE).k

    k, v = (np.stack([x] * layers) if layers else x for x in pools(8, 16))
    heads = P(*[None] * (k.ndim - 2), "model")
    specs = [heads, heads, P(None, None, "model"), P()]
    result, moved = run_sharded(write, kind, (k, v, normal(3, 4, 1, 4, 64), LENGTHS[:, None] - 1), specs)
    assert not moved and result.addressable_shards[0].data.size * 4 == result.size


@each_mesh
def test_inside_shard_map(kind):
    cache, arrays = P("data", None, "model"), (QUERY, *pools(4, 32), LENGTHS)
    mesh, specs = make_mesh(kind, data=2, model=4), (HEADS, cache, cache, P("data"))
    want = step(*arrays)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:3])
        assert_alike(jax.jit(mapped)(*shard(mesh, arrays, specs)), want)


@each_mesh
@pytest.mark.parametrize("is_packed", [False, True])
def test_functions_get_global_indices(kind, is_packed):
    def attend(query, k, v, lengths):
        return decode_attention(
            query,
            KVCache(k, v),
            lengths,
            TABLE,
            query_starts=np.int32([0, 2, 2, 3, 4]) if is_packed else None,
            score_mod=lambda score, b, n, q, k: score - (q - k) * (n + 1) / 16,
            mask_mod=lambda b, n, q, k: k >= b,
        )

    specs = [
        P(None, "model") if is_packed else HEADS,
        *[P(None, None, "model")] * 2,
        P(None if is_packed else "data"),
    ]
    run_sharded(attend, kind, (QUERY, *pools(8, 16), LENGTHS), specs)


@each_mesh
def test_one_array_of_query_key_and_value_is_parted_first(kind):
    def step_of(parts, heads, k, v):
        rope = np.ones((2, 32, 32), np.float32) / 2**0.5
        output, cache = decode_step(*parts(heads), KVCache(k, v), LENGTHS, rope=tuple(rope))
        return output, cache.k

    specs = [P("data"), *[P("data", None, "model")] * 2]
    joined, apart = (
        run_sharded(functools.partial(step_of, parts), kind, (normal(3, 4, 16, 64), *pools(4, 32)), specs)
        for parts in (lambda x: (x, None, None), lambda x: jax.lax.split(x, (8, 4, 4), axis=1))
    )
    assert_alike(joined[0], apart[0])
    assert joined[1] == apart[1]


def packed_step(query, k, v, starts):
    new = query.reshape(len(query), -1, 2, 64)[:, :, 0]
    output, cache = decode_step(query, new, -new, KVCache(k, v), LENGTHS, TABLE, query_starts=starts)
    return output, *cache.read(LENGTHS[:, None] - 1, TABLE)


@each_mesh
def test_a_packed_batch_is_divided_by_heads(kind):
    specs = [P(None, "model"), *[P(None, None, "model")] * 2, P()]
    assert not run_sharded(packed_step, kind, (QUERY, *pools(8, 16), np.int32([0, 2, 2, 3, 3])), specs)[1]


@each_mesh
def test_the_heads_of_a_latent_cache_are_divided(kind):
    attend = lambda query, k: decode_attention(query, KVCache(k, None, value_dim=48), LENGTHS, TABLE)
    assert not run_sharded(attend, kind, (QUERY, pools(8, 16, heads=1)[0]), [HEADS, P()])[1]

"""The call of a handler in ffi/decode/handler.cc, and the caches that none of them takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._cache import pools
from jax_cluster._runtime.in_place import unsliced

Attribute = bool | np.generic

HEAD_DIMS = (64, 96, 128, 256)
# As in ffi/decode/tiling.h and handler.cc, which would refuse the call only when it runs.
MOST_COUNT = 1 << 30
_MOST_APPENDED_HEADS = 1 << 16


def cache_obstacle(query: jax.Array, pool: jax.Array, table: jax.Array | None, layout: str) -> str | None:
    page_size, capacity = pools.page_size_of(pool, layout), pools.capacity_of(pool, layout, table)
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the query is {query.dtype}, not bfloat16 or float16"
    if pool.dtype == jnp.float32:
        return "the cache is float32, not bfloat16, float16, float8_e4m3fn or int8"
    if query.dtype == jnp.float16 and pool.dtype == jnp.bfloat16:
        return "a float16 query would lose precision against a bfloat16 cache; give both one dtype"
    if query.shape[-1] not in HEAD_DIMS:
        return f"the head dimension is {query.shape[-1]}, not one of {HEAD_DIMS}"
    if capacity > page_size and page_size % 8:
        return f"the page size is {page_size}, not a multiple of 8"
    if capacity > MOST_COUNT:
        return f"a sequence has room for {capacity} tokens, more than {MOST_COUNT}"
    return None


def count_obstacle(query: jax.Array, pool: jax.Array, layout: str, *, appends: bool) -> str | None:
    """In an append, the key stands in for the query."""
    layers = math.prod(pool.shape[:-4])
    counts = {
        "layers * pages": layers * pool.shape[-4],
        "layers * key heads": layers * pools.kv_heads_of(pool, layout),
        "batch * new tokens * heads": math.prod(query.shape[:3]),
    }
    for name, count in counts.items():
        if count > MOST_COUNT:
            return f"{name} is {count}, more than {MOST_COUNT}"
    if appends and query.shape[2] > _MOST_APPENDED_HEADS:
        return f"a new token has {query.shape[2]} heads, more than {_MOST_APPENDED_HEADS}"
    return None


def call_handler(
    target: str,
    operands: NamedTuple,
    layout: str,
    results: list[jax.ShapeDtypeStruct],
    *,
    updates_pools: bool,
    **attributes: Attribute,
) -> Sequence[jax.Array]:
    """The `results`, and after them the pools if it updates those."""
    present = {name: array for name, array in operands._asdict().items() if array is not None}
    updated = ("k", "v") if updates_pools else ()
    aliases = {list(present).index(name): index for index, name in enumerate(updated, len(results))}
    results = results + [jax.ShapeDtypeStruct(present[name].shape, present[name].dtype) for name in updated]
    call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    present |= unsliced({name: present[name] for name in updated})
    outputs = call(*present.values(), operands=" ".join(present), heads_first=layout == "HND", **attributes)
    others = len(results) - len(updated)
    return [*outputs[:others], *unsliced(outputs[others:])]

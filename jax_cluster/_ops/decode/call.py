"""The call into the CUDA extension, and what keeps a call from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import _extension, _hardware
from jax_cluster._ops.decode import pools
from jax_cluster._ops.decode.operands import Operands, Options, Results, repeated
from jax_cluster._ops.decode.tiling import Problem, choose_tiling

_HEAD_DIMS = (64, 96, 128, 256)
_MOST_DRAFT_TOKENS = 64
_MOST_SLOTS = 1 << 30


def obstacle(x: Operands, options: Options) -> str | None:
    """Why the kernel cannot take this call, if it cannot."""
    if cause := cache_obstacle(x.query, x.k, x.page_table, options.layout):
        return cause
    if x.key is not None and not x.key.dtype == x.value.dtype == x.query.dtype:
        return f"key and value are {x.key.dtype} and {x.value.dtype}, not {x.query.dtype} like the query"
    if x.draft_mask is not None and x.query.shape[1] > _MOST_DRAFT_TOKENS:
        return f"draft_mask covers {x.query.shape[1]} tokens, more than {_MOST_DRAFT_TOKENS}"
    return None


def cache_obstacle(query: jax.Array, pool: jax.Array, table: jax.Array | None, layout: str) -> str | None:
    page_size, capacity = pools.page_size_of(pool, layout), pools.capacity_of(pool, layout, table)
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the query is {query.dtype}, not bfloat16 or float16"
    if pool.dtype == jnp.float32:
        return "the cache is float32, not bfloat16, float16, float8_e4m3fn or int8"
    if query.dtype == jnp.float16 and pool.dtype == jnp.bfloat16:
        return "a float16 query would lose precision against a bfloat16 cache; give both one dtype"
    if query.shape[-1] not in _HEAD_DIMS:
        return f"the head dimension is {query.shape[-1]}, not one of {_HEAD_DIMS}"
    if capacity > page_size and page_size % 8:
        return f"the page size is {page_size}, not a multiple of 8"
    if capacity > _MOST_SLOTS:
        return f"a sequence has room for {capacity} tokens, more than {_MOST_SLOTS}"
    return _extension.obstacle()


def decode(operands: Operands, options: Options) -> Results:
    x = repeated(operands, keep_shared=True)
    problem = _problem_of(x, options)
    device = _hardware.target_device()
    tiling = choose_tiling(problem, device, options.num_splits)
    results = [
        jax.ShapeDtypeStruct(x.query.shape, options.out_dtype),
        jax.ShapeDtypeStruct(x.query.shape[:3], jnp.float32),
        jax.ShapeDtypeStruct(tiling.scratch_shape(problem), jnp.float32),
    ]
    attributes: dict[str, Any] = {
        name: value if isinstance(value, bool) else np.int32(value)
        for name, value in dataclasses.asdict(tiling).items()
    }
    # L2 has two halves, and each may keep its own copy of a line.
    attributes["fits_l2"] = 2 * x.k.size * x.k.dtype.itemsize <= device.l2_bytes // 2
    attributes["soft_cap"] = np.float32(options.soft_cap or 0)
    if x.key is None:
        return Results(*handler("jax_cluster_decode_attention", x, options.layout, results, **attributes)[:2])
    results.append(jax.ShapeDtypeStruct(x.query.shape, x.query.dtype))
    attributes["interleaved"] = options.rope_style == "gptj"
    output, residual, *_, k, v = handler(
        "jax_cluster_decode_step", x, options.layout, results, updates_pools=True, **attributes
    )
    return Results(output, residual, k, v)


def handler(
    target: str,
    operands: Any,
    layout: str,
    results: list[Any],
    *,
    updates_pools: bool = False,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls one of those in ffi/decode/handler.cc. Updated pools follow the other results."""
    present = {name: array for name, array in operands._asdict().items() if array is not None}
    updated = ("k", "v") if updates_pools else ()
    aliases = {list(present).index(name): index for index, name in enumerate(updated, len(results))}
    results = results + [jax.ShapeDtypeStruct(present[name].shape, present[name].dtype) for name in updated]
    call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    return call(*present.values(), operands=" ".join(present), heads_first=layout == "HND", **attributes)


def _problem_of(x: Operands, options: Options) -> Problem:
    batch, tokens, heads, head_dim = x.query.shape
    kv_heads = x.k.shape[2 if options.layout == "HND" else 3]
    return Problem(
        batch=batch,
        rows=tokens * heads // kv_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_bytes=head_dim * x.k.dtype.itemsize,
        capacity=pools.capacity_of(x.k, options.layout, x.page_table),
    )

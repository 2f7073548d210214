"""The call into the CUDA extension, and what keeps a call from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import _extension, _hardware
from jax_cluster._ops.decode import pools
from jax_cluster._ops.decode.operands import Operands, Options, Results
from jax_cluster._ops.decode.tiling import Problem, Tiling, choose_tiling

_HEAD_DIMS = (64, 96, 128, 256)
_MOST_DRAFT_TOKENS = 64
_MOST_SLOTS = 1 << 30


def obstacle(x: Operands, options: Options) -> str | None:
    """Why the kernel cannot take this call, if it cannot."""
    query_dtype, (_, tokens, _, head_dim) = x.query.dtype, x.query.shape
    page_size = pools.page_size_of(x.k, options.layout)
    capacity = pools.capacity_of(x.k, options.layout, x.page_table)
    if query_dtype not in (jnp.bfloat16, jnp.float16):
        return f"the query is {query_dtype}, not bfloat16 or float16"
    if x.k.dtype == jnp.float32:
        return "the cache is float32, not bfloat16, float16, float8_e4m3fn or int8"
    if query_dtype == jnp.float16 and x.k.dtype == jnp.bfloat16:
        return "a float16 query would lose precision against a bfloat16 cache; give both one dtype"
    if x.key is not None and not x.key.dtype == x.value.dtype == query_dtype:
        return f"key and value are {x.key.dtype} and {x.value.dtype}, not {query_dtype} like the query"
    if head_dim not in _HEAD_DIMS:
        return f"the head dimension is {head_dim}, not one of {_HEAD_DIMS}"
    if capacity > page_size and page_size % 8:
        return f"the page size is {page_size}, not a multiple of 8"
    if capacity > _MOST_SLOTS:
        return f"a sequence has room for {capacity} tokens, more than {_MOST_SLOTS}"
    if x.draft_mask is not None and tokens > _MOST_DRAFT_TOKENS:
        return f"draft_mask covers {tokens} tokens, more than {_MOST_DRAFT_TOKENS}"
    return _extension.obstacle()


def decode(operands: Operands, options: Options) -> Results:
    problem = problem_of(operands, options)
    tiling = choose_tiling(problem, _hardware.target_device(), options.num_splits)
    return decode_with_tiling(operands, options, tiling)


def problem_of(x: Operands, options: Options) -> Problem:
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


def decode_with_tiling(operands: Operands, options: Options, tiling: Tiling) -> Results:
    """ffi/decode/handler.cc lists what the handlers take."""
    x = operands.repeated(keep_shared=True)
    present = {name: array for name, array in x._asdict().items() if array is not None}
    results = [
        jax.ShapeDtypeStruct(x.query.shape, options.out_dtype),
        jax.ShapeDtypeStruct(x.query.shape[:3], jnp.float32),
        jax.ShapeDtypeStruct(tiling.scratch_shape(problem_of(x, options)), jnp.float32),
    ]
    attributes: dict[str, Any] = {
        name: value if isinstance(value, bool) else np.int32(value)
        for name, value in dataclasses.asdict(tiling).items()
    }
    attributes |= {
        "operands": " ".join(present),
        "heads_first": options.layout == "HND",
        "soft_cap": np.float32(options.soft_cap or 0),
    }
    if x.key is None:
        output, residual, _ = jax.ffi.ffi_call("jax_cluster_decode_attention", results)(
            *present.values(), **attributes
        )
        return Results(output, residual)
    results += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x.query, x.k, x.v)]
    aliases = {list(present).index("k"): 4, list(present).index("v"): 5}
    step = jax.ffi.ffi_call("jax_cluster_decode_step", results, input_output_aliases=aliases)
    output, residual, _, _, k, v = step(
        *present.values(), **attributes, interleaved=options.rope_style == "gptj"
    )
    return Results(output, residual, k, v)

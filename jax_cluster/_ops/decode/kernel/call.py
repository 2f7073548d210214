"""The call into the CUDA extension, and what keeps a call from it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._cache import pools
from jax_cluster._cache.handlers import (
    HEAD_DIMS,
    MOST_COUNT,
    Attribute,
    cache_obstacle,
    call_handler,
    count_obstacle,
)
from jax_cluster._cache.operands import repeated
from jax_cluster._ops.decode.kernel.tiling import Problem, choose_tiling
from jax_cluster._ops.decode.new_tokens import rotated
from jax_cluster._ops.decode.operands import Operands, Options, Results, has_functions, operation_of
from jax_cluster._runtime import hardware
from jax_cluster._runtime.arguments import INT32_MAX
from jax_cluster._runtime.dispatch import refuse_after_vmap

_MOST_DRAFT_TOKENS = 64


def covers(x: Operands) -> bool:
    """Whether this is a kind of call that XQA was built for."""
    has_many_drafts = x.draft_mask is not None and x.query.shape[1] > _MOST_DRAFT_TOKENS
    is_plain = x.query_starts is None and x.v is not None and not has_functions(x)
    return is_plain and x.query.shape[3] in HEAD_DIMS and not has_many_drafts


def obstacle(x: Operands, options: Options) -> str | None:
    """Why the kernel cannot take a call that it `covers`, if it cannot."""
    if cause := cache_obstacle(x.query, x.k, x.page_table, options.layout):
        return cause
    if x.key is not None and x.value is not None and not x.key.dtype == x.value.dtype == x.query.dtype:
        return f"key and value are {x.key.dtype} and {x.value.dtype}, not {x.query.dtype} like the query"
    return _size_obstacle(x, options)


def _size_obstacle(x: Operands, options: Options) -> str | None:
    if cause := count_obstacle(x.query, x.k, options.layout, appends=x.key is not None):
        return cause
    if x.cos is not None and (entries := math.prod(x.cos.shape[1:])) > INT32_MAX:
        return f"a rope table has {entries} entries, more than {INT32_MAX}"
    # Without splits the blocks are no more than the query's rows, or the SMs.
    if options.num_splits is not None:
        blocks = choose_tiling(_problem_of(x, options), hardware.target_device(), options.num_splits).blocks
        if blocks > MOST_COUNT:
            return f"num_splits={options.num_splits} makes {blocks} blocks, more than {MOST_COUNT}"
    return None


def decode(operands: Operands, options: Options) -> Results:
    refuse_after_vmap(operation_of(operands), _size_obstacle(operands, options))
    if operands.positions is not None:  # The kernel's own rope goes by the slots.
        operands = rotated(operands, options)
    x = repeated(operands, keep_shared=True)
    problem = _problem_of(x, options)
    device = hardware.target_device()
    tiling = choose_tiling(problem, device, options.num_splits)
    results = [
        jax.ShapeDtypeStruct(x.query.shape, options.out_dtype),
        jax.ShapeDtypeStruct(x.query.shape[:3], jnp.float32),
        jax.ShapeDtypeStruct(tiling.scratch_shape(problem), jnp.float32),
    ]
    attributes: dict[str, Attribute] = {
        name: value if isinstance(value, bool) else np.int32(value)
        for name, value in dataclasses.asdict(tiling).items()
    }
    # L2 has two halves, and each may keep its own copy of a line.
    attributes["fits_l2"] = 2 * x.k.size * x.k.dtype.itemsize <= device.l2_bytes // 2
    attributes["soft_cap"] = np.float32(options.soft_cap or 0)
    if x.key is None:
        return Results(
            *call_handler(
                "jax_cluster_decode_attention", x, options.layout, results, updates_pools=False, **attributes
            )[:2]
        )
    results.append(jax.ShapeDtypeStruct(x.query.shape, x.query.dtype))
    attributes["interleaved"] = options.rope_style == "gptj"
    if x.joined is not None and x.cos is not None:  # Rotating copies the query too.
        x = x._replace(query=None, key=None, value=None)  # type: ignore[arg-type]
    else:
        x = x._replace(joined=None)
    output, residual, *_, k, v = call_handler(
        "jax_cluster_decode_step", x, options.layout, results, updates_pools=True, **attributes
    )
    return Results(output, residual, k, v)


def _problem_of(x: Operands, options: Options) -> Problem:
    batch, tokens, heads, head_dim = x.query.shape
    kv_heads = pools.kv_heads_of(x.k, options.layout)
    return Problem(
        batch=batch,
        rows=tokens * heads // kv_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_bytes=head_dim * x.k.dtype.itemsize,
        capacity=pools.capacity_of(x.k, options.layout, x.page_table),
    )

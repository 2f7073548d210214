"""Attention of new tokens to a cache."""

import dataclasses
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._cache import arguments as cache_arguments
from jax_cluster._cache.kv_cache import KVCache, geometry_of, scales_of
from jax_cluster._ops.attention.mods import Function
from jax_cluster._ops.decode import arguments, launch
from jax_cluster._ops.decode.functions import with_functions
from jax_cluster._ops.decode.operands import Operands, Options, Results
from jax_cluster._runtime.arguments import integers, per_sequence, real_scalar, static_count
from jax_cluster._runtime.dispatch import Implementation
from jax_cluster._runtime.eager import compiled_when_eager


class _Keywords(TypedDict, total=False):
    layer: ArrayLike | None
    scale: ArrayLike | None
    query_lengths: ArrayLike | None
    query_starts: ArrayLike | None
    draft_mask: ArrayLike | None
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    score_mod: Function | None
    mask_mod: Function | None
    out_dtype: DTypeLike | None
    out_scale: ArrayLike | None
    num_splits: int | None
    implementation: Implementation


@overload
def decode_attention(
    query: ArrayLike,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def decode_attention(
    query: ArrayLike,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def decode_attention(
    query: ArrayLike,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[_Keywords],
) -> Any: ...
@compiled_when_eager("scale", "local_window_size", "logits_soft_cap", "num_splits")
def decode_attention(
    query: ArrayLike,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    layer: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    query_lengths: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    draft_mask: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    return_residual: bool = False,
    num_splits: int | None = None,
    implementation: Implementation = None,
) -> Any:
    """Attends from each sequence's newest tokens, which are in the cache already, to all of its tokens.

    Args:
      query: `[B, T, N, H]`, or `[B, N, H]` for one token, or `[tokens, N, H]` with `query_starts`.
      cache: its K heads must divide N.
      lengths: `[B]`, the cached tokens of each sequence, the new ones included.
      page_table: `[B, max_pages]`. Without one, page b is sequence b. A page outside the pool is hidden.
      layer: which layer of a cache that has a layers axis.
      scale: of the logits; by default `H ** -0.5`.
      query_lengths: `[B]`, how many of the T tokens are real. With n of them, token t has the slot
        `lengths - n + t`, and rows from n on are 0.
      query_starts: `[B + 1]`, for a packed batch. Sequence b has the rows from `query_starts[b]` up to
        `query_starts[b + 1]`, and rows of no sequence are 0. It excludes `query_lengths` and `draft_mask`.
      draft_mask: boolean `[T, T]` or `[B, T, T]`; replaces the causal rule among the new tokens.
      local_window_size: w or `(w, 0)`; a query sees its own position and the w before it.
      logits_soft_cap: c, for `c * tanh(logits / c)`.
      sinks: `[N]`, one more logit per head in the softmax's denominator.
      score_mod, mask_mod: as in `dot_product_attention`. `b` is the sequence, and `q` and `k` are slots, or for
        the tokens of a `draft_mask` their positions in the tree.
      out_dtype: by default the query's.
      out_scale: a float8_e4m3fn output is divided by it, and saturates.
      return_residual: also return the float32 log-sum-exp, with the query's shape less its last axis.
      num_splits: cuts every sequence into this many parts, so that its result does not depend on the rest
        of the batch. By default the kernel divides the work by the real lengths, which is faster.
      implementation: `"kernel"`, `"xla"`, or None for the kernel wherever it can run.

    Returns:
      The output, with the query's shape, or `(output, residual)`. From a latent cache a head of the output has
      `value_dim` numbers.
    """
    query = arguments.query(query, is_packed=query_starts is not None)
    operands, options = _prepare(
        query,
        cache,
        lengths,
        page_table,
        layer=layer,
        scale=scale,
        query_lengths=query_lengths,
        query_starts=query_starts,
        draft_mask=draft_mask,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        out_dtype=out_dtype,
        out_scale=out_scale,
        num_splits=num_splits,
    )
    operands, options = with_functions(
        operands, options, implementation, score_mod=score_mod, mask_mod=mask_mod
    )
    return _attention_of(launch.decode(options, implementation, operands), query, return_residual)


class _StepKeywords(_Keywords, total=False):
    rope: tuple[ArrayLike, ArrayLike] | None
    rope_style: Literal["neox", "gptj"]
    positions: ArrayLike | None


@overload
def decode_step(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_StepKeywords],
) -> tuple[jax.Array, KVCache]: ...
@overload
def decode_step(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_StepKeywords],
) -> tuple[tuple[jax.Array, jax.Array], KVCache]: ...
@overload
def decode_step(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    return_residual: bool,
    **options: Unpack[_StepKeywords],
) -> tuple[Any, KVCache]: ...
@compiled_when_eager("scale", "local_window_size", "logits_soft_cap", "num_splits")
def decode_step(
    query: ArrayLike,
    key: ArrayLike | None,
    value: ArrayLike | None,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None = None,
    *,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    rope_style: Literal["neox", "gptj"] = "neox",
    positions: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    query_lengths: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    draft_mask: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    return_residual: bool = False,
    num_splits: int | None = None,
    implementation: Implementation = None,
) -> tuple[Any, KVCache]:
    """Rotates `query` and `key`, appends `key` and `value`, and attends as `decode_attention` does.

    Under `jit` the cache is updated in place if it is donated or carried.

    Args:
      key, value: shaped like the query, but with K heads. For a latent cache `value` is None.
        If both are None, `query` holds all three as one projection gives them: N + K + K heads.
      lengths: `[B]`, the tokens of each sequence after the append.
      rope: `(cos, sin)`, each `[max_positions, R / 2]`, to rotate the first R of the H dims, or in a
        latent cache the R after `value_dim`. Positions outside the tables clamp.
      rope_style: `"neox"` pairs dim i with i + R / 2; `"gptj"` pairs neighbours.
      positions: rope's position for each new token, in place of its slot. It has the query's shape less its last
        two axes.

    Returns:
      `(output, cache)`, or with `return_residual`, `((output, residual), cache)`.
    """
    if rope_style not in ("neox", "gptj"):
        raise ValueError(f'rope_style must be "neox" or "gptj"; got {rope_style!r}')
    query, joined = arguments.query(query, is_packed=query_starts is not None), None
    if key is None:
        if value is not None:
            raise ValueError("key is None, so query must hold the value too, and value must be None")
        joined = query
        query, key, value = arguments.parted(joined, geometry_of(cache).kv_heads, is_latent=cache.v is None)
    operands, options = _prepare(
        query,
        cache,
        lengths,
        page_table,
        layer=layer,
        scale=scale,
        query_lengths=query_lengths,
        query_starts=query_starts,
        draft_mask=draft_mask,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        out_dtype=out_dtype,
        out_scale=out_scale,
        num_splits=num_splits,
    )
    shape = (*query.shape[:-2], geometry_of(cache).kv_heads, query.shape[-1])
    cos, sin = arguments.rope(rope, query.shape[-1], cache.value_dim)
    if positions is not None:
        positions = integers("positions", positions, query.shape[:-2])
    per_token = {
        "key": cache_arguments.new_heads("key", key, shape),
        "value": cache_arguments.new_values(value, shape, is_latent=cache.v is None),
        "positions": None if cos is None else positions,
        "joined": joined,
    }
    with_axes = lambda x: _with_batch_and_token_axes(x, query, is_packed=query_starts is not None)
    operands = operands._replace(cos=cos, sin=sin, **jax.tree.map(with_axes, per_token))
    operands, options = with_functions(
        operands, options, implementation, score_mod=score_mod, mask_mod=mask_mod
    )
    results = launch.decode(dataclasses.replace(options, rope_style=rope_style), implementation, operands)
    assert results.k is not None
    cache = dataclasses.replace(cache, k=results.k, v=results.v)
    return _attention_of(results, query, return_residual), cache


def _with_batch_and_token_axes(x: jax.Array, query: jax.Array, *, is_packed: bool) -> jax.Array:
    """`x` leads with the same axes as the caller's `query`."""
    return x if query.ndim == 4 else jnp.expand_dims(x, 0 if is_packed else 1)


def _attention_of(results: Results, query: jax.Array, return_residual: bool) -> Any:
    output = results.output.reshape(*query.shape[:-1], results.output.shape[-1])
    return (output, results.residual.reshape(query.shape[:-1])) if return_residual else output


def _prepare(
    query: jax.Array,
    cache: KVCache,
    lengths: ArrayLike,
    page_table: ArrayLike | None,
    *,
    layer: ArrayLike | None,
    scale: ArrayLike | None,
    query_lengths: ArrayLike | None,
    query_starts: ArrayLike | None,
    draft_mask: ArrayLike | None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    logits_soft_cap: float | None,
    sinks: ArrayLike | None,
    out_dtype: DTypeLike | None,
    out_scale: ArrayLike | None,
    num_splits: int | None,
) -> tuple[Operands, Options]:
    geometry = geometry_of(cache)
    whole_query = _with_batch_and_token_axes(query, query, is_packed=query_starts is not None)
    batch, tokens, heads, head_dim = whole_query.shape
    if query_starts is not None:
        query_starts = arguments.query_starts(
            query_starts, query_lengths=query_lengths, draft_mask=draft_mask
        )
        batch = query_starts.shape[0] - 1
    if head_dim != geometry.head_dim or (heads % geometry.kv_heads if geometry.kv_heads else heads):
        raise ValueError(
            f"query must have a multiple of the cache's {geometry.kv_heads} heads and its head dimension, "
            f"{geometry.head_dim}; got shape {query.shape} for a cache of layout {cache.layout}, {cache.k.shape}"
        )
    k_scale, v_scale = scales_of(cache, geometry)
    if query_lengths is not None:
        query_lengths = per_sequence("query_lengths", query_lengths, batch)
    operands = Operands(
        query=whole_query,
        k=cache.k,
        v=cache.v,
        lengths=per_sequence("lengths", lengths, batch),
        page_table=cache_arguments.page_table(page_table, batch, geometry.pages),
        layer=cache_arguments.layer(layer, geometry.layers),
        k_scale=k_scale,
        v_scale=v_scale,
        scale=real_scalar("scale", scale),
        query_lengths=query_lengths,
        draft_mask=arguments.draft_mask(draft_mask, batch, tokens),
        window=arguments.window(local_window_size),
        sinks=arguments.sinks(sinks, heads),
        out_scale=real_scalar("out_scale", out_scale),
    )
    if query_starts is not None:
        operands = _as_one_example(operands, query_starts)
    options = Options(
        layout=cache.layout,
        out_dtype=arguments.out_dtype(out_dtype, query.dtype, out_scale),
        soft_cap=arguments.soft_cap(logits_soft_cap),
        num_splits=None if num_splits is None else static_count("num_splits", num_splits, least=1),
        value_dim=cache.value_dim,
    )
    return operands, options


def _as_one_example(x: Operands, query_starts: jax.Array) -> Operands:
    sequences = query_starts.shape[0] - 1
    table = jnp.arange(sequences, dtype=jnp.int32)[:, None] if x.page_table is None else x.page_table
    lengths = jnp.broadcast_to(x.lengths, (sequences,))
    return x._replace(query_starts=query_starts[None], lengths=lengths[None], page_table=table[None])

"""The backward pass: what XLA prepares for the kernels, which kernels run, and what XLA makes of their sums."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_cluster._hardware import target_device
from jax_cluster._ops.attention import backward_narrow, backward_query, backward_wide
from jax_cluster._ops.attention.gradients import Inputs
from jax_cluster._ops.attention.key_jobs import Sums
from jax_cluster._ops.attention.mask import Mask, Tiling
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.schedule import schedule
from jax_cluster._ops.attention.softmax import Softmax
from jax_cluster._ops.attention.tiles import PANEL, ROWS, STRIP, Tokens, pad_to, round_up


def backward(
    operands: Operands,
    output: jax.Array,
    residual: jax.Array,
    d_output: jax.Array,
    d_residual: jax.Array | None,
    options: Options,
    wants_bias: bool,
) -> tuple[Any, ...]:
    """The gradients of query, key, value, bias, scale [B] and sinks [B, N]. Key and value have the full batch."""
    (B, T, N, H), (_, S, K, value_dim) = operands.query.shape, operands.value.shape
    kernel: Any = backward_narrow if max(H, value_dim) <= 2 * PANEL else backward_wide
    key_width, value_width, query_tile = kernel.widths(round_up(H, PANEL), round_up(value_dim, PANEL))
    tiling = Tiling(B, N, S, T, kernel.KEY_TILE, query_tile, keys_are_rows=True)
    d_residual = jnp.where(residual == -jnp.inf, 0, 0.0 if d_residual is None else d_residual)
    offsets = d_residual - _row_dots(output, d_output, operands.query_lengths)

    def inputs_for(tiling: Tiling, **how: Any) -> Inputs:
        mask, softmax = Mask.of(operands, options, tiling), Softmax.of(operands, options, tiling)
        query_tile, key_tile = tiling.orient(tiling.row_tile, tiling.column_tile)
        levels = jnp.where(residual == -jnp.inf, jnp.inf, softmax.level_of(residual))
        return Inputs(
            query=Tokens.of(
                operands.query, operands.query_lengths if tiling.keys_are_rows else None, query_tile, B
            ),
            key=Tokens.of(operands.key, operands.key_lengths, key_tile, B),
            value=Tokens.of(operands.value, operands.key_lengths, key_tile, B),
            d_output=Tokens.of(
                d_output, operands.query_lengths if tiling.keys_are_rows else None, query_tile, B
            ),
            levels=pad_to(levels, 2, query_tile, jnp.inf),
            offsets=pad_to(offsets, 2, query_tile),
            mask=mask,
            softmax=softmax,
            schedule=schedule(mask, blocks=target_device().sm_count, **how),
        )

    bias_shape = _bias_sum_shape(operands.bias, tiling) if wants_bias else None
    owners = None
    if options.deterministic and bias_shape and (bias_shape[0] < B or bias_shape[1] < K):
        owners = (
            bias_shape[0],
            min(bias_shape[1], K),
        )  # One thread's additions to one address keep their order.
    streamed = N // K * T * (6 * H + 2 * value_dim)
    inputs = inputs_for(tiling, heads=K, bytes_per_head=streamed, in_step=True, owners=owners)
    panels = B * N * round_up(T, query_tile) // ROWS * key_width // PANEL
    sums = Sums(
        query=None
        if options.deterministic
        else jax.new_ref(jnp.zeros((panels, *kernel.SUM_SHAPE), jnp.float32)),
        bias=None if bias_shape is None else jax.new_ref(jnp.zeros(bias_shape, jnp.float32)),
    )
    d_key, d_value = kernel.run(inputs, sums, key_width, value_width)

    if options.deterministic:
        key_width = round_up(H, PANEL)
        tiling = Tiling(
            B, N, T, S, backward_query.query_tile(key_width, value_width), backward_query.KEY_TILE
        )
        inputs = inputs_for(tiling, heads=N, bytes_per_head=2 * S * (H + value_dim) * K // N + 1)
        query_sums = backward_query.run(inputs, key_width, value_width)
    else:
        query_sums = jax.freeze(sums.query)
    d_query, d_scale = _query_gradient(query_sums, key_width, operands, options)

    d_sink_logits = None
    if operands.sinks is not None:
        sinks = _per_example(operands.sinks, B)[:, :, None]
        d_sink_logits = jnp.where(residual == -jnp.inf, 0, jnp.exp(sinks - residual) * offsets)
    d_bias = None
    if bias_shape is not None:
        d_bias = _bias_gradient(jax.freeze(sums.bias), operands.bias)
    elif wants_bias:  # It shifts all of a query's logits, which is the residual's gradient less the sink's.
        per_query = d_residual if d_sink_logits is None else d_residual - d_sink_logits
        d_bias = _sum_to(per_query[..., None], operands.bias)
    return (
        d_query,
        d_key,
        d_value,
        d_bias,
        d_scale,
        None if d_sink_logits is None else d_sink_logits.sum(axis=2),
    )


def _per_example(x: jax.Array, batch: int) -> jax.Array:
    return jnp.repeat(x, batch // len(x), axis=0)


def _zero_past(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """`x` is [B, T, ...]."""
    if lengths is None:
        return x
    inside = jnp.arange(x.shape[1]) < _per_example(lengths, len(x))[:, None]
    return jnp.where(inside.reshape(inside.shape + (1,) * (x.ndim - 2)), x, 0)


def _row_dots(a: jax.Array, b: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """[B, N, T], from two [B, T, N, H]."""
    return _zero_past((a.astype(jnp.float32) * b.astype(jnp.float32)).sum(axis=3), lengths).transpose(0, 2, 1)


def _query_gradient(
    sums: jax.Array, width: int, operands: Operands, options: Options
) -> tuple[jax.Array, Any]:
    """dQ and the scale's gradient, from panels of strips."""
    query = operands.query
    B, T, N, H = query.shape
    strips = sums.reshape(B, N, -1, width // STRIP, ROWS, STRIP)
    unscaled = strips.transpose(0, 2, 4, 1, 3, 5).reshape(B, -1, N, width)[:, :T, :, :H]
    unscaled = _zero_past(unscaled, operands.query_lengths)
    if operands.scale is None:
        return (unscaled * options.scale).astype(query.dtype), None
    d_scale = _row_dots(query, unscaled, operands.query_lengths).sum(axis=(1, 2))
    return (unscaled * _per_example(operands.scale, B)[:, None, None, None]).astype(query.dtype), d_scale


def _bias_sum_shape(bias: jax.Array, tiling: Tiling) -> tuple[int, ...] | None:
    """See `Inputs.add_to_bias`. A bias that is the same for all keys needs nothing from the kernel."""
    b, n, queries, keys = bias.shape
    if keys == 1:
        return None
    if queries == 1:
        return tiling.batch, tiling.heads, round_up(keys, tiling.row_tile), STRIP
    return b, n, round_up(keys, tiling.row_tile), round_up(queries, tiling.column_tile)


def _bias_gradient(sums: jax.Array, bias: jax.Array) -> jax.Array:
    _, _, queries, keys = bias.shape
    sums = sums.sum(axis=3, keepdims=True) if queries == 1 else sums
    return _sum_to(sums[:, :, :keys, :queries].swapaxes(2, 3), bias)


def _sum_to(x: jax.Array, like: jax.Array) -> jax.Array:
    """Sums equal runs along each axis."""
    runs = x.reshape(
        [size for have, want in zip(x.shape, like.shape, strict=True) for size in (want, have // want)]
    )
    return runs.sum(axis=(1, 3, 5, 7)).astype(like.dtype)

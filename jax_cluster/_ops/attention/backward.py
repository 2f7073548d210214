"""The backward pass: what XLA prepares for the kernels, which kernels run, and what XLA makes of their sums."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_cluster._hardware import target_device
from jax_cluster._ops.attention import backward_narrow, backward_query, backward_rows, backward_wide
from jax_cluster._ops.attention.gradients import Inputs
from jax_cluster._ops.attention.key_jobs import Sums
from jax_cluster._ops.attention.mask import Mask, Tiling
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.schedule import schedule
from jax_cluster._ops.attention.softmax import Softmax
from jax_cluster._ops.attention.tiles import PANEL, ROWS, STRIP, Tokens, round_up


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
    softmax, lengths = Softmax.of(operands, options, tiling), operands.query_lengths
    zero_panels = 0 if options.deterministic else key_width // PANEL
    levels, offsets, zeros = backward_rows.prepare(
        output, d_output, residual, d_residual, lengths, softmax, zero_panels
    )

    def inputs_for(softmax: Softmax, **how: Any) -> Inputs:
        tiling = softmax.tiling
        mask, (query_tile, key_tile) = (
            Mask.of(operands, options, tiling),
            tiling.orient(tiling.row_tile, tiling.column_tile),
        )
        summed_lengths = (
            lengths if tiling.keys_are_rows else None
        )  # Only sums over queries can spread their NaN.
        return Inputs(
            query=Tokens.of(operands.query, summed_lengths, query_tile, B),
            key=Tokens.of(operands.key, operands.key_lengths, key_tile, B),
            value=Tokens.of(operands.value, operands.key_lengths, key_tile, B),
            d_output=Tokens.of(d_output, summed_lengths, query_tile, B),
            levels=levels,
            offsets=offsets,
            mask=mask,
            softmax=softmax,
            schedule=schedule(mask, blocks=target_device().sm_count, **how),
        )

    bias_shape = _bias_sum_shape(operands.bias, tiling) if wants_bias else None
    owners = None
    if options.deterministic and bias_shape and (bias_shape[0] < B or bias_shape[1] < K):
        # One thread's additions to one address keep their order.
        owners = bias_shape[0], min(bias_shape[1], K)
    streamed = N // K * T * (6 * H + 2 * value_dim)
    inputs = inputs_for(softmax, heads=K, bytes_per_head=streamed, in_step=True, owners=owners)
    sums = Sums(
        query=None if zeros is None else jax.new_ref(zeros.reshape(-1, *kernel.SUM_SHAPE)),
        bias=None if bias_shape is None else jax.new_ref(jnp.zeros(bias_shape, jnp.float32)),
    )
    d_key, d_value = kernel.run(inputs, sums, key_width, value_width)

    if zeros is None:
        key_width = round_up(H, PANEL)
        tiling = Tiling(
            B, N, T, S, backward_query.query_tile(key_width, value_width), backward_query.KEY_TILE
        )
        streamed = 2 * S * (H + value_dim) * K // N
        inputs = inputs_for(Softmax.of(operands, options, tiling), heads=N, bytes_per_head=streamed)
        query_sums = backward_query.run(inputs, key_width, value_width)
    else:
        query_sums = jax.freeze(sums.query).reshape(zeros.shape)
    d_query = backward_rows.finish(query_sums, operands.query, lengths, softmax)
    d_scale = None if operands.scale is None else _scale_gradient(query_sums, operands.query, lengths)

    d_sinks = d_bias = None
    if operands.sinks is not None:
        sinks = _per_example(operands.sinks, B)[:, :, None]
        d_sinks = jnp.where(residual == -jnp.inf, 0, jnp.exp(sinks - residual) * offsets[:, :, :T])
    if bias_shape is not None:
        d_bias = _bias_gradient(jax.freeze(sums.bias), operands.bias)
    elif wants_bias:  # It shifts all of a query's logits, which is the residual's gradient less the sink's.
        per_query = jnp.where(residual == -jnp.inf, 0, 0.0 if d_residual is None else d_residual)
        d_bias = _sum_to((per_query if d_sinks is None else per_query - d_sinks)[..., None], operands.bias)
    return d_query, d_key, d_value, d_bias, d_scale, None if d_sinks is None else d_sinks.sum(axis=2)


def _per_example(x: jax.Array, batch: int) -> jax.Array:
    return jnp.repeat(x, batch // len(x), axis=0)


def _scale_gradient(sums: jax.Array, query: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """From the unscaled dQ, in panels of strips."""
    B, T, N, H = query.shape
    strips = sums.reshape(*sums.shape[:3], -1, ROWS, STRIP)
    unscaled = strips.transpose(0, 2, 4, 1, 3, 5).reshape(B, sums.shape[2] * ROWS, N, -1)[:, :T, :, :H]
    per_query = (query.astype(jnp.float32) * unscaled).sum(axis=(2, 3))
    return per_query.sum(
        axis=1, where=None if lengths is None else jnp.arange(T) < _per_example(lengths, B)[:, None]
    )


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

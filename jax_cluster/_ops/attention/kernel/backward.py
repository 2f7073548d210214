"""The backward pass: which kernels run on what."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.attention.gradients import BackwardOperands, KeySums, Wanted
from jax_cluster._ops.attention.kernel import backward_narrow, backward_query, backward_rows, backward_wide
from jax_cluster._ops.attention.kernel.backward_inputs import VECTOR, Inputs
from jax_cluster._ops.attention.kernel.backward_rows import Prepared
from jax_cluster._ops.attention.kernel.key_block import Sums
from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.schedule import Schedule, goes_by_head, schedule
from jax_cluster._ops.attention.kernel.scores import Scoring
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.kernel.tiles import round_up, token_stream
from jax_cluster._ops.attention.kernel.tiling import Tiling
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.score_steps import score_form
from jax_cluster._pipeline.registers import PANEL, ROWS, STRIP
from jax_cluster._runtime.hardware import H100, target_device

# That a tile of queries sees, on an H100, by the heads' width.
_KEYS_AT_BREAK_EVEN = {PANEL: 400, 2 * PANEL: 800}


def backward(x: BackwardOperands, options: Options, wanted: Wanted) -> KeySums:
    """Key and value have the full batch."""
    operands = x.primal
    (B, T, N, H), (_, S, _, value_dim) = operands.query.shape, operands.value.shape
    kernel = backward_narrow if max(H, value_dim) <= 2 * PANEL else backward_wide
    key_width, value_width, query_tile = kernel.widths(round_up(H, PANEL), round_up(value_dim, PANEL))
    tiling = Tiling(B, N, S, T, kernel.KEY_TILE, query_tile, keys_are_rows=True)
    mask = Mask.of(operands, options, tiling, _work_heads(tiling, operands.key.shape[2]))
    needs_query_kernel = kernel is backward_wide or options.deterministic or wanted.scale or wanted.by_rows
    adds_query = not needs_query_kernel and _adding_pays(operands, options, key_width, query_tile)
    softmax = Softmax(score_form(operands, options))
    prepared = backward_rows.prepare(x, softmax, (query_tile, key_width) if adds_query else None)

    bias = operands.bias if wanted.bias else None
    summed = bias, {i: operands.score_operands[i] for i in wanted.by_keys}
    shapes = [_bias_sum_shape(y, tiling) for y in jax.tree.leaves(summed)]
    most_shared = tuple(map(min, zip(*shapes, strict=True)))
    work = _schedule_of_keys(operands, mask, most_shared if options.deterministic and shapes else None)
    inputs = _inputs(x, options, prepared, mask, work, key_width, value_width)
    zeros = prepared.zeros
    sums = Sums(
        None if zeros is None else jax.new_ref(zeros.reshape(-1, *zeros.shape[4:])),
        *jax.tree.map(lambda y: jax.new_ref(jnp.zeros(_bias_sum_shape(y, tiling), jnp.float32)), summed),
    )
    d_key, d_value = kernel.run(inputs, sums)

    if zeros is None:
        d_query, scale_sums = _query_gradient(x, options, prepared, wanted)
    else:
        query_sums, scale_sums = jax.freeze(sums.query).reshape(zeros.shape), None
        d_query = backward_rows.finish(query_sums, operands.query, operands.query_lengths, inputs.scoring)
    return KeySums(
        query=d_query,
        key=_sum_to(d_key[:, :S], operands.key),
        value=_sum_to(d_value[:, :S], operands.value),
        bias=None if bias is None else _bias_gradient(jax.freeze(sums.bias), bias),
        scale_sums=scale_sums,
        delta=prepared.vectors[:, :, VECTOR.delta, :T],
        score_operands=tuple(
            _bias_gradient(jax.freeze(sums.score_operands[i]), y) for i, y in summed[1].items()
        ),
    )


def _adding_pays(operands: Operands, options: Options, key_width: int, query_tile: int) -> bool:
    """Whether to add up dQ in float32, or else to compute it in a kernel of its own, with two more products.

    Clearing, adding to and rounding the sums is bound by memory, and costs the same however few keys a query sees.
    In whole tiles they may also be far larger than the operands.
    """
    (_, T, N, _), (_, S, K, _) = operands.query.shape, operands.key.shape
    low, high = options.band or (-T, S)
    tiles = np.arange(0, T, backward_narrow.KEY_TILE)
    seen = np.clip(tiles + backward_narrow.KEY_TILE + high, 0, S) - np.clip(tiles + low, 0, S)
    break_even = _KEYS_AT_BREAK_EVEN[key_width] * H100.memory_bandwidth / target_device().memory_bandwidth
    return bool(seen.mean() > break_even) and 2 * round_up(T, query_tile) * N <= 3 * max(T * N, S * K)


def _schedule_of_keys(operands: Operands, mask: Mask, ordered_sums: tuple[int, ...] | None) -> Schedule:
    """`ordered_sums` is the shape of a bias's gradient that must repeat bit for bit."""
    (B, T, N, H), (_, _, K, value_dim) = operands.query.shape, operands.value.shape
    heads, owners = _work_heads(mask.tiling, K), None
    if ordered_sums is not None and (ordered_sums[0] < B or ordered_sums[1] < heads):
        # Work that adds to the same entries goes to one block, where one thread's additions keep their order.
        owners = ordered_sums[0], min(ordered_sums[1], heads)
    streamed, blocks = N // heads * T * (6 * H + 2 * value_dim), target_device().sm_count
    return schedule(
        mask,
        heads=heads,
        blocks=blocks,
        bytes_per_head=streamed,
        in_step=True,
        owners=owners,
        by_head=goes_by_head(operands),
    )


def _work_heads(tiling: Tiling, key_heads: int) -> int:
    """The key heads, or a multiple of them if they give too few work items: each then serves a part of its group.

    Under a causal mask the longest item is twice the mean, so it takes about two for each SM.
    """
    wanted = 1.9 * target_device().sm_count / (tiling.batch * len(tiling.first_rows))
    choices = [heads for heads in range(key_heads, tiling.heads, key_heads) if tiling.heads % heads == 0]
    return next((heads for heads in choices if heads >= wanted), tiling.heads)


def _inputs(
    x: BackwardOperands,
    options: Options,
    prepared: Prepared,
    mask: Mask,
    work: Schedule,
    key_width: int,
    value_width: int,
) -> Inputs:
    operands, tiling = x.primal, mask.tiling
    query_tile, key_tile = tiling.orient(tiling.row_tile, tiling.column_tile)
    # Only a sum over queries can spread the NaN of one past its length.
    query_lengths = operands.query_lengths if tiling.keys_are_rows else None
    stream = functools.partial(token_stream, batch=tiling.batch)
    of_queries = functools.partial(stream, block_rows=None if tiling.keys_are_rows else ROWS)
    return Inputs(
        query=of_queries(operands.query, query_lengths, query_tile, width=key_width),
        key=stream(operands.key, operands.key_lengths, key_tile, width=key_width),
        value=stream(operands.value, operands.key_lengths, key_tile, width=value_width),
        d_output=of_queries(x.d_output, query_lengths, query_tile, width=value_width),
        vectors=prepared.vectors,
        terms=prepared.terms,
        has_large_rows=prepared.has_large_rows,
        mask=mask,
        scoring=Scoring.of(operands, options, tiling),
        softmax=Softmax(score_form(operands, options)),
        schedule=work,
    )


def _query_gradient(
    x: BackwardOperands, options: Options, prepared: Prepared, wanted: Wanted
) -> backward_query.Results:
    (B, T, N, H), (_, S, K, value_dim) = x.primal.query.shape, x.primal.value.shape
    plan = backward_query.Plan(round_up(H, PANEL), round_up(value_dim, PANEL), wanted.scale, wanted.by_rows)
    mask = Mask.of(x.primal, options, Tiling(B, N, T, S, plan.query_tile, backward_query.KEY_TILE))
    streamed = 2 * S * (H + value_dim) * K // N
    work = schedule(
        mask,
        heads=N,
        blocks=target_device().sm_count,
        bytes_per_head=streamed,
        by_head=goes_by_head(x.primal),
    )
    inputs = _inputs(x, options, prepared, mask, work, plan.key_width, plan.value_width)
    return backward_query.run(inputs, plan)


def _bias_sum_shape(bias: jax.Array, tiling: Tiling) -> tuple[int, ...]:
    """See `Inputs.add_to_operands`."""
    b, n, queries, keys = bias.shape
    if queries == 1:
        return tiling.batch, tiling.heads, round_up(keys, tiling.row_tile), STRIP
    return b, n, round_up(keys, tiling.row_tile), round_up(queries, tiling.column_tile)


def _bias_gradient(sums: jax.Array, bias: jax.Array) -> jax.Array:
    _, _, queries, keys = bias.shape
    sums = sums.sum(axis=3, keepdims=True) if queries == 1 else sums
    return _sum_to(sums[:, :, :keys, :queries].swapaxes(2, 3), bias)


def _sum_to(x: jax.Array, like: jax.Array) -> jax.Array:
    """Sums equal runs along each axis."""
    if x.shape == like.shape:
        return x.astype(like.dtype)
    runs = x.reshape(
        [size for have, want in zip(x.shape, like.shape, strict=True) for size in (want, have // want)]
    )
    return runs.sum(axis=(1, 3, 5, 7), dtype=jnp.float32).astype(like.dtype)

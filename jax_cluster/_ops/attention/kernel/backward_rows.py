"""The two memory-bound kernels around the backward pass. A block takes 64 queries of one head.

Both run from the last batch entry to the first, against the kernel between them, so each of the three starts
on what the one before has left in L2.

The kernel that adds up dQ is sensitive to what ran just before it. On an H100 it takes up to 12% longer after a
kernel with six blocks on each SM, and sometimes after a small one of XLA's, than after one with four. So nothing
comes between `prepare` and it, and `prepare` clears dQ in a second warpgroup, whose registers leave room for four.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.gradients import BackwardOperands
from jax_cluster._ops.attention.kernel.backward_inputs import VECTOR, Vectors
from jax_cluster._ops.attention.kernel.per_query import TERMS, terms_of
from jax_cluster._ops.attention.kernel.roles import launch
from jax_cluster._ops.attention.kernel.scores import Scoring
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.kernel.tiles import pad_to, token_stream, zero_past_length
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._pipeline.formats import Slots, aliased
from jax_cluster._pipeline.registers import (
    MATRIX,
    PANEL,
    PER_ROW,
    ROWS,
    STRIP,
    dot_rows,
    with_accumulators,
    write,
)
from jax_cluster._pipeline.roles import BLOCK, WARPGROUP
from jax_cluster._pipeline.staging import SUM_PANEL, Staging
from jax_cluster._pipeline.streams import Stream, barrier_for, broadcast_index
from jax_cluster.primitives.scalar import unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Prepared(NamedTuple):
    """See `Inputs`."""

    vectors: Ref
    terms: Ref | None
    zeros: Ref | None  # For dQ: `[B, N, 64 queries, panel]` panels.
    has_large_rows: Ref | None = None


def prepare(x: BackwardOperands, softmax: Softmax, sum_tile: tuple[int, int] | None) -> Prepared:
    """`sum_tile` is the shape of the tiles in which dQ is added up, if it is."""
    B, _, N, H = x.primal.query.shape
    padded = functools.partial(pad_to, axis=2, multiple=sum_tile[0] if sum_tile else ROWS)
    statistics, d_residual = jax.tree.map(padded, (x.statistics, x.d_residual))
    T = statistics.row_sum.shape[2]
    vectors = jax.ShapeDtypeStruct((B, N, len(VECTOR), T), jnp.float32)
    has_terms = softmax.form.are_products and not x.primal.dropout_words
    terms = jax.ShapeDtypeStruct((B, N, TERMS, T), jnp.bfloat16) if has_terms else None
    zeros = None
    if sum_tile:
        # Only a single panel is cut to the head's size: a further coordinate would make the main kernel spill.
        panels = sum_tile[1] // PANEL
        panel = (SUM_PANEL[0] * H // PANEL, SUM_PANEL[1]) if panels == 1 else SUM_PANEL
        zeros = jax.ShapeDtypeStruct((B, N, T // ROWS, panels, *panel), jnp.float32)
    has_large_rows = None
    if not softmax.is_always_modest:
        # The kernels finish this reduction themselves, since XLA would launch a second kernel for it.
        flags = softmax.is_large(statistics).reshape(ROWS, -1).any(axis=1).astype(jnp.int32)
        has_large_rows, statistics = lax.optimization_barrier((flags, statistics))
    streams = [token_stream(y, None, ROWS, B) for y in (x.output, x.d_output)]
    (prepared,) = launch(
        functools.partial(_prepare, softmax),
        name="attention_backward_prepare",
        consumers=int(zeros is not None),
        blocks=B * N * T // ROWS,
        results=[Prepared(vectors, terms, zeros)],
        scratch=(barrier_for(streams), *(aliased(stream.format.slots(1)) for stream in streams)),
    )(streams, (statistics, d_residual), x.primal.sinks)
    return prepared._replace(has_large_rows=has_large_rows)


def _prepare(
    softmax: Softmax,
    streams: list[Stream],
    per_query: tuple[Statistics, Ref | None],
    sinks: Ref | None,
    results: Prepared,
    arrived: Ref,
    *buffers: Ref,
) -> None:
    B, N, _, T = results.vectors.shape
    batch_index, row_block, head = _block_position(B, T // ROWS, N)
    if results.zeros is not None:

        @pl.when(lax.axis_index(WARPGROUP) == 1)
        def _clear() -> None:
            zeros: Ref = results.zeros
            zeros[batch_index, head, row_block] = jnp.zeros(zeros.shape[3:], jnp.float32)

    @pl.when(lax.axis_index(WARPGROUP) == 0)
    def _sum_rows() -> None:
        rows, tiles = pl.ds(row_block * ROWS, ROWS), [Slots(*buffer) for buffer in buffers]
        for tile, stream in zip(tiles, streams, strict=True):
            stream.load((batch_index, row_block * ROWS, head, 0), tile, 0, arrived)
        statistics, d_residual = jax.tree.map(
            lambda ref: plgpu.load(ref.at[batch_index, head, rows], layout=PER_ROW, optimized=False),
            per_query,
        )
        sink = None if sinks is None else sinks[broadcast_index(sinks, batch_index, B), head]
        log_sum = jnp.log(statistics.denominator(softmax.form.unit, sink)) * (1 / softmax.form.unit)
        is_large = softmax.is_large(statistics)
        lse = jnp.where(is_large, 0.0, jnp.where(statistics.has_keys, statistics.row_max, 0.0) + log_sum)
        apart = [jnp.where(is_large, x, 0.0) for x in (statistics.row_max, log_sum)]

        plgpu.barrier_wait(arrived)
        dots = _row_dots(*tiles)
        delta = jnp.where(statistics.has_keys, dots if d_residual is None else dots - d_residual, 0.0)
        for i, vector in enumerate(Vectors(delta, lse * softmax.exponent_per_score, *apart)):
            write(results.vectors.at[batch_index, head, i, rows], vector)
        if results.terms is not None:
            for i, term in enumerate(terms_of(lse) + terms_of(delta)):
                write(results.terms.at[batch_index, head, i, rows], term)


def _row_dots(output: Slots, d_output: Slots) -> jax.Array:
    """On the tensor cores, so that where the output is one key's value, the result has the bits of its dP."""

    def multiply(products: Ref) -> jax.Array:
        dot_rows(products, output.panels(0), d_output.panels(0))
        return products[...]

    products = with_accumulators(multiply, ROWS)
    row, column = (plgpu.broadcasted_iota(jnp.int32, (ROWS, ROWS), axis, layout=MATRIX) for axis in (0, 1))
    return jnp.where(row == column, products, 0.0).sum(axis=1)


def finish(sums: jax.Array, query: jax.Array, lengths: jax.Array | None, scoring: Scoring) -> jax.Array:
    """dQ, from its unscaled float32 panels."""
    B, T, N, _ = query.shape
    return launch(
        _finish,
        name="attention_backward_finish",
        consumers=0,
        blocks=B * N * pl.cdiv(T, ROWS),
        results=jax.ShapeDtypeStruct(query.shape, query.dtype),
        scratch=[Staging.scratch(1, query.dtype)],
    )(sums.reshape(*sums.shape[:3], -1, ROWS, STRIP), lengths, scoring.only_scale())


def _finish(sums: Ref, lengths: Ref | None, scoring: Scoring, result: Ref, staging: Ref) -> None:
    B, T, N, H = result.shape
    batch_index, row_block, head = _block_position(B, pl.cdiv(T, ROWS), N)
    refs = (sums.at[batch_index, head, row_block, i] for i in range(H // STRIP))
    strips = [plgpu.load(ref, layout=MATRIX, optimized=False) for ref in refs]
    strips += strips[:1] * (-H % PANEL // STRIP)  # To whole panels. The store drops the overhang.
    d_query = jnp.concatenate(strips, axis=1) * scoring.scale(batch_index)
    d_query = zero_past_length(d_query, lengths, batch_index, B, row_block * ROWS)
    Staging(staging, 0).store(d_query, result, batch_index, row_block * ROWS, head)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _block_position(batch: int, row_blocks: int, heads: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    rest, head = unsigned_divmod(batch * row_blocks * heads - 1 - lax.axis_index(BLOCK), heads)
    return *unsigned_divmod(rest, row_blocks), head

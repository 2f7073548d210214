"""The two memory-bound kernels around the backward pass. A block takes 64 queries of one head.

Both run from the last batch entry to the first, against the kernel between them, so each of the three starts
on what the one before has left in L2.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.roles import launch
from jax_cluster._ops.attention.softmax import Softmax
from jax_cluster._ops.attention.tiles import (
    MATRIX,
    PANEL,
    PER_ROW,
    ROWS,
    STRIP,
    SUM_PANEL,
    Staging,
    TileRing,
    Tokens,
    across,
    entry,
    pad_to,
    round_up,
)
from jax_cluster.primitives.scalar import unsigned_divmod
from jax_cluster.primitives.smem import Ref


def prepare(
    output: jax.Array,
    d_output: jax.Array,
    residual: jax.Array,
    d_residual: jax.Array | None,
    lengths: jax.Array | None,
    softmax: Softmax,
    zero_panels: int,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The `levels` and `offsets` of `Inputs`, and zeros for dQ: `[B, N, 64 queries, zero_panels]` panels."""
    (B, _, N, value_dim), tile = output.shape, softmax.tiling.column_tile
    residual = pad_to(residual, 2, tile, -jnp.inf)
    d_residual = None if d_residual is None else pad_to(d_residual, 2, tile)
    row_blocks = residual.shape[2] // ROWS
    zeros = jax.ShapeDtypeStruct((B, N, row_blocks, zero_panels, *SUM_PANEL), jnp.float32)
    per_query = jax.ShapeDtypeStruct(residual.shape, jnp.float32)
    return launch(
        functools.partial(_prepare, softmax.level_per_logit),
        name="backward_prepare",
        consumers=0,
        blocks=B * N * row_blocks,
        results=(per_query, per_query, zeros if zero_panels else None),
        scratch=[TileRing.scratch(1, ROWS, round_up(value_dim, PANEL), output.dtype, consumers=1)] * 2,
    )([Tokens.of(x, None, ROWS, B) for x in (output, d_output)], (residual, d_residual, lengths))


def _prepare(
    level_per_logit: float,
    tokens: list[Tokens],
    arrays: Any,
    levels: Ref,
    offsets: Ref,
    zeros: Ref,
    *scratch: Any,
) -> None:
    (residuals, d_residuals, lengths), (B, N, T) = arrays, levels.shape
    batch, row_block, head = _block_position(B, T // ROWS, N)
    rows, rings = (batch, head, pl.ds(row_block * ROWS, ROWS)), [TileRing(ring) for ring in scratch]
    for ring, source in zip(rings, tokens, strict=True):
        ring.open()
        ring.fill(0, source, batch, row_block * ROWS, head)
    residual = plgpu.load(residuals.at[rows], layout=PER_ROW, optimized=False)
    d_residual = (
        0.0 if d_residuals is None else plgpu.load(d_residuals.at[rows], layout=PER_ROW, optimized=False)
    )
    if zeros is not None:
        zeros[batch, head, row_block] = jnp.zeros(zeros.shape[3:], jnp.float32)
    for ring in rings:
        ring.wait(0)
    factors = (
        [plgpu.load(panel, layout=MATRIX).astype(jnp.float32) for panel in ring.panels(0)] for ring in rings
    )
    dots = functools.reduce(jnp.add, map(jnp.multiply, *factors)).sum(axis=1)
    if lengths is not None:
        dots = jnp.where(_rows_left(lengths, batch, B, row_block) > 0, dots, 0.0)
    levels[rows] = jnp.where(residual == -jnp.inf, jnp.inf, residual * level_per_logit)
    offsets[rows] = jnp.where(residual == -jnp.inf, 0.0, d_residual - dots)


def finish(sums: jax.Array, query: jax.Array, lengths: jax.Array | None, softmax: Softmax) -> jax.Array:
    """dQ, from its unscaled float32 panels."""
    B, T, N, _ = query.shape
    return launch(
        _finish,
        name="backward_finish",
        consumers=0,
        blocks=B * N * pl.cdiv(T, ROWS),
        results=jax.ShapeDtypeStruct(query.shape, query.dtype),
        scratch=[Staging.scratch(1, query.dtype)],
    )(sums.reshape(*sums.shape[:3], -1, ROWS, STRIP), lengths, softmax.without_bias())


def _finish(sums: Ref, lengths: Ref, softmax: Softmax, d_query: Ref, staging: Any) -> None:
    B, T, N, H = d_query.shape
    batch, row_block, head = _block_position(B, pl.cdiv(T, ROWS), N)
    refs = (sums.at[batch, head, row_block, i] for i in range(round_up(H, PANEL) // STRIP))
    total = jnp.concatenate([plgpu.load(ref, layout=MATRIX, optimized=False) for ref in refs], axis=1)
    total *= softmax.scale(batch)
    if lengths is not None:
        total = jnp.where(across(_rows_left(lengths, batch, B, row_block), total.shape[1]) > 0, total, 0.0)
    Staging(staging, 0).store(total, d_query, batch, row_block * ROWS, head)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _block_position(batch: int, row_blocks: int, heads: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    rest, head = unsigned_divmod(batch * row_blocks * heads - 1 - lax.axis_index("block"), heads)
    return *unsigned_divmod(rest, row_blocks), head


def _rows_left(lengths: Ref, batch: jax.Array, batch_size: int, row_block: jax.Array) -> jax.Array:
    row = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW) + row_block * ROWS
    return lengths[entry(lengths, batch, batch_size)] - row

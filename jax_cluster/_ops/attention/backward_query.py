"""dQ in a kernel of its own, for gradients that repeat bit for bit.

It keeps a tile of queries and streams the keys, so each sum has one order. The price is S and dP once more.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.gradients import Inputs
from jax_cluster._ops.attention.mask import Place
from jax_cluster._ops.attention.roles import launch, load_column_tiles, load_row_tiles, run_roles
from jax_cluster._ops.attention.schedule import Job
from jax_cluster._ops.attention.tiles import (
    MATRIX,
    PANEL,
    PER_ROW,
    ROWS,
    SUM_PANEL,
    Staging,
    TileRing,
    across,
    dot_rows,
    split_columns,
)
from jax_cluster.primitives.scalar import opaque_zero
from jax_cluster.primitives.smem import Ref
from jax_cluster.primitives.turns import Turns

KEY_TILE = ROWS


def query_tile(key_width: int, value_width: int) -> int:
    return 2 * ROWS if max(key_width, value_width) <= 2 * PANEL else ROWS


def run(inputs: Inputs, key_width: int, value_width: int) -> jax.Array:
    """The unscaled dQ, as `[batch, head, 64 queries, panel]` float32 panels."""
    tiling, dtype = inputs.mask.tiling, inputs.query.array.dtype
    consumers = tiling.row_tile // ROWS
    stages = 2 * consumers
    ring = functools.partial(TileRing.scratch, dtype=dtype, consumers=consumers, block_rows=ROWS)
    shape = (tiling.batch, tiling.heads, pl.cdiv(tiling.rows, ROWS), key_width // PANEL, *SUM_PANEL)
    return launch(
        _kernel,
        name=f"backward_{tiling.row_tile}x{KEY_TILE}_queries",
        consumers=consumers,
        blocks=inputs.schedule.blocks,
        results=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch=(
            Staging.scratch(consumers, dtype),
            ring(1, tiling.row_tile, key_width),
            ring(1, tiling.row_tile, value_width),
            ring(stages, KEY_TILE, key_width),
            ring(stages, KEY_TILE, value_width),
        ),
    )(inputs)


def _kernel(inputs: Inputs, d_query: Ref, staging: Any, *rings: Any) -> None:
    queries, d_outputs, keys, values = map(TileRing, rings)
    count, tiling = inputs.schedule.counts[lax.axis_index("block")], inputs.mask.tiling
    job = functools.partial(inputs.schedule.job, lax.axis_index("block"))
    producers = [
        functools.partial(load_column_tiles, keys, inputs.key, job, count, tiling.heads),
        functools.partial(load_column_tiles, values, inputs.value, job, count, tiling.heads),
        functools.partial(load_row_tiles, queries, inputs.query, job, count),
        functools.partial(load_row_tiles, d_outputs, inputs.d_output, job, count),
    ]

    def consume(warpgroup: jax.Array) -> None:
        consumer = _Consumer(
            inputs, d_query, warpgroup, Staging(staging, warpgroup), queries, d_outputs, keys, values
        )
        lax.fori_loop(0, count, lambda turn, step: consumer.run_job(turn, job(turn), step), jnp.int32(0))
        consumer.turns.close()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    run_roles(tiling.row_tile // ROWS, producers, consume)


class _Consumer:
    def __init__(
        self, inputs: Inputs, d_query: Ref, warpgroup: jax.Array, staging: Staging, *rings: TileRing
    ) -> None:
        self.inputs, self.d_query, self.warpgroup, self.staging = inputs, d_query, warpgroup, staging
        self.queries, self.d_outputs, self.keys, self.values = rings
        self.turns = Turns(warpgroup, inputs.mask.tiling.row_tile // ROWS)
        self.holds_rows = self.queries.rows > ROWS  # Narrow heads leave room for Q and dO in registers.
        for ring in rings:
            ring.open()

    def run_job(self, turn: jax.Array, job: Job, first_step: jax.Array) -> jax.Array:
        first_row = job.row + self.warpgroup * ROWS
        row = jnp.maximum(first_row, 0)
        levels, offsets = (
            plgpu.load(ref.at[job.batch, job.head, pl.ds(row, ROWS)], layout=PER_ROW, optimized=False)
            for ref in (self.inputs.levels, self.inputs.offsets)
        )
        self.queries.wait(turn)
        self.d_outputs.wait(turn)
        held = None
        if self.holds_rows:
            held = [[plgpu.load(panel, layout=MATRIX) for panel in panels] for panels in self.rows(0)]
            plgpu.commit_smem()  # Orders these reads before the TMA that refills the slots.
            self.release_rows(turn)

        def accumulate(total: Ref) -> jax.Array:
            @pl.loop(0, job.steps)
            def _(i: jax.Array) -> None:
                place, step = Place(job.batch, job.head, row, job.spans.start + i), first_step + i
                self.step(job, place, step, held or self.rows(opaque_zero(step)), levels, offsets, total)

            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((ROWS, self.d_query.shape[3] * PANEL), jnp.float32))
        if not self.holds_rows:
            self.release_rows(turn)

        @pl.when(first_row >= 0)
        def _() -> None:
            for i, panel in enumerate(split_columns(total, PANEL)):
                self.staging.send_sum(panel, self.d_query.at[job.batch, job.head, row // ROWS, i], add=False)

        return first_step + job.steps

    def rows(self, slot: Any) -> list[list[Ref]]:
        return [ring.panels(slot, self.warpgroup) for ring in (self.queries, self.d_outputs)]

    def release_rows(self, turn: jax.Array) -> None:
        self.queries.release(turn)
        self.d_outputs.release(turn)

    def step(
        self,
        job: Job,
        place: Place,
        step: jax.Array,
        rows: Any,
        levels: jax.Array,
        offsets: jax.Array,
        total: Ref,
    ) -> None:
        (query, d_output), slot = rows, self.keys.slot(step)

        def differentiate(products: Ref, d_probabilities: Ref) -> jax.Array:
            self.turns.take()
            dot_rows(products, query, self.keys.panels(slot))
            later = dot_rows(d_probabilities, d_output, self.values.panels(slot))
            self.turns.give()
            bias = self.inputs.softmax.load_bias(place)
            scores = plgpu.wgmma_accumulator_load(products, wait_n=later)
            _, slopes = self.inputs.probabilities(scores, bias, across(levels, KEY_TILE), place, job.spans)
            return slopes * (d_probabilities[...] + across(offsets, KEY_TILE))

        self.keys.wait(step)
        self.values.wait(step)
        d_scores = pl.run_scoped(differentiate, *[plgpu.ACC((ROWS, KEY_TILE), jnp.float32)] * 2)
        self.values.release(step)
        self.keys.weigh(total, d_scores.astype(self.inputs.query.array.dtype), slot)
        plgpu.wgmma_wait(0)
        self.keys.release(step)

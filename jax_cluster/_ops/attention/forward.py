"""The forward kernel: flash attention with a producer and one consumer warpgroup for every 64 queries.

It follows FlashAttention-3 (Shah et al., 2024). A step starts the scores of one key tile together with the
output product of the tile before, and runs its softmax under the latter. That holds from job to job too.
"""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._hardware import target_device
from jax_cluster._ops.attention import split
from jax_cluster._ops.attention.config import Plan, forward_plan
from jax_cluster._ops.attention.mask import Mask, Place, Tiling
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.roles import launch, load_column_tiles, load_row_tiles, run_roles
from jax_cluster._ops.attention.schedule import Job, Schedule, schedule
from jax_cluster._ops.attention.softmax import Running, Softmax
from jax_cluster._ops.attention.tiles import (
    MATRIX,
    ROWS,
    Staging,
    TileRing,
    Tokens,
    across,
    dot_rows,
    entry,
    round_up,
)
from jax_cluster.primitives.smem import Ref
from jax_cluster.primitives.turns import Turns


class _Inputs(NamedTuple):
    query: Tokens
    key: Tokens
    value: Tokens
    sinks: Any
    mask: Mask
    softmax: Softmax
    schedule: Schedule


class _Block(NamedTuple):
    """What the warpgroups of a block share."""

    plan: Plan
    inputs: _Inputs
    output: Ref
    residual: Ref
    queries: TileRing
    keys: TileRing
    values: TileRing
    staging: Any
    merge: Any

    @property
    def job_count(self) -> jax.Array:
        return self.inputs.schedule.counts[lax.axis_index("block")]

    def job(self, turn: Any) -> Job:
        job = self.inputs.schedule.job(lax.axis_index("block"), turn)
        return job if self.plan.key_splits == 1 else split.share_of(job, self.plan.key_splits)


def forward(operands: Operands, options: Options) -> tuple[jax.Array, jax.Array]:
    """The output [B, T, N, Hv] and the log-sum-exp [B, N, T]."""
    (B, T, N, H), (_, S, K, value_dim) = operands.query.shape, operands.value.shape
    dtype, plan = operands.query.dtype, forward_plan(operands, options)
    tiling = Tiling(B, N, T, S, plan.query_tile, plan.key_tile)
    mask = Mask.of(operands, options, tiling)
    blocks = target_device().sm_count if plan.key_splits == 1 else B * N * len(tiling.first_rows)
    inputs = _Inputs(
        query=Tokens.of(operands.query, None, plan.query_tile, B),
        key=Tokens.of(operands.key, operands.key_lengths, plan.key_tile, B),
        value=Tokens.of(operands.value, operands.key_lengths, plan.key_tile, B),
        sinks=operands.sinks,
        mask=mask,
        softmax=Softmax.of(operands, options, tiling),
        schedule=schedule(mask, heads=N, blocks=blocks, bytes_per_head=2 * S * (H + value_dim) * K // N + 1),
    )
    ring = functools.partial(TileRing.scratch, dtype=dtype, consumers=plan.consumers)
    output, residual = launch(
        functools.partial(_kernel, plan),
        name=f"forward_{plan.name}",
        consumers=plan.consumers,
        blocks=inputs.schedule.blocks,
        cluster={split.AXIS: plan.key_splits} if plan.key_splits > 1 else {},
        results=(
            jax.ShapeDtypeStruct((B, T, N, value_dim), dtype),
            jax.ShapeDtypeStruct((B, N, round_up(T, ROWS)), jnp.float32),
        ),
        scratch=(
            ring(plan.query_stages, plan.query_tile, plan.key_width, block_rows=ROWS),
            ring(plan.stages, plan.key_tile, plan.key_width),
            ring(
                plan.stages,
                plan.key_tile,
                plan.value_width,
                block_rows=ROWS if plan.value_width > ROWS else None,
            ),
            Staging.scratch(plan.consumers, dtype),
            split.scratch(plan.consumers) if plan.key_splits > 1 else None,
        ),
    )(inputs)
    return output, residual[:, :, :T]


def _kernel(plan: Plan, inputs: _Inputs, output: Ref, residual: Ref, *scratch: Any) -> None:
    queries, keys, values, staging, merge = scratch
    block = _Block(
        plan, inputs, output, residual, TileRing(queries), TileRing(keys), TileRing(values), staging, merge
    )
    jobs, heads = (block.job, block.job_count), inputs.mask.tiling.heads
    run_roles(
        plan.consumers,
        producers=[
            lambda: block.keys.pass_by(load_column_tiles(block.keys, inputs.key, *jobs, heads)),
            lambda: load_column_tiles(block.values, inputs.value, *jobs, heads),
            lambda: load_row_tiles(block.queries, inputs.query, *jobs),
        ],
        consume=lambda warpgroup: pl.run_scoped(
            lambda accumulator: _Consumer(block, warpgroup, accumulator).run(),
            plgpu.ACC((ROWS, plan.value_width), jnp.float32),
        ),
    )


class _Consumer:
    """One warpgroup: 64 queries of each job. `step` counts key tiles over all of the block's jobs."""

    def __init__(self, block: _Block, warpgroup: jax.Array, accumulator: Ref) -> None:
        self.block, self.warpgroup, self.accumulator = block, warpgroup, accumulator
        self.softmax = block.inputs.softmax
        self.staging = Staging(block.staging, warpgroup)
        self.turns = Turns(warpgroup, block.plan.consumers)

    def run(self) -> None:
        block = self.block
        for ring in (block.queries, block.keys, block.values):
            ring.open()
        block.keys.wait(0)
        zero = jnp.int32(0)
        lax.fori_loop(0, block.job_count, self.run_job, (zero, *self.open_job(zero, zero, None)))
        self.turns.close()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def open_job(self, turn: jax.Array, step: jax.Array, pending: Any) -> tuple[jax.Array, Running]:
        """A job's first step, which also completes the previous job's output."""
        job = self.block.job(turn)
        self.block.queries.wait(turn)
        return self.step(
            turn, job, self.query(turn), step, job.spans.start, pending, self.softmax.lowest_level()
        )

    def query(self, turn):
        panels = self.block.queries.panels(self.block.queries.slot(turn), self.warpgroup)
        return [plgpu.load(p, layout=MATRIX) for p in panels] if os.environ.get("X_QREGS") == "1" else panels

    def run_job(self, turn: jax.Array, carry: tuple[jax.Array, jax.Array, Running]) -> Any:
        first_step, weights, running = carry
        job, query = self.block.job(turn), self.query(turn)

        def further_step(i: jax.Array, carry: tuple[jax.Array, Running]) -> tuple[jax.Array, Running]:
            pending, running = carry
            weights, tile = self.step(
                turn, job, query, first_step + i, job.spans.start + i, pending, running.level
            )
            running, shrink = self.softmax.combine(running, tile)
            self.accumulator[...] = self.weighted_values() * across(shrink, self.accumulator.shape[1])
            return weights, running

        weights, running = lax.fori_loop(1, job.steps, further_step, (weights, running))
        step = first_step + job.steps
        if os.environ.get("X_QREGS") == "1":
            plgpu.commit_smem()
            self.block.queries.release(turn)

        def drain() -> tuple[jax.Array, Running]:
            self.start_output_product(step - 1, weights)
            plgpu.wgmma_wait(0)
            return weights, running

        if self.block.plan.key_splits > 1:
            following = drain()
        else:
            following = lax.cond(
                turn + 1 < self.block.job_count, lambda: self.open_job(turn + 1, step, weights), drain
            )
        self.finish(turn, running)
        self.accumulator[...] = plgpu.layout_cast(jnp.zeros(self.accumulator.shape, jnp.float32), MATRIX)
        return step, *following

    def weighted_values(self) -> jax.Array:
        return plgpu.wgmma_accumulator_load(self.accumulator, wait_n=None)

    def start_output_product(self, step: jax.Array, weights: jax.Array) -> int:
        self.block.values.wait(step)
        return self.block.values.weigh(self.accumulator, weights, self.block.values.slot(step))

    def step(
        self,
        turn: jax.Array,
        job: Job,
        query,
        step: jax.Array,
        tile: jax.Array,
        pending: Any,
        level: jax.Array,
    ) -> tuple[jax.Array, Running]:
        """Weighs one key tile, and adds the `pending` weights' values to the output. Leaves nothing in flight."""
        block = self.block
        place = Place(job.batch, job.head, jnp.maximum(job.row + self.warpgroup * ROWS, 0), tile)

        def multiply(products: Ref) -> jax.Array:
            dot_rows(products, query, block.keys.panels(block.keys.slot(step)))
            later = 0 if pending is None else self.start_output_product(step - 1, pending)
            self.turns.give()
            return plgpu.wgmma_accumulator_load(
                products, wait_n=later if os.environ.get("X_OVERLAP", "1") == "1" else 0
            )

        bias = self.softmax.load_bias(place)
        self.turns.take()
        products = pl.run_scoped(multiply, plgpu.ACC((ROWS, block.plan.key_tile), jnp.float32))
        block.keys.release(step)
        if os.environ.get("X_QREGS") != "1":
            pl.when(tile + 1 == job.spans.stop)(lambda: block.queries.release(turn))
        scores, _ = self.softmax.scores(products, bias, place)
        weights, running = self.softmax.weigh_tile(block.inputs.mask.apply(scores, place, job.spans), level)
        weights, sums = lax.optimization_barrier(
            (weights, running.sums)
        )  # Or LLVM sinks them below the wait.
        block.keys.wait(
            step + 1
        )  # Here because it is a branch, across which ptxas cannot lift the next wait.
        if pending is not None:
            plgpu.wgmma_wait(0)
            block.values.release(step - 1)
        weights = lax.optimization_barrier(weights.astype(block.output.dtype))  # Or the loops carry float32.
        return weights, running._replace(sums=sums)

    def finish(self, turn: jax.Array, running: Running) -> None:
        block, sinks = self.block, self.block.inputs.sinks
        job = block.inputs.schedule.job(lax.axis_index("block"), turn)
        row = job.row + self.warpgroup * ROWS

        def write(weighted: jax.Array, level: jax.Array, total: jax.Array) -> None:
            sink = None if sinks is None else sinks[entry(sinks, job.batch, block.output.shape[0]), job.head]
            factor, log_sum = self.softmax.normalise(level, total, sink)
            self.staging.store(
                weighted * across(factor, weighted.shape[1]), block.output, job.batch, row, job.head
            )
            block.residual[job.batch, job.head, pl.ds(row, ROWS)] = log_sum

        partial, writes = (self.weighted_values(), running.level, running.sums.sum(axis=1)), row >= 0
        if block.plan.key_splits > 1:
            merger = split.Merger(
                block.merge, self.staging, self.softmax, self.warpgroup, block.plan.key_splits
            )
            partial, writes = merger.merge(job, *partial), writes & merger.is_owner
        pl.when(writes)(lambda: write(*partial))

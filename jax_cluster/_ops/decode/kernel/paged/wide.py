"""The consumers for latent caches, and for values of more than 256 numbers, which no warpgroup could hold.

As in DeepSeek's FlashMLA, two warpgroups have the same 64 rows and half of the output's columns each. The
leader makes a tile's weights, and hands them to the follower through shared memory. A latent cache's tile serves as
both keys and values, so it is read once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged import results
from jax_cluster._ops.decode.kernel.paged.block import Block
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.schedule import Work
from jax_cluster._pipeline.registers import (
    MATRIX,
    PANEL,
    PER_ROW,
    ROWS,
    across,
    dot_rows,
    read,
    with_accumulators,
    write,
)
from jax_cluster.primitives import ptx
from jax_cluster.primitives.open_ring import OpenRing
from jax_cluster.primitives.ring import RingBarriers
from jax_cluster.primitives.scalar import opaque_zero
from jax_cluster.primitives.smem import Ref, tiled_smem

_LEADER, _FOLLOWER = 0, 1


class Handover(NamedTuple):
    weights: Ref
    statistics: Statistics  # With this step's keys.
    barriers: RingBarriers


def scratch(plan: Plan, dtype: jax.typing.DTypeLike) -> Handover:
    per_row: Ref = plgpu.SMEM((ROWS,), jnp.float32)
    weights = tiled_smem((ROWS, plan.key_tile), dtype)
    return Handover(weights, Statistics(per_row, per_row), OpenRing.barriers(1, consumers=1))


def consume(block: Block, handover: Handover, warpgroup: jax.Array) -> None:
    consumer = _Consumer(block, handover)
    lax.cond(warpgroup == _LEADER, consumer.lead, consumer.follow)


class _Step(NamedTuple):
    work_index: jax.Array
    work: Work
    tile: jax.Array  # Among the sequence's key tiles.
    number: jax.Array  # Among all of the block's steps.


# From a step and the statistics so far: the tile's weights, and the statistics with them.
_Weigh = Callable[[_Step, Statistics], tuple[jax.Array, Statistics]]


class _Consumer:
    def __init__(self, block: Block, handover: Handover) -> None:
        self.block, self.handover, self.ring = block, handover, OpenRing(handover.barriers)
        self.queries, self.keys, self.values = block.pipelines
        self.mask, self.softmax = block.inputs.mask, block.inputs.scoring.softmax
        self.half = block.plan.value_width // 2

    def lead(self) -> None:
        for pipeline in (self.queries, *self.block.pools):
            pipeline.open()
        self.run(_LEADER, self.make_weights)

    def follow(self) -> None:
        self.values.open()
        self.run(_FOLLOWER, self.take_weights)

    def run(self, role: int, weigh: _Weigh) -> None:
        block, column = self.block, role * self.half

        def run_step(
            step_of: Callable[[jax.Array], _Step], output_acc: Ref, i: jax.Array, before: Statistics
        ) -> Statistics:
            step = step_of(i)
            weights, after = weigh(step, before)
            so_far = plgpu.wgmma_accumulator_load(output_acc, wait_n=None)
            output_acc[...] = so_far * across(self.softmax.ratio(before.row_max, after.row_max), self.half)
            values = self.values.tiles.whole.at[self.values.slot(step.number), :, pl.ds(column, self.half)]
            plgpu.wgmma(output_acc, weights, values)
            plgpu.wgmma_wait(0)
            self.values.release(step.number)
            return after

        def run_work(work_index: jax.Array, first_step: jax.Array) -> jax.Array:
            work = block.inputs.schedule[work_index]
            step_of = lambda i: _Step(work_index, work, work.spans.start + i, first_step + i)

            def sum_up(output_acc: Ref) -> None:
                lowest = self.softmax.lowest_max()
                each = functools.partial(run_step, step_of, output_acc)
                statistics = lax.fori_loop(0, work.steps, each, Statistics(lowest, lowest * 0.0))
                sums = plgpu.wgmma_accumulator_load(output_acc, wait_n=None)
                results.finish(block.inputs.output, block.partials, work, 0, column, sums, statistics)

            if role == _LEADER:
                self.queries.wait(work_index)
            with_accumulators(sum_up, self.half)
            return first_step + work.steps

        lax.fori_loop(0, block.inputs.schedule.count, run_work, jnp.int32(0))

    def make_weights(self, step: _Step, before: Statistics) -> tuple[jax.Array, Statistics]:
        softmax, plan = self.softmax, self.block.plan
        shifted = softmax.raise_max(self.scores(step), before.row_max)
        weights = softmax.weights(shifted.scores, across(shifted.shift, plan.key_tile))
        row_sum = before.row_sum * softmax.ratio(before.row_max, shifted.row_max) + weights.sum(axis=1)
        rounded, after = weights.astype(self.handover.weights.dtype), Statistics(shifted.row_max, row_sum)

        if not plan.is_latent:
            self.values.wait(step.number)

        @pl.when(self.mask.has_unseen_slots(step.work, step.tile))
        def _() -> None:
            @pl.loop(0, plan.value_width // PANEL)
            def _(panel: jax.Array) -> None:
                piece = self.values.tiles.piece(self.values.slot(step.number), 0, panel)
                self.mask.clear_unseen_slots(piece, step.work, step.tile, 0)

            plgpu.commit_smem()

        handed_over = self.ring.acquire(step.number)
        self.handover.weights[...] = rounded
        for ref, value in zip(self.handover.statistics, after, strict=True):
            write(ref, value)
        plgpu.barrier_arrive(handed_over)
        return rounded, after

    def scores(self, step: _Step) -> jax.Array:
        def multiply(products: Ref) -> jax.Array:
            block = opaque_zero(step.number)
            queries = self.queries.tiles.panels(self.queries.slot(step.work_index), block)
            dot_rows(products, queries, self.keys.tiles.panels(self.keys.slot(step.number), block))
            return products[...]

        scores_of = self.block.inputs.scoring.steps(step.work, 0, step.tile)
        self.keys.wait(step.number)
        products = with_accumulators(multiply, self.block.plan.key_tile)
        if not self.block.plan.is_latent:
            self.keys.release(step.number)
        pl.when(step.tile + 1 == step.work.spans.stop)(lambda: self.queries.release(step.work_index))
        return self.mask.apply(scores_of(products), step.work, 0, step.tile)

    def take_weights(self, step: _Step, before: Statistics) -> tuple[jax.Array, Statistics]:
        self.values.wait(step.number)
        self.ring.wait(step.number)
        weights = plgpu.load(self.handover.weights, layout=MATRIX)
        after = Statistics(*(read(ref, PER_ROW) for ref in self.handover.statistics))
        ptx.finish_loads()
        self.ring.release(step.number)
        return weights, after

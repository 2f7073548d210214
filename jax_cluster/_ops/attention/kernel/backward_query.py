"""dQ in a kernel of its own: for wide heads, short sequences, and with a deterministic or a scale's gradient.

It keeps a tile of queries and streams the keys, so each sum has one order. The price is S and dP once more.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.gradients import SCALE_SUMS
from jax_cluster._ops.attention.kernel.backward_inputs import VECTOR, Inputs
from jax_cluster._ops.attention.kernel.roles import launch, load_column_tiles, load_row_tiles, run_roles
from jax_cluster._ops.attention.kernel.schedule import Work
from jax_cluster._ops.attention.kernel.tiles import round_up, strip_sum, zero_past_length
from jax_cluster._ops.attention.kernel.tiling import Place
from jax_cluster._pipeline.pipeline import Pipeline, PipelineScratch
from jax_cluster._pipeline.registers import (
    PANEL,
    ROWS,
    STRIP,
    accumulate,
    across,
    dot_rows,
    with_accumulators,
    write,
    zeros,
)
from jax_cluster._pipeline.staging import Staging
from jax_cluster.primitives.scalar import opaque_zero
from jax_cluster.primitives.smem import Ref
from jax_cluster.primitives.turns import Turns

KEY_TILE = ROWS


@dataclasses.dataclass(frozen=True)
class Plan:
    key_width: int
    value_width: int
    wants_scale: bool = False
    wanted_operands: tuple[int, ...] = ()  # See `Wanted.by_rows`.

    @property
    def row_sums(self) -> int:
        return SCALE_SUMS * (self.wants_scale + len(self.wanted_operands))

    @property
    def consumers(self) -> int:
        """As many as shared memory has room for."""
        return 2 if self.key_width + self.value_width <= 5 * PANEL else 1

    @property
    def stages(self) -> int:
        return 4 if self.key_width + self.value_width <= 4 * PANEL else 2

    @property
    def query_tile(self) -> int:
        return self.consumers * ROWS


class Results(NamedTuple):
    d_query: Ref
    scale_sums: Ref | None  # See `KeySums`.


class _Pipelines(NamedTuple):
    queries: Pipeline
    d_outputs: Pipeline
    keys: Pipeline
    values: Pipeline


def run(inputs: Inputs, plan: Plan) -> Results:
    query = inputs.query.array
    B, T, N, _ = query.shape
    pipeline = functools.partial(Pipeline.scratch, consumers=plan.consumers)
    scale_sums = jax.ShapeDtypeStruct((B, N, plan.row_sums, round_up(T, ROWS)), jnp.float32)
    (results,) = launch(
        functools.partial(_kernel, plan),
        name=f"attention_backward_{plan.query_tile}x{KEY_TILE}_queries",
        consumers=plan.consumers,
        blocks=inputs.schedule.blocks,
        results=[
            Results(jax.ShapeDtypeStruct(query.shape, query.dtype), scale_sums if plan.row_sums else None)
        ],
        scratch=(
            Staging.scratch(plan.consumers, query.dtype),
            *(pipeline([kept], stages=1) for kept in (inputs.query, inputs.d_output)),
            *(pipeline([streamed], stages=plan.stages) for streamed in (inputs.key, inputs.value)),
        ),
    )(inputs)
    return results._replace(scale_sums=results.scale_sums[..., :T]) if plan.row_sums else results


def _kernel(plan: Plan, inputs: Inputs, results: Results, staging: Ref, *scratch: PipelineScratch) -> None:
    streams = inputs.query, inputs.d_output, inputs.key, inputs.value
    pipelines = _Pipelines(*(Pipeline([stream], refs) for stream, refs in zip(streams, scratch, strict=True)))
    schedule, mask = inputs.schedule, inputs.mask
    run_roles(
        plan.consumers,
        producers=[
            lambda: load_column_tiles(pipelines.keys, schedule, mask),
            lambda: load_column_tiles(pipelines.values, schedule, mask),
            lambda: load_row_tiles(pipelines.queries, schedule),
            lambda: load_row_tiles(pipelines.d_outputs, schedule),
        ],
        consume=lambda i: _Consumer(plan, inputs.opened(), pipelines, i, Staging(staging, i), results).run(),
    )


class _Consumer:
    def __init__(
        self,
        plan: Plan,
        inputs: Inputs,
        pipelines: _Pipelines,
        warpgroup: jax.Array,
        staging: Staging,
        results: Results,
    ) -> None:
        self.plan, self.inputs, self.pipelines, self.warpgroup = plan, inputs, pipelines, warpgroup
        self.staging, self.results, self.ping_pong = staging, results, Turns(warpgroup, plan.consumers)

    def run(self) -> None:
        for pipeline in self.pipelines:
            pipeline.open()
        self.pipelines.values.wait(0)
        lax.fori_loop(0, self.inputs.schedule.count, self.run_work, jnp.int32(0))
        self.ping_pong.close()

    def run_work(self, work_index: jax.Array, first_step: jax.Array) -> jax.Array:
        work, kept = self.inputs.schedule[work_index], self.pipelines[:2]
        first_row = work.row + self.warpgroup * ROWS
        start = Place(work.batch_index, work.head, jnp.maximum(first_row, 0), work.spans.start)
        lse, delta = (self.inputs.per_row(vector, start) for vector in (VECTOR.lse, VECTOR.delta))
        for pipeline in kept:
            pipeline.wait(work_index)

        def sum_over_keys(d_query: Ref) -> tuple[jax.Array, list[jax.Array]]:
            def step(i: jax.Array, scale_sums: list[jax.Array]) -> list[jax.Array]:
                place = self.inputs.mask.resolved(start._replace(column_tile=start.column_tile + i), work.row)
                parts = self.step(work, place, first_step + i, lse, delta, d_query)
                return [so_far + part for so_far, part in zip(scale_sums, parts, strict=True)]

            nothing = [zeros(STRIP)] * self.plan.row_sums
            scale_sums = lax.fori_loop(0, work.steps, step, nothing)
            return d_query[...], scale_sums

        d_query, scale_sums = with_accumulators(sum_over_keys, self.plan.key_width)
        pl.when(first_row >= 0)(lambda: self.store(start, d_query, scale_sums))
        for pipeline in kept:
            pipeline.release(work_index)
        return first_step + work.steps

    def step(
        self, work: Work, place: Place, step: jax.Array, lse: jax.Array, delta: jax.Array, d_query: Ref
    ) -> list[jax.Array]:
        """Adds to `d_query`, and returns each thread's parts of the scale's sums."""
        (queries, d_outputs, keys, values), inputs = self.pipelines, self.inputs
        slot, only_slot = keys.slot(step), opaque_zero(step)

        def differentiate(products: Ref, d_weights: Ref) -> tuple[jax.Array, list[jax.Array]]:
            self.ping_pong.take()
            # S = Q Kᵀ
            dot_rows(products, queries.tiles.panels(only_slot, self.warpgroup), keys.tiles.panels(slot))
            d_output = d_outputs.tiles.panels(only_slot, self.warpgroup)
            running = dot_rows(d_weights, d_output, values.tiles.panels(slot))  # dP = dO Vᵀ
            self.ping_pong.give()
            loaded, kept = inputs.scoring.load(place), inputs.scoring.kept(place)
            scores = plgpu.wgmma_accumulator_load(products, wait_n=running)
            # P = exp(S - lse)
            weights = inputs.weights(scores, loaded, across(lse, KEY_TILE), place, work.spans)
            # ptxas would move the exponentials behind the wait for dP. It moves nothing past this wait, a branch.
            with_derivative = lax.optimization_barrier(weights.with_derivative)
            values.wait(step + 1)
            difference = inputs.scoring.through_dropout(d_weights[...], kept) - across(delta, KEY_TILE)
            d_scores = with_derivative * difference  # dS = P (dP - delta)
            terms = list[jax.Array]()
            if self.plan.wants_scale:
                terms += d_scores * scores, with_derivative * scores, weights.plain * difference
            for with_slope in map(weights.with_slope, self.plan.wanted_operands):
                terms += with_slope * difference, with_slope, weights.plain * difference
            return d_scores, list(map(strip_sum, terms))

        keys.wait(step)
        d_scores, scale_parts = with_accumulators(differentiate, KEY_TILE, KEY_TILE)
        values.release(step)
        accumulate(d_query, d_scores.astype(self.results.d_query.dtype), keys.tiles, slot)  # dQ += dS K
        plgpu.wgmma_wait(0)
        keys.release(step)
        return scale_parts

    def store(self, place: Place, d_query: jax.Array, scale_sums: list[jax.Array]) -> None:
        (batch_index, head, row, *_), tiling = place, self.inputs.mask.tiling
        if self.results.scale_sums is not None:
            for i, sums in enumerate(scale_sums):
                write(self.results.scale_sums.at[batch_index, head, i, pl.ds(row, ROWS)], sums.sum(axis=1))
        d_query *= self.inputs.scoring.scale(batch_index)
        d_query = zero_past_length(d_query, self.inputs.mask.traced.rows, batch_index, tiling.batch, row)
        self.staging.store(d_query, self.results.d_query, batch_index, row, head)

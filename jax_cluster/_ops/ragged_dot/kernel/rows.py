"""Ragged rows: the matmul kernel, on tiles that each begin within one group.

A group's last tile is cut to the least of a few heights that holds it. What else it multiplies, the rows that follow
or an earlier tile's, affects only results that it does not store.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.matmul.kernel import block
from jax_cluster._ops.matmul.kernel.epilogue import Epilogue
from jax_cluster._ops.matmul.kernel.main_loop import Arrays, multiply
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import Work
from jax_cluster._ops.matmul.kernel.steps import EpilogueStep
from jax_cluster._ops.ragged_dot.kernel.schedule import Before, SpanSchedule
from jax_cluster._ops.ragged_dot.operands import Factors
from jax_cluster._pipeline.gather import GatheredStream, GatheringPipeline
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.roles import WARPGROUP, run_roles
from jax_cluster.primitives.smem import Ref


class Tables(NamedTuple):
    """The kernel's inputs besides the factors."""

    spans: Ref
    sources: Ref | None  # See `Operands`.


def kernel(
    plan: Plan,
    steps: Sequence[EpilogueStep],
    factors: Factors,
    tables: Tables,
    results: Sequence[Ref],
    scratch: block.Scratch,
) -> None:
    batch, _, rows, *_ = results[0].shape
    schedule = SpanSchedule(plan, tables.spans, Before.GROUP_TILE_ROWS, batch, rows)

    def pipelines(height: int) -> Sequence[Pipeline]:
        terms = block.pipelines(plan, factors, scratch, height)
        if tables.sources is None:
            return terms
        ((a, b),) = (term.streams for term in terms)
        return [GatheringPipeline((GatheredStream(**vars(a), sources=tables.sources), b), scratch.pipeline)]

    whole, *_ = pipelines(plan.tile_m)

    def produce() -> None:
        @pl.loop(0, schedule.count)
        def _(work_index: jax.Array) -> None:
            work = schedule[work_index]
            for height in plan.heights:
                load = functools.partial(block.produce_tile, plan, pipelines(height), work_index, work)
                pl.when(plan.cut_to(height, _rows(_place(work))))(load)

        whole.drain_after(schedule.count * plan.steps)

    def consume(consumer: jax.Array) -> None:
        epilogue = Epilogue(plan, steps, factors, results, scratch.epilogue, consumer)
        _consume_tiles(plan, schedule, whole, epilogue)
        blank = SpanSchedule(plan, tables.spans, Before.BLANK_TILE_ROWS, batch, rows)
        pl.loop(0, blank.count)(lambda index: epilogue.store_zeros(_at(_place(blank[index]))))

    warpgroup, gathers = lax.axis_index(WARPGROUP), plan.problem.gathers
    run_roles(warpgroup, [produce], consume, registers=plan.registers, one_producer_has_all_warps=gathers)


def _consume_tiles(plan: Plan, schedule: SpanSchedule, pipeline: Pipeline, epilogue: Epilogue) -> None:
    """The wgmmas need not know their group, so the search for it runs under them, like the last tile's stores."""

    def one_tile(work_index: jax.Array, last: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        def look_up() -> Arrays:
            work = schedule[work_index]
            for load in epilogue.operands.loads(work):
                load()
            return _place(work)

        place, held = last
        sums, place = multiply(
            plan,
            pipeline,
            work_index,
            [*epilogue.held_stores(_at(place), held), look_up],
            _rows,
            lambda place: block.origin_of(plan, _at(place)),
        )
        return place, epilogue.finish(_at(place), sums, {}, [])

    nowhere = [jnp.int32(0)] * 4  # It has no rows, so nothing is stored.
    place, held = lax.fori_loop(0, schedule.count, one_tile, (nowhere, epilogue.nothing_held()))
    for store in epilogue.held_stores(_at(place), held):
        store()


def _place(work: Work) -> Arrays:
    """What the stores need of a work item. An example's groups share one output."""
    return [jnp.int32(x) for x in (work.batch_index[0], work.row, work.column, work.end_row)]


def _rows(place: Arrays) -> jax.Array:
    """Those of the group that remain, from the tile's first."""
    _, row, _, end_row = place
    return end_row - row


def _at(place: Arrays) -> Work:
    example, row, column, end_row = place
    return Work((example, 0), 0, row, 0, column, end_row)

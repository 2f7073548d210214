"""A ragged contraction: the matmul kernel, with as many steps for a tile as its group needs.

The steps at a group's two ends also load its neighbours' rows. A factor of zero would not cancel a NaN there, so the
consumers clear those rows of both operands in shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel import block
from jax_cluster._ops.matmul.kernel.epilogue import Epilogue
from jax_cluster._ops.matmul.kernel.factors import corners
from jax_cluster._ops.matmul.kernel.main_loop import Arrays, Sums, end_step, own_products
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import Work, numbered_tile
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.operands import Factors
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import MATRIX, PANEL, STRIP, with_accumulators
from jax_cluster._pipeline.roles import WARPGROUP, run_roles
from jax_cluster._pipeline.work_queue import QueueScratch, WorkQueue
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_LONG_GROUP = 2  # Times the mean size.
# The steps so far, the last tile's number, and its held results.
_Consumed = tuple[jax.Array, jax.Array, Arrays]


class _Rows(NamedTuple):
    """A group's rows. Its loads begin with a whole strip of 8, as the `Tiled` format needs."""

    first_strip: jax.Array
    start: jax.Array  # This and `end` count from there.
    end: jax.Array
    steps: jax.Array

    @classmethod
    def of(cls, plan: Plan, groups: Groups, work: Work) -> "_Rows":
        first_strip, start = unsigned_divmod(groups.starts[work.batch_index], STRIP)
        end = groups.ends[work.batch_index] - first_strip * STRIP
        steps, _ = unsigned_divmod(end + (plan.tile_k - 1), plan.tile_k)
        return cls(first_strip, start, end, jnp.where(start < end, steps, 0))

    def offset(self, plan: Plan, index: jax.Array) -> jax.Array:
        """Of a step's rows. The first rows come last, so that both ends are cleared under earlier wgmmas."""
        return jnp.where(index + 1 < self.steps, index + 1, 0) * plan.tile_k


class Tables(NamedTuple):
    """The kernel's inputs besides the factors."""

    groups: Groups
    order: Ref  # The groups of all examples, as they are taken.
    counter: Ref

    @classmethod
    def of(cls, groups: Groups, rows: int) -> "Tables":
        """Long groups go first. The rest stay mixed, since short ones wait for memory and others do not."""
        sizes = jnp.maximum(groups.ends - groups.starts, min(rows, _LONG_GROUP * rows // groups.number))
        return cls(groups, jnp.argsort(-sizes.reshape(-1), stable=True), WorkQueue.counter())


class Scratch(NamedTuple):
    matmul: block.Scratch
    queue: QueueScratch
    cleared: Ref  # A barrier on which each consumer arrives when it has cleared its share of a slot.

    @classmethod
    def of(cls, plan: Plan, factors: Factors) -> "Scratch":
        cleared = plgpu.Barrier(num_arrivals=plan.consumers)
        return cls(block.scratch_types(plan, factors), WorkQueue.scratch(plan.consumers), cleared)


def kernel(plan: Plan, factors: Factors, tables: Tables, results: Sequence[Ref], scratch: Scratch) -> None:
    """A tile's cost follows its group's size, so the blocks take tiles from a queue."""
    queue, groups = WorkQueue(tables.counter, scratch.queue, plan.tiles), tables.groups
    (pipeline,) = block.pipelines(plan, factors, scratch.matmul)
    tile = functools.partial(numbered_tile, plan, (groups.starts.shape[0], groups.number))

    def in_order(number: jax.Array) -> jax.Array:
        per_group = plan.tile_rows * plan.tile_columns
        place, within = unsigned_divmod(number, per_group)
        return tables.order[place] * per_group + within

    def produce_tile(number: jax.Array, first_step: jax.Array) -> jax.Array:
        work = tile(in_order(number))
        rows = _Rows.of(plan, groups, work)

        @pl.loop(0, rows.steps)
        def _(index: jax.Array) -> None:
            row = rows.first_strip * STRIP + rows.offset(plan, index)
            pipeline.fill(first_step + index, *corners(plan, work, row))

        return first_step + rows.steps

    def produce() -> None:
        queue.produce(produce_tile, jnp.int32(0))

    def consume(consumer: jax.Array) -> None:
        epilogue = Epilogue(plan, [], factors, results, scratch.matmul.epilogue, consumer)
        keep_only = functools.partial(_keep_only, plan, pipeline, scratch.cleared, consumer)

        def one_tile(number: jax.Array, state: _Consumed) -> _Consumed:
            (first_step, last, held), number = state, in_order(number)
            work = tile(number)
            rows = _Rows.of(plan, groups, work)
            stores = epilogue.held_stores(tile(jnp.maximum(last, 0)), held)
            overlapped = [functools.partial(pl.when(last >= 0), store) for store in stores]
            sums = _multiply(plan, pipeline, first_step, rows, overlapped, keep_only)
            return first_step + rows.steps, number, epilogue.finish(work, sums, {}, [])

        _, last, held = queue.consume(one_tile, (jnp.int32(0), jnp.int32(-1), epilogue.nothing_held()))
        for store in epilogue.held_stores(tile(last), held):
            store()

    run_roles(lax.axis_index(WARPGROUP), [produce], consume, registers=plan.registers)


def _multiply(
    plan: Plan,
    pipeline: Pipeline,
    first_step: jax.Array,
    rows: _Rows,
    overlapped: Sequence[Callable[[], object]],
    keep_only: Callable[[Index, jax.Array, jax.Array], None],
) -> Sums:
    """This consumer's sums for one tile. One of the `overlapped` functions follows each of the first steps."""
    products = own_products(plan, pipeline.slots)

    def run(*accumulators: Ref) -> Sums:
        def take_step(index: jax.Array) -> None:
            step, offset = first_step + index, rows.offset(plan, index)
            start, end = rows.start - offset, rows.end - offset
            pipeline.wait(step)
            pl.when((start > 0) | (end < plan.tile_k))(lambda: keep_only(pipeline.slot(step), start, end))
            for product, accumulator in zip(products, accumulators, strict=True):
                product(pipeline.slot(step), accumulator)
            end_step(plan, pipeline, step, index)

        for index, function in enumerate(overlapped):
            pl.loop(index, jnp.minimum(index + 1, rows.steps))(take_step)
            function()
        pl.loop(len(overlapped), rows.steps)(take_step)
        sums = [[accumulator[...]] for accumulator in accumulators]
        if plan.lags:
            pl.when(rows.steps > 0)(lambda: pipeline.release(first_step + rows.steps - 1))
        return sums

    return with_accumulators(run, *[plan.tile_m] * len(products))


def _keep_only(
    plan: Plan,
    pipeline: Pipeline,
    cleared: Ref,
    consumer: jax.Array,
    slot: Index,
    start: jax.Array,
    end: jax.Array,
) -> None:
    """Clears a slot's other rows. A consumer takes its own panels of `b`, and a share of those of `a`."""
    (a, b), a_panels = pipeline.slots, plan.tile_m // PANEL

    def clear_strip(strip: Index) -> None:
        rows = pl.ds(strip * STRIP, STRIP)
        row = strip * STRIP + plgpu.broadcasted_iota(jnp.int32, (PANEL, STRIP), 1, layout=MATRIX)

        def clear(ref: Ref) -> None:
            ref = ref.transpose((1, 0))  # Only so do 8 rows fill a warpgroup's registers.
            ref[...] = jnp.where((start <= row) & (row < end), plgpu.load(ref, layout=MATRIX), 0)

        def clear_in_a(panel: jax.Array) -> None:
            if plan.a_is_tiled:
                clear(a.for_compute.at[slot, rows, pl.ds(panel * PANEL, PANEL)])
            else:
                clear(a.panel(slot, panel).at[rows])

        for first in range(0, a_panels, plan.consumers):
            is_needed = first + plan.consumers <= a_panels or first + consumer < a_panels
            pl.when(is_needed)(functools.partial(clear_in_a, first + consumer))
        for panel in range(plan.panels):
            clear(b.panel(slot, consumer * plan.panels + panel).at[rows])

    pl.when(start > 0)(lambda: clear_strip(0))
    pl.loop(unsigned_divmod(end, STRIP)[0], plan.tile_k // STRIP)(clear_strip)
    plgpu.commit_smem()
    plgpu.barrier_arrive(cleared)
    plgpu.barrier_wait(cleared)

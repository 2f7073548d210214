"""The persistent matmul kernel: one warp streams the factors' tiles, and warpgroups multiply and finish them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel import factors
from jax_cluster._ops.matmul.kernel.epilogue import Epilogue, EpilogueScratch
from jax_cluster._ops.matmul.kernel.main_loop import Arrays, Overlapped, multiply
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.scales import Place
from jax_cluster._ops.matmul.kernel.schedule import ALONG_K, Work, dense_schedule, rank
from jax_cluster._ops.matmul.kernel.steps import EpilogueStep
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._pipeline.pipeline import Pipeline, PipelineScratch
from jax_cluster._pipeline.registers import MATRIX, PANEL, STRIP, split_columns
from jax_cluster._pipeline.roles import WARPGROUP, run_roles
from jax_cluster._pipeline.schedules import Schedule
from jax_cluster.primitives.ptx import release_shared_memory, whole_cluster_sync
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class Scratch(NamedTuple):
    pipeline: PipelineScratch  # With `cluster_k`, its overlay holds this block's part of the sums.
    epilogue: EpilogueScratch
    slots_unused: Ref  # With `cluster_k`: a barrier on which each consumer arrives after its last step.


def scratch_types(plan: Plan, operands: Operands) -> Scratch:
    partial_sums, slots_unused = [], None
    if plan.config.cluster_k > 1:  # In strips, so that a peer's loads coalesce.
        shape = plan.tile_n // PANEL, plan.problem.branches, plan.tile_m // STRIP, PANEL, STRIP
        partial_sums = [plgpu.SMEM(shape, jnp.float32)]
        slots_unused = plgpu.Barrier(num_arrivals=plan.consumers)
    streams, *_ = factors.terms(plan, operands)
    pipeline = Pipeline.scratch(streams, stages=plan.stages, consumers=plan.consumers, overlays=partial_sums)
    return Scratch(pipeline, Epilogue.scratch(plan, operands), slots_unused)


def pipelines(plan: Plan, operands: Operands, scratch: Scratch, height: int | None = None) -> list[Pipeline]:
    """One for each term, all through the same slots."""
    return [
        Pipeline(streams, scratch.pipeline, starts_free=True, loads_first=1)
        for streams in factors.terms(plan, operands, height)
    ]


def kernel(
    plan: Plan,
    steps: Sequence[EpilogueStep],
    operands: Operands,
    results: Sequence[Ref],
    scratch: Scratch,
    adds: Ref | None = None,
) -> None:
    """`adds` is an int32 `[1]` that says whether to add to the results."""
    warpgroup = lax.axis_index(WARPGROUP)
    schedule, part = dense_schedule(plan, operands.batch_shape), rank(plan, ALONG_K)
    terms = pipelines(plan, operands, scratch)

    def consume(consumer: jax.Array) -> None:
        is_added = None if adds is None else adds[0] != 0
        epilogue = Epilogue(plan, steps, operands, results, scratch.epilogue, consumer, is_added)
        if plan.config.cluster_k > 1:
            _consume_part_of_tile(plan, schedule, part, terms[0], epilogue, scratch.slots_unused)
        else:
            _consume_tiles(plan, schedule, terms[0], epilogue)

    run_roles(warpgroup, [lambda: _produce(plan, schedule, part, terms)], consume, registers=plan.registers)


def _produce(plan: Plan, schedule: Schedule[Work], part: Index, terms: Sequence[Pipeline]) -> None:
    pl.loop(0, schedule.count)(lambda index: produce_tile(plan, terms, index, schedule[index], part))
    terms[0].drain_after(schedule.count * plan.steps)


def origin_of(plan: Plan, work: Work, part: Index = 0) -> Place:
    return Place(
        work.column, (work.split * plan.config.cluster_k + part) * (plan.steps_per_term * plan.tile_k)
    )


def produce_tile(
    plan: Plan, terms: Sequence[Pipeline], work_index: jax.Array, work: Work, part: Index = 0
) -> None:
    problem, steps = plan.problem, plan.steps_per_term
    first_k = origin_of(plan, work, part).depth
    # A class of rows starts as far before 0 as its rows are misaligned. TMA reads zeros there.
    first_k -= work.row_class * (problem.k % plan.tile_k) & (plan.a_alignment // problem.itemsize - 1)

    for term, pipeline in enumerate(terms):

        @pl.loop(0, steps)
        def _(index: jax.Array) -> None:
            step = work_index * plan.steps + term * steps + index
            if plan.alternates:
                index = jnp.where(work_index & 1 == 1, steps - 1 - index, index)
            pipeline.fill(step, *factors.corners(plan, work, first_k + index * plan.tile_k))


def _consume_tiles(plan: Plan, schedule: Schedule[Work], pipeline: Pipeline, epilogue: Epilogue) -> None:
    """A finished tile waits in registers, rounded, and is stored under the first steps of the next."""

    def one_tile(work_index: jax.Array, held: Arrays) -> Arrays:
        work = schedule[work_index]
        stores = epilogue.held_stores(schedule[jnp.maximum(work_index - 1, 0)], held)
        overlapped: list[Overlapped] = [functools.partial(pl.when(work_index > 0), store) for store in stores]
        scalars = epilogue.operands.read_scalars(work)
        sums, early = multiply(
            plan,
            pipeline,
            work_index,
            overlapped + epilogue.operands.loads(work),
            origin=lambda _: origin_of(plan, work),
        )
        return epilogue.finish(work, sums, scalars, early)

    held = lax.fori_loop(0, schedule.count, one_tile, epilogue.nothing_held())
    for store in epilogue.held_stores(schedule[schedule.count - 1], held):
        store()


def _consume_part_of_tile(
    plan: Plan,
    schedule: Schedule[Work],
    part: Index,
    pipeline: Pipeline,
    epilogue: Epilogue,
    slots_unused: Ref,
) -> None:
    """Each block of the cluster sums its part of K, then adds up its share of the rows in a fixed order."""
    (partial_sums,) = pipeline.overlays
    panels = [lax.axis_index(WARPGROUP) * plan.panels + panel for panel in range(plan.panels)]
    strips, share = plan.tile_m // STRIP, plan.stored_rows // STRIP
    # Where the strips do not divide evenly the last shares overlap, and both blocks store the same bits.
    first_strip = jnp.minimum(part * share, strips - share)
    work = schedule[0]
    work = work._replace(row=work.row + first_strip * STRIP)
    scalars = epilogue.operands.read_scalars(work)
    own_sums, early = multiply(
        plan, pipeline, 0, epilogue.operands.loads(work), origin=lambda _: origin_of(plan, work, part)
    )

    plgpu.barrier_arrive(slots_unused)  # The sums overwrite the slots, so every consumer must have finished.
    plgpu.barrier_wait(slots_unused)
    for panel, panel_sums in zip(panels, own_sums, strict=True):
        for branch, x in enumerate(panel_sums):
            for strip, values in enumerate(split_columns(x, STRIP)):
                partial_sums[panel, branch, strip] = values
    release_shared_memory()
    whole_cluster_sync(relaxed=True)  # It does not wait for the producers once they have exited.

    def share_of(peer: int, panel: jax.Array, branch: int) -> jax.Array:
        its_sums = plgpu.cluster_ref(partial_sums, {ALONG_K: peer})
        refs = (its_sums.at[panel, branch, first_strip + i] for i in range(share))
        return jnp.concatenate([plgpu.load(ref, layout=MATRIX, optimized=False) for ref in refs], axis=1)

    def whole_sum(panel: jax.Array, branch: int) -> jax.Array:
        return functools.reduce(lax.add, (share_of(i, panel, branch) for i in range(plan.config.cluster_k)))

    sums = [[whole_sum(panel, branch) for branch in range(plan.problem.branches)] for panel in panels]
    epilogue.finish(work, sums, scalars, early)
    # A block's shared memory must outlive its peers' reads, which are over once their sums are stored.
    whole_cluster_sync(relaxed=True)

"""A consumer's loop over K for one tile, with parts of the epilogue running under its wgmmas."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel import factors, float8_loops
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.scales import Place
from jax_cluster._ops.matmul.kernel.step_scales import Scales
from jax_cluster._ops.matmul.kernel.widening_loop import widened_sums
from jax_cluster._pipeline.formats import Slots
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import PANEL, Arrays
from jax_cluster._pipeline.roles import WARPGROUP
from jax_cluster.primitives.scalar import Index, opaque_zero
from jax_cluster.primitives.smem import Ref

Sums = Sequence[Arrays]  # By panel, then by branch: float32 [64 columns, rows], or its transpose if upright.
Overlapped = Callable[[], Arrays | None]  # A part of the epilogue that overlaps the main loop.
RowCount = Callable[[Arrays], jax.Array]  # A tile's rows, from what the overlapped functions have returned.
Origin = Callable[[Arrays], Place]  # Likewise, where its first slot of `b` begins.


class Product(Protocol):
    def __call__(self, slot: Index, accumulator: Ref, height: int | None = None) -> None:
        """Starts adding a slot's product to an accumulator."""


def multiply(
    plan: Plan,
    pipeline: Pipeline,
    work_index: Index,
    overlapped: Sequence[Overlapped],
    rows: RowCount | None = None,
    origin: Origin | None = None,
) -> tuple[Sums, Arrays]:
    """This consumer's sums for one of the block's tiles, and all that the `overlapped` functions return.

    The sums past its `rows` may be anything. With a quantised factor it needs the `origin`.
    """
    branches = plan.problem.branches
    # If ptxas could see through this, it would hoist the wgmmas' descriptors out of the loop and spill them.
    first_step = lax.optimization_barrier(jnp.int32(work_index * plan.steps))
    products = own_products(plan, pipeline.slots)
    if plan.problem.promotes or plan.problem.grids:
        # These run first, since steps that were unrolled around them would spill registers.
        returned = [x for function in overlapped for x in function() or ()]
        scales = Scales(plan, pipeline, first_step, origin(returned) if origin else Place(0, 0))
        if plan.is_upright:
            sums = float8_loops.upright_sums(plan, pipeline, first_step, scales)
        elif plan.problem.promotes:
            sums = float8_loops.transposed_sums(plan, pipeline, first_step, products, scales)
        else:
            sums = widened_sums(plan, pipeline, first_step, scales)
    else:
        sums, returned = _sum_in_accumulators(plan, pipeline, first_step, products, overlapped, rows)
    return [sums[i : i + branches] for i in range(0, len(sums), branches)], returned


def own_products(plan: Plan, slots: Sequence[Slots]) -> list[Product]:
    """This consumer's, by panel and then by branch."""
    # Reading the warpgroup's index takes a shuffle, which would otherwise be repeated in every step.
    first_panel = lax.axis_index(WARPGROUP) * plan.panels
    return [
        functools.partial(factors.start_product, plan, slots, first_panel + panel, branch)
        for panel in range(plan.panels)
        for branch in range(plan.problem.branches)
    ]


def end_step(plan: Plan, pipeline: Pipeline, step: Index, index: Index) -> None:
    """Waits for a step's wgmmas and releases its slot. If the plan `lags`, that is the step before this one."""
    wgmmas = plan.panels * plan.problem.branches * len(plan.row_spans)
    plgpu.wgmma_wait(wgmmas if plan.lags else 0)
    if plan.lags:
        pl.when(index > 0)(lambda: pipeline.release(step - 1))
    else:
        pipeline.release(step)


def _sum_in_accumulators(
    plan: Plan,
    pipeline: Pipeline,
    first_step: jax.Array,
    products: Sequence[Product],
    overlapped: Sequence[Overlapped],
    rows: RowCount | None,
) -> tuple[Arrays, Arrays]:
    """The first steps are unrolled, and one of the `overlapped` functions runs under the wgmmas of each."""

    def run(*accumulators: Ref) -> tuple[Arrays, Arrays]:
        returned: Arrays = []

        def take_step(
            index: Index, under_products: Overlapped = lambda: None, height: int | None = None
        ) -> None:
            step = first_step + index
            pipeline.wait(step)
            for product, accumulator in zip(products, accumulators, strict=True):
                product(pipeline.slot(step), accumulator, height)
            returned.extend(under_products() or ())
            end_step(plan, pipeline, step, index)

        for index, function in enumerate(overlapped[: plan.steps]):
            # If ptxas saw that two unrolled steps have the same slot, it would keep their descriptors from one
            # to the other, and run out of uniform registers.
            take_step(index + opaque_zero(first_step + index), function)
        if len(overlapped) < plan.steps and (rows is None or len(plan.heights) == 1):
            pl.loop(len(overlapped), plan.steps)(take_step)
        elif len(overlapped) < plan.steps and rows is not None:
            # A loop for each height, of which one runs: across a branch ptxas would serialise the wgmmas.
            for height in reversed(plan.heights):
                stop = jnp.where(plan.cut_to(height, rows(returned)), plan.steps, 0)
                pl.loop(len(overlapped), stop)(functools.partial(take_step, height=height))
                plgpu.wgmma_wait(0)  # Only wgmmas of one shape may share an accumulator while they run.
        for function in overlapped[plan.steps :]:
            returned.extend(function() or ())
        sums = [accumulator[...] for accumulator in accumulators]
        if plan.lags:
            pipeline.release(first_step + plan.steps - 1)
        return sums, returned

    return pl.run_scoped(run, *[plgpu.ACC((PANEL, plan.tile_m), jnp.float32)] * len(products))

"""A consumer's loops over K for float8 factors.

The float8 tensor cores keep about 14 bits of a sum, so each step's is added to one in float32. As in DeepGEMM, the
blocks' scales multiply it on the way.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.matmul.kernel import factors
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.step_scales import Part, Scales
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import (
    PANEL,
    ROWS,
    Arrays,
    across,
    split_columns,
    with_accumulators,
    zeros,
)
from jax_cluster._pipeline.roles import WARPGROUP
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


def transposed_sums(
    plan: Plan,
    pipeline: Pipeline,
    first_step: jax.Array,
    products: Sequence[Callable[[Index, Ref], None]],
    scales: Scales,
) -> Arrays:
    def take_step(index: jax.Array, sums: Arrays) -> Arrays:
        step, sums = first_step + index, list(sums)

        def sum_of_step(product: Callable[[Index, Ref], None], accumulator: Ref) -> jax.Array:
            product(pipeline.slot(step), accumulator)
            return accumulator[...]

        pipeline.wait(step)
        for i, product in enumerate(products):
            part = with_accumulators(functools.partial(sum_of_step, product), plan.tile_m)
            if plan.problem.grids:
                sums[i] += part * scales.of_product(index, Part(*divmod(i, plan.problem.branches)))
                continue
            if product is products[-1]:
                pipeline.release(step)
            sums[i] += part
        if plan.problem.grids:
            sums = lax.optimization_barrier(sums)  # The scales are read before the slot is released.
            pipeline.release(step)
        return sums

    return lax.fori_loop(0, plan.steps, take_step, [zeros(plan.tile_m)] * len(products))


def upright_sums(plan: Plan, pipeline: Pipeline, first_step: jax.Array, scales: Scales) -> Arrays:
    """A wgmma takes 64 rows of `a` and both halves of `b`'s tile, which are two panels or two branches."""
    halves = [Part(*x) for x in itertools.product(range(plan.panels), range(plan.problem.branches))]
    row = lax.axis_index(WARPGROUP) * ROWS

    def take_step(index: jax.Array, sums: Arrays) -> Arrays:
        step = first_step + index

        def sum_of_step(accumulator: Ref) -> tuple[jax.Array, list[Arrays]]:
            factors.start_upright_product(pipeline.slots, row, pipeline.slot(step), accumulator)
            of_a = scales.of_rows(index, row)
            found = [[x for x in (of_a, scales.of_columns(index, half)) if x is not None] for half in halves]
            ptx.finish_loads()
            return accumulator[...], found

        pipeline.wait(step)
        both, found = with_accumulators(sum_of_step, 2 * PANEL)
        pipeline.release(step)
        return [
            total + (part * across(functools.reduce(jnp.multiply, own), PANEL) if own else part)
            for total, part, own in zip(sums, split_columns(both, PANEL), found, strict=True)
        ]

    return lax.fori_loop(0, plan.steps, take_step, [zeros(PANEL)] * len(halves))

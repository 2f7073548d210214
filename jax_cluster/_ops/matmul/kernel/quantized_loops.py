"""A consumer's loops over K where a factor is quantised."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel import factors
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.scales import GridTile, Place
from jax_cluster._pipeline.codes import Codes
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import PANEL, across, with_accumulators
from jax_cluster._pipeline.roles import WARPGROUP
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Part(NamedTuple):
    """64 columns of one of a slot's tiles of `b`, and for widening 64 of its depth."""

    panel: int  # Among the consumer's own.
    branch: int
    chunk: int = 0


class Scales:
    """Those in the slots of one tile, whose first slot of `b` begins at `origin`."""

    def __init__(self, plan: Plan, pipeline: Pipeline, first_step: jax.Array, origin: Place) -> None:
        self._plan, self._pipeline, self._first_step, self._origin = plan, pipeline, first_step, origin
        self._first_panel = lax.axis_index(WARPGROUP) * plan.panels

    def place_of(self, part: Part) -> Place:
        return Place((self._first_panel + part.panel) * PANEL, part.chunk * PANEL)

    def of_weights(self, field: str, index: Index, part: Part) -> jax.Array | None:
        """`[64, 64]`, in the step of this index."""
        found = self._find(factors.RIGHT_FACTORS[part.branch], field, index)
        return found and found[0].for_panel(found[1], self._tile(index), self.place_of(part))

    def of_product(self, index: Index, part: Part) -> jax.Array:
        """What multiplies a step's `[64, tile_m]` float8 sums."""
        tile, terms = self._tile(index), []
        if found := self._find("a", "scales", index):
            terms.append(found[0].for_columns(found[1], tile))
        if found := self._find(factors.RIGHT_FACTORS[part.branch], "scales", index):
            of_b = found[0].for_rows(found[1], tile, self.place_of(part))
            terms.append(across(of_b.astype(jnp.float32), self._plan.tile_m))
        return functools.reduce(jnp.multiply, terms)

    def _tile(self, index: Index) -> Place:
        if self._plan.problem.terms > 1:
            _, index = unsigned_divmod(index, self._plan.steps_per_term)
        return self._origin._replace(depth=self._origin.depth + index * self._plan.tile_k)

    def _find(self, factor: str, field: str, index: Index) -> tuple[GridTile, Ref] | None:
        slot = self._pipeline.slot(self._first_step + index)
        for (name, tile), slots in zip(self._plan.grid_tiles, self._pipeline.slots[2:], strict=True):
            if (name, tile.grid.field) == (factor, field):
                return tile, slots.for_compute.at[slot]
        return None


def sum_of_widened(plan: Plan, pipeline: Pipeline, first_step: jax.Array, scales: Scales) -> list[jax.Array]:
    """The weights go to the tensor cores through registers. Each part is widened under the wgmmas of the one before."""
    problem, (a_slots, b_slots, *_), (a, b, *_) = plan.problem, pipeline.slots, pipeline.streams
    products = list(itertools.product(range(plan.panels), range(problem.branches)))
    parts = [Part(*product, chunk) for chunk in range(plan.tile_k // PANEL) for product in products]

    def widened(index: Index, part: Part) -> jax.Array:
        step, (column, depth) = first_step + index, scales.place_of(part)
        if part == parts[0]:
            pipeline.wait(step)
        assert isinstance(b.format, Codes)
        corner = (column, depth) if problem.transpose_b else (depth, column)
        codes, excess = b.format.widened(
            b_slots, pipeline.slot(step), part.branch, corner, a.array.dtype, not problem.transpose_b
        )
        scale, zero_point = (scales.of_weights(field, index, part) for field in ("scales", "zero_points"))
        # Without the barrier the work would sink to its use, past the wait for the wgmmas.
        return lax.optimization_barrier(_real_values(codes, excess, scale, zero_point, a.array.dtype))

    def run(*accumulators: Ref) -> list[jax.Array]:
        def take_step(index: Index, weights: jax.Array, is_last: bool = False) -> jax.Array:
            following: list[Callable[[], jax.Array]] = [
                functools.partial(widened, index, x) for x in parts[1:]
            ]
            following.append(lambda: weights if is_last else widened(index + 1, parts[0]))
            for part, accumulator, widen_next in zip(parts, itertools.cycle(accumulators), following):
                rows = a_slots.panel(pipeline.slot(first_step + index), part.chunk)
                plgpu.wgmma(accumulator, weights, rows.transpose((1, 0)))
                weights = widen_next()
                plgpu.wgmma_wait(0)
            ptx.finish_loads()
            pipeline.release(first_step + index)
            return weights

        # The weights alternate between two sets of registers. With one part in a loop, ptxas would serialise it.
        together = 2 if len(parts) == 1 else 1
        turns, rest = divmod(plan.steps - 1, together)

        def take_steps(turn: Index, weights: jax.Array, count: int = together) -> jax.Array:
            for i in range(count):
                weights = take_step(turn * together + i, weights)
            return weights

        weights = take_steps(turns, lax.fori_loop(0, turns, take_steps, widened(0, parts[0])), rest)
        take_step(plan.steps - 1, weights, is_last=True)
        return [accumulator[...] for accumulator in accumulators]

    return with_accumulators(run, *[plan.tile_m] * len(products))


def _real_values(
    codes: jax.Array, excess: float, scales: jax.Array | None, zero_points: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """They are rounded once. 16-bit instructions take two numbers each, and are used wherever that still holds."""
    assert scales is not None
    is_narrow = codes.dtype == dtype and (zero_points is None or zero_points.dtype == dtype)
    if not is_narrow or (dtype == jnp.float16 and scales.dtype != dtype):
        codes = (codes - excess if excess else codes).astype(jnp.float32)
        codes = codes if zero_points is None else codes - zero_points.astype(jnp.float32)
        return (codes * scales.astype(jnp.float32)).astype(dtype)
    if zero_points is not None:
        codes -= zero_points + excess
    elif excess:
        codes -= excess
    if scales.dtype == dtype:
        return codes * scales
    wide = scales.astype(jnp.float32)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(wide, jnp.int32) & -(1 << 16), jnp.float32)
    return codes * high.astype(dtype) + codes * (wide - high).astype(
        dtype
    )  # The first is a fused multiply-add.

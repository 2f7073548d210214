"""A consumer's loop over K for quantised weights, which go to the tensor cores through registers.

Widening them bounds a thin tile. So where it has fewer sums than a block has codes, the scales multiply the sums.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.blocks import WHOLE
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.step_scales import Part, Scales, StepPowers
from jax_cluster._pipeline.code_loads import CodeLoad
from jax_cluster._pipeline.codes import Codes
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import PANEL, Arrays, across, with_accumulators, zeros
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

_LEAST_UNIT = 2.0**-16  # By which the sums may be too small until the end.


class _Widened(NamedTuple):
    """A part that is ready to be multiplied."""

    weights: jax.Array
    powers: StepPowers | None  # Of its run.


_Carry = tuple[_Widened, Arrays]  # The next part, and the scaled sums so far.


def widened_sums(plan: Plan, pipeline: Pipeline, first_step: jax.Array, scales: Scales) -> Arrays:
    loop = _Loop(plan, pipeline, first_step, scales)
    if plan.scaled_depth in (None, WHOLE):
        return with_accumulators(loop.in_accumulators, *[plan.tile_m] * len(loop.products))
    return loop.block_by_block()


class _Loop:
    """Each part is widened under the wgmmas of the one before."""

    def __init__(self, plan: Plan, pipeline: Pipeline, first_step: jax.Array, scales: Scales) -> None:
        self._plan, self._pipeline, self._first_step, self._scales = plan, pipeline, first_step, scales
        a, b, *_ = pipeline.streams
        assert isinstance(b.format, Codes)
        self._codes, self._dtype = b.format, a.array.dtype
        least_unit = 0 if plan.has_step_powers else _LEAST_UNIT if plan.scaled_depth else 1
        self._load = b.format.load_to(self._dtype, not plan.problem.transpose_b, least_unit)
        self.products = list(itertools.product(range(plan.panels), range(plan.problem.branches)))
        chunks = 1 if plan.scaled_depth in (None, WHOLE) else (plan.scaled_depth or 0) // PANEL
        # Of a step. The parts of a run go into one accumulator.
        self._runs = [
            [Part(*product, chunk) for chunk in run]
            for run in itertools.batched(range(plan.tile_k // PANEL), chunks)
            for product in self.products
        ]
        self._parts = [part for run in self._runs for part in run]

    def in_accumulators(self, *accumulators: Ref) -> Arrays:
        def take_step(index: Index, carry: _Carry, is_last: bool) -> _Carry:
            ready, _ = carry
            for run, accumulator in zip(self._runs, itertools.cycle(accumulators)):
                ready = self._multiply(index, run, ready, is_last, accumulator)
            sums = [accumulator[...] for accumulator in accumulators] if is_last else []
            if self._plan.scaled_depth:
                sums = [x * self._scale_of_sums(index, run) for x, run in zip(sums, self._runs, strict=False)]
            return ready, sums

        return self._over_steps(take_step, [])

    def block_by_block(self) -> Arrays:
        def take_step(index: Index, carry: _Carry, is_last: bool) -> _Carry:
            def sum_of(run: Sequence[Part], ready: _Widened, accumulator: Ref) -> tuple[_Widened, jax.Array]:
                return self._multiply(index, run, ready, is_last, accumulator), accumulator[...]

            ready, sums = carry
            for run, i in zip(self._runs, itertools.cycle(range(len(sums)))):
                scale = self._scale_of_sums(index, run, ready.powers)
                ready, own = with_accumulators(functools.partial(sum_of, run, ready), self._plan.tile_m)
                sums[i] += own * scale
            return ready, sums

        return self._over_steps(take_step, [zeros(self._plan.tile_m)] * len(self.products))

    def _over_steps(self, take_step: Callable[[Index, _Carry, bool], _Carry], sums: Arrays) -> Arrays:
        def step_and_release(index: Index, carry: _Carry, is_last: bool = False) -> _Carry:
            carry = take_step(index, carry, is_last)
            ptx.finish_loads()
            self._pipeline.release(self._first_step + index)
            return carry

        # The weights alternate between two sets of registers. With one part in a loop, ptxas would serialise it.
        together = 2 if len(self._parts) == 1 else 1
        turns, rest = divmod(self._plan.steps - 1, together)

        def take_steps(turn: Index, carry: _Carry, count: int = together) -> _Carry:
            for i in range(count):
                carry = step_and_release(turn * together + i, carry)
            return carry

        carry = lax.fori_loop(0, turns, take_steps, (self._widened(0, self._parts[0], None), sums))
        _, sums = step_and_release(self._plan.steps - 1, take_steps(turns, carry, rest), is_last=True)
        return (
            sums
            if self._load.unit == 1 or self._plan.has_step_powers
            else [x * (1 / self._load.unit) for x in sums]
        )

    def _multiply(
        self, index: Index, run: Sequence[Part], ready: _Widened, is_last_step: bool, accumulator: Ref
    ) -> _Widened:
        """The run's first part is `ready`. Returns the part that follows the run."""
        for part in run:
            rows = self._pipeline.tiles.panel(self._pipeline.slot(self._first_step + index), part.chunk)
            plgpu.wgmma(accumulator, ready.weights, rows.transpose((1, 0)))
            steps, following = divmod(self._parts.index(part) + 1, len(self._parts))
            if not (steps and is_last_step):
                ready = self._widened(index + steps, self._parts[following], ready.powers)
            plgpu.wgmma_wait(0)
        return ready

    def _scale_of_sums(
        self, index: Index, run: Sequence[Part], powers: StepPowers | None = None
    ) -> jax.Array:
        scales = powers.of_sums if powers else self._scales.of_columns(index, run[0])
        assert scales is not None
        return across(scales, self._plan.tile_m)

    def _widened(self, index: Index, part: Part, powers: StepPowers | None) -> _Widened:
        step, place = self._first_step + index, self._scales.place_of(part)
        if part == self._parts[0]:
            self._pipeline.wait(step)
        corner = (place.depth, place.outer) if self._load.transposes else place
        codes = self._codes.widened(
            self._load, self._pipeline.slots[1], self._pipeline.slot(step), part.branch, corner
        )
        scales = None if self._plan.scaled_depth else self._scales.of_weights("scales", index, part)
        if self._plan.has_step_powers:
            powers = powers if powers and part.chunk else self._scales.powers(index, part)
            scales = powers.of_part(part, self._plan.tile_k)
        zero_points = self._scales.of_weights("zero_points", index, part)
        # Without the barrier the work would sink to its use, past the wait for the wgmmas.
        weights = _weights(codes, self._load, scales, zero_points, self._dtype)
        return _Widened(lax.optimization_barrier(weights), powers)


def _weights(
    codes: jax.Array, load: CodeLoad, scales: jax.Array | None, zero_points: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """They are rounded once. 16-bit instructions take two numbers each, and are used wherever that still holds."""
    excess = load.excess
    if zero_points is not None and load.unit != 1:
        zero_points *= load.unit
    is_narrow = codes.dtype == dtype and (zero_points is None or zero_points.dtype == dtype)
    if not is_narrow or (dtype == jnp.float16 and scales is not None and scales.dtype != dtype):
        codes = (codes - excess if excess else codes).astype(jnp.float32)
        codes = codes if zero_points is None else codes - zero_points.astype(jnp.float32)
        return (codes if scales is None else codes * scales.astype(jnp.float32)).astype(dtype)
    if zero_points is not None:
        codes -= zero_points + excess
    elif excess:
        codes -= excess
    if scales is None:
        return codes
    if scales.dtype == dtype:
        return codes * scales
    wide = scales.astype(jnp.float32)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(wide, jnp.int32) & -(1 << 16), jnp.float32)
    low = (wide - high).astype(dtype)
    return codes * high.astype(dtype) + codes * low  # The first is a fused multiply-add.

"""The kernel of the loss: matmul's main loop, whose finished tile waits in registers and is summed up under the next.

Each tile has statistics of its own, so the blocks need not talk.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.loss.kernel.steps import Columns, Running, per_token, take_in
from jax_cluster._ops.loss.logits import Options, Statistics
from jax_cluster._ops.matmul.kernel import block
from jax_cluster._ops.matmul.kernel.epilogue import Epilogue
from jax_cluster._ops.matmul.kernel.main_loop import Arrays, Overlapped, multiply
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import Work, dense_schedule
from jax_cluster._ops.matmul.operands import Operands as Factors
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import PER_ROW, ROWS, write, zeros
from jax_cluster._pipeline.roles import WARPGROUP, run_roles
from jax_cluster._pipeline.schedules import Schedule
from jax_cluster.primitives.scalar import unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Inputs(NamedTuple):
    """Those besides the factors: see `logits.Operands`. The vectors are padded to whole tiles."""

    labels: Ref
    shift: Ref | None
    bias: Ref | None
    span: Ref


def kernel(
    plan: Plan,
    options: Options,
    factors: Factors,
    inputs: Inputs,
    kept: Sequence[Ref],
    parts: Statistics,
    scratch: block.Scratch,
) -> None:
    schedule, terms = dense_schedule(plan, (1, 1)), block.pipelines(plan, factors, scratch)
    columns = Columns(inputs.bias, inputs.span[0], inputs.span[1])

    def produce() -> None:
        pl.loop(0, schedule.count)(lambda index: block.produce_tile(plan, terms, index, schedule[index]))
        terms[0].drain_after(schedule.count * plan.steps)

    def consume(consumer: jax.Array) -> None:
        stores = Epilogue(plan, [], factors, kept, scratch.epilogue, consumer) if kept else None
        _Consumer(plan, options, inputs, columns, parts, stores, consumer).run(schedule, terms[0])

    warpgroup = lax.axis_index(WARPGROUP)
    pl.when(columns.start < columns.stop)(
        lambda: run_roles(warpgroup, [produce], consume, registers=plan.registers)
    )


class _Waiting(NamedTuple):
    """A tile whose last pieces are still products."""

    running: Running
    pieces: Arrays


def _copied(products: jax.Array) -> jax.Array:
    """Without an instruction in between, ptxas leaves a waiting piece in the accumulator's registers, and spills."""
    return products + 0.0


class _Consumer:
    def __init__(
        self,
        plan: Plan,
        options: Options,
        inputs: Inputs,
        columns: Columns,
        parts: Statistics,
        stores: Epilogue | None,
        consumer: jax.Array,
    ) -> None:
        self._plan, self._options, self._inputs, self._columns = plan, options, inputs, columns
        self._parts, self._stores, self._consumer = parts, stores, consumer
        # The last pieces wait, as many as there are registers for. One always does, and stores the statistics.
        waiting = max(1, 2 * plan.spare_registers // plan.pieces[0].rows)
        self._first_waiting = max(0, len(plan.pieces) - waiting)

    def run(self, schedule: Schedule[Work], pipeline: Pipeline) -> None:
        def one_tile(work_index: jax.Array, last: _Waiting) -> _Waiting:
            work = schedule[work_index]
            overlapped = self._finishing(
                schedule[jnp.maximum(work_index - 1, 0)], last, is_real=work_index > 0
            )
            ((products,),), loaded = multiply(
                self._plan, pipeline, work_index, [*overlapped, lambda: self._load_tokens(work)]
            )
            running = Running.start(loaded[0], loaded[1] if loaded[1:] else None, self._options)
            pieces = [products[:, piece.start : piece.start + piece.rows] for piece in self._plan.pieces]
            for index, piece in enumerate(pieces[: self._first_waiting]):
                running = self._take_in(work, running, index, piece, is_real=True)
            return lax.optimization_barrier(
                _Waiting(running, [_copied(x) for x in pieces[self._first_waiting :]])
            )

        shift = None if self._inputs.shift is None else per_token(0, jnp.float32)
        nothing = _Waiting(
            Running.start(per_token(-1, jnp.int32), shift, self._options),
            [zeros(piece.rows) for piece in self._plan.pieces[self._first_waiting :]],
        )
        last = lax.fori_loop(0, schedule.count, one_tile, nothing)
        for finish in self._finishing(schedule[schedule.count - 1], last, is_real=True):
            finish()

    def _finishing(self, work: Work, waiting: _Waiting, is_real: bool | jax.Array) -> list[Overlapped]:
        """A function for each waiting piece, to be called in order."""
        running = waiting.running

        def finish(index: int, piece: jax.Array) -> None:
            nonlocal running
            running = self._take_in(work, running, index, piece, is_real)
            # Without the barrier the work would sink to the last piece's step.
            running = running._replace(statistics=lax.optimization_barrier(running.statistics))
            if index == len(self._plan.pieces) - 1:
                pl.when(is_real)(lambda: self._store_statistics(work, running.statistics))

        return [functools.partial(finish, *pair) for pair in enumerate(waiting.pieces, self._first_waiting)]

    def _take_in(
        self, work: Work, running: Running, index: int, piece: jax.Array, is_real: bool | jax.Array
    ) -> Running:
        first = jnp.int32(work.row) + self._plan.pieces[index].start
        running, kept = take_in(running, piece, first, self._columns, self._options)
        if (stores := self._stores) and kept is not None:
            pl.when(is_real)(lambda: stores.store_piece(work, index, kept))
        return running

    def _tokens(self, work: Work) -> pl.Slice:
        return pl.ds(work.column + self._consumer * ROWS, ROWS)

    def _load_tokens(self, work: Work) -> Arrays:
        refs = [
            ref.at[self._tokens(work)] for ref in (self._inputs.labels, self._inputs.shift) if ref is not None
        ]
        return [plgpu.load(ref, layout=PER_ROW, optimized=False) for ref in refs]

    def _store_statistics(self, work: Work, statistics: Statistics) -> None:
        part, _ = unsigned_divmod(work.row, self._plan.tile_m)
        jax.tree.map(
            lambda ref, values: write(ref.at[part, self._tokens(work)], values), self._parts, statistics
        )

"""From a consumer's float32 sums to global memory: runs the epilogue steps piece by piece, and stores the results."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.epilogue_operands import (
    OUTPUT_AXES,
    EpilogueOperands,
    OperandScratch,
    output_corner,
)
from jax_cluster._ops.matmul.kernel.main_loop import Arrays, Sums
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import Work
from jax_cluster._ops.matmul.kernel.steps import EpilogueStep
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._pipeline.formats import Box, Slots, aliased
from jax_cluster._pipeline.registers import zeros
from jax_cluster._pipeline.staging import Piece, first_rows
from jax_cluster._pipeline.streams import window
from jax_cluster.primitives.smem import Ref


class EpilogueScratch(NamedTuple):
    staging: Mapping[str, Ref]  # By the name of its dtype.
    operands: OperandScratch


class _Store(NamedTuple):
    """One piece of one result, and the staging buffer through which it leaves."""

    piece: Piece
    result: int
    dtype: np.dtype
    buffer: int


class Epilogue:
    """One consumer's. For each tile: load its `operands`, `finish`, and later run the `held_stores`."""

    @staticmethod
    def scratch(plan: Plan, operands: Operands) -> EpilogueScratch:
        staging = {dtype.name: aliased(x.slots(plan.consumers)) for dtype, x in plan.staging.items()}
        return EpilogueScratch(staging, EpilogueOperands.scratch(plan, operands))

    def __init__(
        self,
        plan: Plan,
        steps: Sequence[EpilogueStep],
        operands: Operands,
        results: Sequence[Ref],
        scratch: EpilogueScratch,
        consumer: jax.Array,
        adds: jax.Array | None = None,
    ) -> None:
        """Where `adds` is true, TMA adds to the results in place of replacing them."""
        self._adds = adds
        self._plan, self._steps, self._results, self._consumer = plan, steps, results, consumer
        self._slots = {name: Slots(*refs) for name, refs in scratch.staging.items()}
        self.operands = EpilogueOperands(plan, operands, scratch.operands, self._slots, consumer)
        self._stores = _stores_of_tile(plan)
        self._held = _stores_that_can_wait(self._stores, plan.holding_registers)

    def finish(self, work: Work, sums: Sums, scalars: Mapping[str, jax.Array], early: Arrays) -> Arrays:
        """Computes the results and stores the first of them. Returns the rest, for `held_stores`."""
        self.operands.wait()
        stores, held = iter(self._stores), []
        for index, piece in enumerate(self._plan.pieces):
            read = self.operands.reader(index, scalars, early)
            values = [x[:, piece.start : piece.start + piece.rows] for x in sums[piece.panel]]
            for step in self._steps:
                values = step(values, read)
            for value in [x.astype(ref.dtype) for x, ref in zip(values, self._results, strict=True)]:
                if (store := next(stores)) in self._held:
                    held.append(value)
                else:
                    self._store(work, store, value)
        # Without the barrier the rounding would sink into the next tile, and the loop would carry float32.
        return lax.optimization_barrier(held) if held else []

    def nothing_held(self) -> Arrays:
        """Placeholders with the types of what `finish` returns."""
        return [zeros(store.piece.rows, store.dtype) for store in self._held]

    def held_stores(self, work: Work, held: Arrays) -> list[Callable[[], None]]:
        return [functools.partial(self._store, work, *pair) for pair in zip(self._held, held, strict=True)]

    def store_zeros(self, work: Work) -> None:
        """A whole tile of them. Nothing may be held."""
        for store in self._stores:
            self._store(work, store, zeros(store.piece.rows, store.dtype))

    def store_piece(self, work: Work, index: int, value: jax.Array) -> None:
        """For a kernel that has one result and runs its own steps. Pieces must come in order."""
        store = self._stores[index]
        self._store(work, store, value.astype(store.dtype))

    def _store(self, work: Work, store: _Store, value: jax.Array) -> None:
        staging, slots = self._plan.staging[store.dtype], self._slots[store.dtype.name]
        plgpu.wait_smem_to_gmem(self._stores_since_last_use(store), wait_read_only=True)
        staging.write(slots, self._consumer, store.buffer, value)
        plgpu.commit_smem()
        outer, inner = work.batch_index  # Each part of `split_k` has a matrix of its own.
        work = work._replace(batch_index=(outer, inner * self._plan.config.split_k + work.split))
        corner = output_corner(self._plan, work, self._consumer)
        boxes = staging.boxes_of(store.piece, store.buffer)

        def copy(box: Box, predicate: jax.Array | None = None) -> None:
            destination = window(self._results[store.result], corner, OUTPUT_AXES, box)
            source = staging.place_of(box, slots, self._consumer)
            start = functools.partial(plgpu.copy_smem_to_gmem, source, destination, commit_group=False)
            if self._adds is None:
                start(predicate)
            else:
                assert predicate is None
                start(self._adds, reduction_op="add")
                start(~self._adds)

        def copy_all() -> None:
            for box in boxes:
                copy(box)

        if work.end_row is None:
            copy_all()
        else:
            rows = work.end_row - corner[OUTPUT_AXES[0]] - store.piece.start
            pl.when(rows >= store.piece.rows)(copy_all)

            @pl.when((rows > 0) & (rows < store.piece.rows))
            def _() -> None:
                for box in boxes:
                    for part, is_needed in first_rows(box, rows):
                        copy(part, is_needed)

        plgpu.commit_smem_to_gmem_group()

    def _stores_since_last_use(self, store: _Store) -> int:
        """So many stores may still be reading when this one's buffer is written. Tiles repeat the sequence."""
        buffers = [(other.dtype, other.buffer) for other in self._stores]
        index = self._stores.index(store)
        return next(since for since in range(len(buffers)) if buffers[index - since - 1] == buffers[index])


def _stores_of_tile(plan: Plan) -> list[_Store]:
    """Buffers are used in rotation, except that a piece must not overwrite the residual of a later one."""
    stores, uses, residual = [], dict.fromkeys(plan.staging, 0), plan.problem.residual_dtype
    for index, piece in enumerate(plan.pieces):
        for result, dtype in enumerate(plan.problem.result_dtypes):
            shares_buffer = residual is not None and dtype == residual and plan.problem.residuals == 1
            position = index if shares_buffer else uses[dtype]
            stores.append(_Store(piece, result, dtype, position % plan.staging[dtype].buffers))
            uses[dtype] += 1
    return stores


def _stores_that_can_wait(stores: Sequence[_Store], registers: int) -> list[_Store]:
    """The last stores of a tile, as many as there are registers for."""
    held: list[_Store] = []
    for store in reversed(stores):
        registers -= store.piece.rows * store.dtype.itemsize // 8
        if registers < 0:
            break
        held.insert(0, store)
    return held

"""Brings the operands of the epilogue steps into a consumer's registers. Their axes decide the way.

- One number is read straight from global memory.
- A vector along the rows or the columns has a buffer of its own.
- A matrix, of which there may be two, arrives in the staging buffers through which a result then leaves.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.main_loop import Arrays, Overlapped
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import Work
from jax_cluster._ops.matmul.kernel.steps import Read
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._pipeline.formats import Plain, Slots
from jax_cluster._pipeline.registers import PANEL, PER_COLUMN, PER_ROW, across, down
from jax_cluster._pipeline.staging import Piece
from jax_cluster._pipeline.streams import Corner, PairedStream, Stream, barrier_for, broadcast_index
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

OUTPUT_AXES = (-3, -1)  # The rows and the columns of a `[batch, group, row, row class, column]` array.
_STEPS_FOR_A_LOAD = 2  # To arrive from global memory.


class OperandScratch(NamedTuple):
    """Each buffer and barrier has a slot for every consumer."""

    vectors: Mapping[str, Ref]
    arrived: Ref
    early_arrived: Ref


class _Streams(NamedTuple):
    vectors: dict[str, Stream]
    matrix: list[Stream]  # If there is one: the pieces for which there are buffers.
    early: list[Stream]  # Its other pieces, which pass through the buffers first, and wait in registers.

    @classmethod
    def of(cls, plan: Plan, operands: Operands) -> "_Streams":
        batch_shape, streams = operands.batch_shape, cls({}, [], [])
        for axis, length in (("column", PANEL * plan.panels), ("row", plan.row_vector_length)):
            for name, x in operands.for_epilogue(axis).items():
                streams.vectors[name] = Stream(
                    x, Plain((length,), x.dtype), axes=(-1,), batch_shape=batch_shape
                )
        if matrices := list(operands.for_epilogue("row column").values()):
            staging, loads = plan.staging[matrices[0].dtype], _loads(plan)
            kind = Stream if len(matrices) == 1 else functools.partial(PairedStream, second=matrices[1])
            parts = loads[: staging.buffers], loads[staging.buffers :]
            for into, pieces in zip((streams.matrix, streams.early), filter(None, parts), strict=False):
                tile = dataclasses.replace(staging, loaded=pieces)
                into.append(kind(matrices[0], tile, axes=OUTPUT_AXES, batch_shape=batch_shape))
        return streams


def _loads(plan: Plan) -> tuple[Piece, ...]:
    """Each piece, once for each matrix."""
    return tuple(piece for piece in plan.pieces for _ in range(plan.problem.residuals))


def output_corner(plan: Plan, work: Work, consumer: Index) -> Corner:
    """Where a consumer's share of a tile begins, in an array with `OUTPUT_AXES`."""
    if plan.is_upright:
        return *work.batch_index, work.row + consumer * plan.stored_rows, work.row_class, work.column
    return *work.batch_index, work.row, work.row_class, work.column + consumer * (plan.panels * PANEL)


class EpilogueOperands:
    """One consumer's. For each tile: `read_scalars` and `loads` first, then `wait`, then a `reader` for each piece."""

    @staticmethod
    def scratch(plan: Plan, operands: Operands) -> OperandScratch:
        vectors, matrix, early = _Streams.of(plan, operands)
        return OperandScratch(
            {name: stream.format.slots(plan.consumers).for_tma for name, stream in vectors.items()},
            *(
                barrier_for(xs, plan.consumers) if xs else None
                for xs in ([*matrix, *vectors.values()], early)
            ),
        )

    def __init__(
        self,
        plan: Plan,
        operands: Operands,
        scratch: OperandScratch,
        staging_slots: Mapping[str, Slots],
        consumer: jax.Array,
    ) -> None:
        self._plan, self._operands, self._scratch, self._consumer = plan, operands, scratch, consumer
        self._streams, self._staging_slots = _Streams.of(plan, operands), staging_slots
        self._row_vectors = operands.for_epilogue("row")

    def read_scalars(self, work: Work) -> dict[str, jax.Array]:
        """Reading them before the main loop hides the wait."""

        def read(x: Ref) -> jax.Array:
            pairs = enumerate(zip(work.batch_index, self._operands.batch_shape, strict=True))
            return x[*(broadcast_index(x, *pair, axis) for axis, pair in pairs), 0].astype(jnp.float32)

        return {name: read(x) for name, x in self._operands.for_epilogue("").items()}

    def loads(self, work: Work) -> list[Overlapped]:
        """These must run once every store of the previous tile has begun. They return the early pieces."""
        if self._scratch.arrived is None:
            return []
        if not self._streams.early:
            return [lambda: self._load(work)]
        early_arrived = self._scratch.early_arrived.at[self._consumer]

        def read_early_then_load() -> Arrays:
            plgpu.barrier_wait(early_arrived)
            pieces = _loads(self._plan)[self._matrix_buffers :]
            # Without the barrier the reads could sink to their uses, by when the buffers hold other pieces.
            values = lax.optimization_barrier([self._read_buffer(i, piece) for i, piece in enumerate(pieces)])
            self._load(work)
            return values

        pause: list[Overlapped] = [lambda: None] * _STEPS_FOR_A_LOAD
        return [
            lambda: self._load_matrix(work, self._streams.early, early_arrived),
            *pause,
            read_early_then_load,
        ]

    def wait(self) -> None:
        if self._scratch.arrived is not None:
            plgpu.barrier_wait(self._scratch.arrived.at[self._consumer])

    def reader(self, index: int, scalars: Mapping[str, jax.Array], early: Arrays) -> Read:
        """For the piece of this index."""
        piece, names, matrices = self._plan.pieces[index], self._operands.for_epilogue("row column"), {}
        for load, name in enumerate(names, index * len(names)):
            buffers = self._matrix_buffers
            matrices[name] = self._read_buffer(load, piece) if load < buffers else early[load - buffers]

        def read(name: str) -> jax.Array:
            if name in scalars:
                return scalars[name]
            if name in self._streams.vectors:
                return self._read_vector(name, piece)
            return matrices[name].astype(jnp.float32)

        return read

    def _load(self, work: Work) -> None:
        arrived = self._scratch.arrived.at[self._consumer]
        self._load_matrix(work, self._streams.matrix, arrived)
        for name, stream in self._streams.vectors.items():
            *_, first_row, _, first_column = output_corner(self._plan, work, self._consumer)
            corner = *work.batch_index, first_row if name in self._row_vectors else first_column
            stream.load(corner, Slots(self._scratch.vectors[name]), self._consumer, arrived)

    def _load_matrix(self, work: Work, streams: Sequence[Stream], arrived: Ref) -> None:
        if streams:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every thread has read what is about to be overwritten, here or among the vectors.
        for stream in streams:
            corner = output_corner(self._plan, work, self._consumer)
            stream.load(corner, self._staging_slots[stream.array.dtype.name], self._consumer, arrived)

    @property
    def _matrix_buffers(self) -> int:
        return self._plan.staging[self._streams.matrix[0].array.dtype].buffers

    def _read_buffer(self, buffer: int, piece: Piece) -> jax.Array:
        dtype = self._streams.matrix[0].array.dtype
        return self._plan.staging[dtype].read(
            self._staging_slots[dtype.name], self._consumer, buffer, piece.rows
        )

    def _read_vector(self, name: str, piece: Piece) -> jax.Array:
        """Where the sums are transposed, the output's rows are their columns."""
        is_per_row = name in self._row_vectors
        span = pl.ds(piece.start, piece.rows) if is_per_row else pl.ds(piece.panel * PANEL, PANEL)
        ref, is_down = (
            self._scratch.vectors[name].at[self._consumer, span],
            is_per_row != self._plan.is_upright,
        )
        vector = plgpu.load(ref, layout=PER_COLUMN if is_down else PER_ROW, optimized=False).astype(
            jnp.float32
        )
        return down(vector) if is_down else across(vector, piece.rows)

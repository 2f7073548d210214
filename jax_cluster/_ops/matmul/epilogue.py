"""From a consumer's float32 sums to global memory: scales, bias, activation, residual and the stores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.elementwise import Elementwise
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._ops.matmul.plan import PANEL, Plan
from jax_cluster._ops.matmul.staging import Staging, copies_per_piece
from jax_cluster._ops.matmul.tiles import Tile
from jax_cluster.primitives.smem import Ref

Sums = Sequence[Sequence[jax.Array]]  # By panel, then by branch: [64 columns, rows].

# Sums are transposed, so the output's columns lie along their first axis.
_ALONG_COLUMNS, _ALONG_ROWS = plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)
_COLUMN_VECTORS = ("scale_b", "bias", "bias2")


class Piece(NamedTuple):
    """The rows of one panel that are finished and stored together."""

    panel: int
    start: int
    rows: int


class Store(NamedTuple):
    piece: Piece
    result: int
    buffer: int


class EpilogueScratch(NamedTuple):
    staging: dict[str, Any]  # By dtype.
    vectors: dict[str, Any]  # By operand.
    inputs_arrived: Any


def _pieces(plan: Plan) -> list[Piece]:
    starts = range(0, plan.stored_rows, plan.piece_rows)
    return [
        Piece(panel, start, min(plan.piece_rows, plan.stored_rows - start))
        for start in starts
        for panel in range(plan.panels)
    ]


def _vector(operands: Operands, name: str) -> Any:
    """The operand, unless it is absent or one number."""
    x = getattr(operands, name)
    return x if x is not None and x.shape[-1] > 1 else None


def epilogue_scratch(plan: Plan, operands: Operands) -> EpilogueScratch:
    staging = {
        dtype.name: Staging.scratch(dtype, plan.consumers, buffers, plan.piece_rows)
        for dtype, buffers in plan.staging_buffers.items()
    }
    lengths = dict.fromkeys(_COLUMN_VECTORS, PANEL * plan.panels) | {
        "scale_a": pl.cdiv(plan.stored_rows, 64) * 64
    }
    vectors = {
        name: plgpu.SMEM((plan.consumers, length), vector.dtype)
        for name, length in lengths.items()
        if (vector := _vector(operands, name)) is not None
    }
    copies = len(vectors)
    if operands.residual is not None:
        copies += len(_pieces(plan)) * copies_per_piece(operands.residual.dtype)
    arrived = plgpu.Barrier(num_arrivals=copies, num_barriers=plan.consumers) if copies else None
    return EpilogueScratch(staging, vectors, arrived)


class Epilogue:
    """One consumer's epilogue. For each tile: `fetch_inputs`, `finish`, then `store` what was held back."""

    def __init__(
        self,
        plan: Plan,
        activation: Elementwise | None,
        operands: Operands,
        results: Sequence[Ref],
        scratch: EpilogueScratch,
        consumer: jax.Array,
    ) -> None:
        self._plan, self._activation, self._operands, self._results = plan, activation, operands, results
        self._scratch, self._consumer = scratch, consumer
        self._staging = {name: Staging(refs, consumer) for name, refs in scratch.staging.items()}
        self._pieces = _pieces(plan)
        self._stores = self._assign_buffers()
        self.held = self._stores_that_can_wait()

    def _assign_buffers(self) -> list[Store]:
        """Buffers take turns, except that a piece must not overwrite the residual of a later one."""
        stores, uses = [], dict.fromkeys(self._staging, 0)
        for index, piece in enumerate(self._pieces):
            for result, ref in enumerate(self._results):
                name, holds_residual = ref.dtype.name, ref.dtype.name == self._residual_dtype_name
                stores.append(
                    Store(
                        piece, result, index if holds_residual else uses[name] % self._staging[name].buffers
                    )
                )
                uses[name] += 1
        return stores

    @property
    def _residual_dtype_name(self) -> str | None:
        return None if self._operands.residual is None else self._operands.residual.dtype.name

    def _stores_that_can_wait(self) -> list[Store]:
        """The last stores of a tile, as many as there are registers for."""
        held: list[Store] = []
        spare = self._plan.spare_registers
        for store in reversed(self._stores):
            spare -= store.piece.rows * self._results[store.result].dtype.itemsize // 8
            if spare < 0:
                break
            held.insert(0, store)
        return held

    def nothing_held(self) -> list[jax.Array]:
        """Placeholders with the types of what `finish` returns."""
        zeros = (jnp.zeros((PANEL, s.piece.rows), self._results[s.result].dtype) for s in self.held)
        return [plgpu.layout_cast(x, plgpu.Layout.WGMMA) for x in zeros]

    def fetch_inputs(self, tile: Tile) -> None:
        """Starts loading the tile's vectors and residual. Every store of the previous tile must have begun."""
        if self._scratch.inputs_arrived is None:
            return
        arrived, residual = self._scratch.inputs_arrived.at[self._consumer], self._operands.residual
        if residual is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every thread has read the previous tile's.
        for name, smem in self._scratch.vectors.items():
            ref = getattr(self._operands, name)
            span = pl.ds(tile.row if name == "scale_a" else self._first_column(tile), smem.shape[1])
            plgpu.copy_gmem_to_smem(ref.at[*tile.entry(ref), span], smem.at[self._consumer], arrived)
        if residual is not None:
            for buffer, piece in enumerate(self._pieces):
                for smem, gmem in self._windows(residual, tile.entry(residual), tile, piece, buffer):
                    plgpu.copy_gmem_to_smem(gmem, smem, arrived)

    def read_scalars(self, tile: Tile) -> list[jax.Array]:
        """The scales that are one number. Reading them before the main loop hides the wait."""
        scales = (self._operands.scale_a, self._operands.scale_b)
        return [
            x[*tile.entry(x), 0].astype(jnp.float32) for x in scales if x is not None and x.shape[-1] == 1
        ]

    def finish(self, tile: Tile, sums: Sums, scalars: Sequence[jax.Array]) -> list[jax.Array]:
        """Computes the results and stores the first of them. Returns the values of the `held` stores."""
        if self._scratch.inputs_arrived is not None:
            plgpu.barrier_wait(self._scratch.inputs_arrived.at[self._consumer])
        stores, held = iter(self._stores), []
        for index, piece in enumerate(self._pieces):
            for value in self._compute(index, piece, sums, scalars):
                if (store := next(stores)) in self.held:
                    held.append(value)
                else:
                    self.store(tile, store, value)
        # Without the barrier the rounding sinks into the next tile, and the loop carries float32.
        return lax.optimization_barrier(held) if held else []

    def _compute(self, index: int, piece: Piece, sums: Sums, scalars: Sequence[jax.Array]) -> list[jax.Array]:
        arguments = []
        for total, bias in zip(sums[piece.panel], ("bias", "bias2"), strict=False):
            z = total[:, piece.start : piece.start + piece.rows]
            for scalar in scalars:
                z *= scalar
            z = self._with_vector(lax.mul, z, "scale_a", piece)
            z = self._with_vector(lax.mul, z, "scale_b", piece)
            arguments.append(self._with_vector(lax.add, z, bias, piece))
        values = arguments
        if self._activation is not None:
            values = [self._activation.in_kernel(*arguments), *arguments]
        if self._residual_dtype_name is not None:
            values[0] += self._staging[self._residual_dtype_name].read(index, piece.rows).astype(jnp.float32)
        return [value.astype(ref.dtype) for value, ref in zip(values, self._results, strict=False)]

    def _with_vector(
        self, operation: Callable[..., jax.Array], z: jax.Array, name: str, piece: Piece
    ) -> jax.Array:
        if (smem := self._scratch.vectors.get(name)) is None:
            return z
        if name in _COLUMN_VECTORS:
            span, layout, axis = pl.ds(piece.panel * PANEL, PANEL), _ALONG_COLUMNS, 0
        else:
            span, layout, axis = pl.ds(piece.start, piece.rows), _ALONG_ROWS, 1
        vector = plgpu.load(smem.at[self._consumer, span], layout=layout, optimized=False).astype(jnp.float32)
        return operation(
            z, plgpu.layout_cast(lax.broadcast_in_dim(vector, z.shape, (axis,)), plgpu.Layout.WGMMA)
        )

    def store(self, tile: Tile, store: Store, value: jax.Array) -> None:
        ref = self._results[store.result]
        plgpu.wait_smem_to_gmem(self._stores_since_last_use(store), wait_read_only=True)
        self._staging[ref.dtype.name].write(store.buffer, value)
        plgpu.commit_smem()
        entry = (tile.batch, tile.group * self._plan.config.split_k + tile.split)
        for smem, gmem in self._windows(ref, entry, tile, store.piece, store.buffer):
            plgpu.copy_smem_to_gmem(smem, gmem, commit_group=False)
        plgpu.commit_smem_to_gmem_group()

    def _stores_since_last_use(self, store: Store) -> int:
        """So many stores may still be reading when this one's buffer is written. Tiles repeat the sequence."""
        buffers = [(self._results[s.result].dtype, s.buffer) for s in self._stores]
        index = self._stores.index(store)
        return next(since for since in range(len(buffers)) if buffers[index - since - 1] == buffers[index])

    def _first_column(self, tile: Tile) -> jax.Array:
        return tile.column + self._consumer * (self._plan.panels * PANEL)

    def _windows(self, ref: Ref, entry: Any, tile: Tile, piece: Piece, buffer: int) -> list[tuple[Ref, Ref]]:
        """The pairs of shared and global memory between which TMA copies a piece."""
        rows, column = (
            pl.ds(tile.row + piece.start, piece.rows),
            self._first_column(tile) + piece.panel * PANEL,
        )
        return [
            (smem, ref.at[*entry, rows, tile.row_class, columns])
            for smem, columns in self._staging[ref.dtype.name].windows(buffer, piece.rows, column)
        ]

"""The buffers in shared memory through which a consumer's registers leave for global memory."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_cluster._pipeline.formats import Box, Slots, TileFormat
from jax_cluster._pipeline.registers import MATRIX, PANEL, ROWS, SINGLES, STRIP, split_columns, write
from jax_cluster._pipeline.streams import window
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref, panel_width, swizzled_smem, tiled_smem

SUM_PANEL = (16, 256)  # The strips of a float32 panel, end to end, in the shape that TMA moves fastest.


class Staging:
    """One warpgroup's buffer for `[64 rows, columns]` arrays: two 16-bit panels, or one float32 panel in strips."""

    BYTES = 2 * ROWS * PANEL * 2

    @staticmethod
    def scratch(warpgroups: int, dtype: DTypeLike, panels: int = 2) -> plgpu.RefUnion:
        """With one panel, only `store` works."""
        shape = (warpgroups, panels, ROWS, PANEL)
        return plgpu.RefUnion(
            swizzled_smem(shape, dtype),
            tiled_smem(shape, dtype),
            plgpu.SMEM((warpgroups, 4 * panels, ROWS, STRIP), jnp.float32),
            plgpu.SMEM((warpgroups, 8 * panels, SUM_PANEL[1]), jnp.float32),
        )

    def __init__(self, scratch: Ref, warpgroup: Index) -> None:
        self._for_tma, self._for_stores, self._strips, self._sum_panel = scratch
        self._warpgroup = warpgroup

    def store(self, value: jax.Array, tokens: Ref, batch_index: Index, row: Index, head: Index) -> None:
        """Starts writing 64 rows of a `[batch, row, head, column]` array. What overhangs it is dropped."""
        panels = split_columns(value.astype(tokens.dtype), PANEL)[: pl.cdiv(tokens.shape[-1], PANEL)]
        room = self._for_tma.shape[1]
        for first in range(0, len(panels), room):
            pair = list(enumerate(panels[first : first + room]))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for i, panel in pair:
                self._for_stores[self._warpgroup, i] = panel
            plgpu.commit_smem()
            for i, _ in pair:
                box = Box((i,), (0, (first + i) * PANEL), (ROWS, PANEL))
                destination = window(tokens, (batch_index, row, head, 0), (1, 3), box)
                plgpu.copy_smem_to_gmem(self._for_tma.at[self._warpgroup, i], destination)

    def write_strips(self, panel: jax.Array) -> None:
        """Strips need no swizzle to be free of bank conflicts, and take one address register."""
        for i, strip in enumerate(split_columns(panel, STRIP)):
            write(self._strips.at[self._warpgroup, i], strip)

    def read_strips(self, peer: Mapping[str, Index] | None = None) -> jax.Array:
        """What `write_strips` left in this block, or in a peer of its cluster."""
        strips = self._strips if peer is None else plgpu.cluster_ref(self._strips, dict(peer.items()))
        refs = [strips.at[self._warpgroup, i] for i in range(PANEL // STRIP)]
        return jnp.concatenate([plgpu.load(ref, layout=MATRIX, optimized=False) for ref in refs], axis=1)

    def add_to(self, destination: Ref, panel: jax.Array, predicate: jax.Array) -> None:
        """Starts adding a float32 panel to a `SUM_PANEL` in global memory."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.write_strips(panel)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            self._sum_panel.at[self._warpgroup], destination, predicate, reduction_op="add"
        )


class Piece(NamedTuple):
    """Some rows of one panel of a tile."""

    panel: int
    start: int
    rows: int


@dataclasses.dataclass(frozen=True)
class PieceStaging(TileFormat):
    """Buffers for pieces of 64 columns. Each warpgroup has a slot.

    As the format of a stream it takes in the `loaded` pieces, each into the buffer of its index.
    """

    buffers: int
    rows: int  # Of the tallest piece.
    dtype: np.dtype
    is_transposed: bool  # In registers, as `[64 columns, rows]`. Otherwise a piece has 64 rows.
    loaded: tuple[Piece, ...] = ()

    @property
    def boxes(self) -> list[Box]:
        return [box for buffer, piece in enumerate(self.loaded) for box in self.boxes_of(piece, buffer)]

    def boxes_of(self, piece: Piece, buffer: int) -> list[Box]:
        width, halves = panel_width(self.dtype), [(0,), (1,)] if self._in_halves else [()]
        return [
            Box(
                (buffer, *half, pl.ds(0, piece.rows)),
                (piece.start, piece.panel * PANEL + i * width),
                (piece.rows, width),
            )
            for i, half in enumerate(halves)
        ]

    def slots(self, stages: int) -> Slots:
        shape = (stages, self.buffers, self.rows, PANEL)
        if not self._in_halves:
            return Slots(swizzled_smem(shape, self.dtype), tiled_smem(shape, self.dtype))
        halves = swizzled_smem((stages, self.buffers, 2, self.rows, PANEL // 2), self.dtype)
        return Slots(halves, swizzled_smem(shape, self.dtype, tile_rows=self.rows))

    def write(self, slots: Slots, slot: Index, buffer: int, piece: jax.Array) -> None:
        if not self.is_transposed:
            slots.for_compute[slot, buffer] = piece
            return
        if self._in_halves:  # A tile cannot be sliced, so a short piece is filled up.
            if missing := self.rows - piece.shape[1]:
                piece = jnp.concatenate([piece, *[piece[:, :STRIP]] * (missing // STRIP)], axis=1)
            piece = plgpu.layout_cast(piece, SINGLES)
        _transposed(slots, slot, buffer, piece.shape[1])[...] = piece

    def read(self, slots: Slots, slot: Index, buffer: int, rows: int) -> jax.Array:
        if not self.is_transposed:
            return plgpu.load(slots.for_compute.at[slot, buffer], layout=MATRIX)
        if not self._in_halves:
            return plgpu.load(_transposed(slots, slot, buffer, rows), layout=MATRIX)
        whole = plgpu.load(_transposed(slots, slot, buffer, self.rows), layout=SINGLES)
        return plgpu.layout_cast(whole, MATRIX)[:, :rows]

    @property
    def _in_halves(self) -> bool:
        """64 float32 columns are twice as wide as the swizzle."""
        return panel_width(self.dtype) < PANEL


def first_rows(box: Box, rows: Index) -> Iterator[tuple[Box, jax.Array]]:
    """Boxes that cover fewer `rows` than a staged piece's `box` has, each with whether it is needed.

    A copy's size is fixed when it is compiled, so there is one for each bit of `rows`. They may begin at any row
    of a buffer, since the swizzle is a function of the address (the CUDA Programming Guide's table "Swizzle
    Pattern Pointer Offset Formula and Index Relation").
    """
    (first_row, column), (height, width), rows = box.start, box.shape, jnp.int32(rows)
    for bit in reversed(range((height - 1).bit_length())):
        size = 1 << bit
        start = rows & -2 * size
        in_slot = *box.in_slot[:-1], pl.ds(start, size)
        yield Box(in_slot, (first_row + start, column), (size, width)), rows & size != 0


def _transposed(slots: Slots, slot: Index, buffer: int, rows: int) -> Ref:
    return slots.for_compute.at[slot, buffer, pl.ds(0, rows)].transpose((1, 0))

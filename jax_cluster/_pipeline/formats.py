"""How a tile lies in shared memory, for TMA and for wgmma."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref, panel_width, swizzled_smem, tiled_smem

VECTOR_BOX = 128  # The longest copy of a vector. TMA takes 256 elements at most.


class Box(NamedTuple):
    """The part of a tile that one TMA copy moves."""

    in_slot: tuple[int | pl.Slice, ...]  # Its index there.
    start: tuple[Index, ...]  # Its place in the tile.
    shape: tuple[int, ...]


class Slots(NamedTuple):
    """Views of the same shared memory, a slot for each stage. Their types outside a kernel, and refs inside."""

    for_tma: Ref
    for_compute: Ref = None  # For wgmma or the threads, if they need another view.
    whole: Ref = None  # See `Panels.is_one_operand`.

    @property
    def rows(self) -> int:
        """This and what follows is for `Panels`."""
        return self.for_compute.shape[1] * self.for_compute.shape[-2]

    @property
    def columns(self) -> int:
        return self.for_compute.shape[2] * self.for_compute.shape[-1]

    def panel(self, slot: Index, panel: Index, block: Index = 0) -> Ref:
        return self.for_compute.at[slot, block, panel]

    def piece(self, slot: Index, block: Index, panel: Index) -> Ref:
        """A panel of one block of 64 rows, which a warpgroup can hold. The format has such blocks, or just one."""
        if self.for_compute.shape[-2] == 64:
            return self.panel(slot, panel, block)
        return self.for_compute.at[slot, 0, panel, pl.ds(64 * block, 64)]

    def panels(self, slot: Index, block: Index = 0) -> list[Ref]:
        return [self.panel(slot, panel, block) for panel in range(self.for_compute.shape[2])]


class TileFormat(abc.ABC):
    @property
    @abc.abstractmethod
    def boxes(self) -> Sequence[Box]:
        """Both the copies that a stream starts and the arrivals that its barrier expects come from this list."""

    @abc.abstractmethod
    def slots(self, stages: int) -> Slots:
        """The types of the views."""

    def place_of(self, box: Box, slots: Slots, slot: Index) -> Ref:
        return slots.for_tma.at[slot, *box.in_slot]


@dataclasses.dataclass(frozen=True)
class Panels(TileFormat):
    """A tile as `[block of rows, panel, row, column]`, where a panel is as wide as the swizzle.

    One panel has the same bytes with and without wgmma's tiling. Through the untiled view TMA takes an array of
    any size and fills in zeros past its edges, so no operand needs a padded copy.
    """

    rows: int
    columns: int
    dtype: np.dtype
    block_rows: int | None = None  # By default all.
    box_rows: int | None = None  # The most in one copy. By default a block's.
    loaded_rows: int | None = None  # Of each block, if not all. The others keep what they held.
    is_pair: bool = False  # Holds two tiles, as `[block of rows, panel, tile, row, column]`.
    # Adds the view `whole`, `[slot, row, column]`, which one wgmma can take as its right operand. It is right
    # only for 16-bit tiles with one panel, or with blocks of 64 rows.
    is_one_operand: bool = False

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        height, width = self.block_rows or self.rows, panel_width(self.dtype)
        return self.rows // height, self.columns // width, height, width

    @property
    def boxes(self) -> list[Box]:
        blocks, panels, height, width = self._shape
        most, loaded = self.box_rows or height, self.loaded_rows or height
        spans = [(row, min(most, loaded - row)) for row in range(0, loaded, most)]
        tiles = [(0,), (1,)] if self.is_pair else [()]
        # The panels of the same rows are neighbours in memory, which serves them faster together.
        return [
            Box((block, panel, *tile, pl.ds(row, rows)), (block * height + row, panel * width), (rows, width))
            for block, (row, rows), panel, tile in itertools.product(
                range(blocks), spans, range(panels), tiles
            )
        ]

    def slots(self, stages: int) -> Slots:
        blocks, panels, height, width = self._shape
        shape, whole = (stages, blocks, panels, *[2] * self.is_pair, height, width), None
        if self.is_one_operand:
            whole = swizzled_smem((stages, self.rows, self.columns), self.dtype, tile_rows=64)
        return Slots(swizzled_smem(shape, self.dtype), tiled_smem(shape, self.dtype), whole)


class Stacked(Panels):
    """One panel, with a tile of `box_rows` from each array of a stream, one under the other."""

    @property
    def boxes(self) -> list[Box]:
        return [box._replace(start=(0, 0)) for box in super().boxes]


@dataclasses.dataclass(frozen=True)
class Tiled(TileFormat):
    """A `[row, column]` tile of any width in one copy, from an array that is made of whole (8, panel) tiles."""

    rows: int
    columns: int
    dtype: np.dtype

    @property
    def boxes(self) -> list[Box]:
        return [Box((), (0, 0), (self.rows, self.columns))]

    def slots(self, stages: int) -> Slots:
        view = tiled_smem((stages, self.rows, self.columns), self.dtype)
        return Slots(view, view)


@dataclasses.dataclass(frozen=True)
class Plain(TileFormat):
    """Row-major numbers for the threads to read: a vector of whole boxes, or a few vectors of at most one."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def boxes(self) -> list[Box]:
        if self.shape[-1] <= VECTOR_BOX:
            return [Box((), (0,) * len(self.shape), self.shape)]
        (length,) = self.shape
        return [Box((pl.ds(i, VECTOR_BOX),), (i,), (VECTOR_BOX,)) for i in range(0, length, VECTOR_BOX)]

    def slots(self, stages: int) -> Slots:
        return Slots(plgpu.SMEM((stages, *self.shape), self.dtype))


def aliased(slots: Slots) -> plgpu.RefUnion:
    """The scratch type that puts the views on the same bytes. In the kernel, `Slots(*refs)` undoes it."""
    return plgpu.RefUnion(*(view for view in slots if view is not None))

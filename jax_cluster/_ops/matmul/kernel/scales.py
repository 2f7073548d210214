"""How a quantised factor's scales, or its zero points, reach the consumers: each step's lie in the step's slot."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.blocks import WHOLE, BlockSize
from jax_cluster._ops.matmul.operands import FLOAT32, HALF_DTYPES
from jax_cluster._ops.quantize.array import Quantized, spread
from jax_cluster._pipeline.formats import Box, Slots, TileFormat
from jax_cluster._pipeline.registers import (
    MATRIX,
    PANEL,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    SINGLES,
    across,
    down,
    read,
    row_numbers,
)
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_TMA_BYTES = 16  # A box's rows begin at a multiple of this, and are one long.
_LINE_BYTES = 128  # Pallas copies only multiples of this.
_POWERS_OF_TWO = jnp.dtype(jnp.float8_e8m0fnu)


@dataclasses.dataclass(frozen=True)
class Grid:
    """An array with a number for each block of a factor, as the kernel takes it."""

    field: str  # Of `Quantized`.
    block: BlockSize
    dtype: np.dtype
    depth_is_last: bool
    joins_bias: bool = False  # Whether `StepPowers` can stand for these scales.

    @classmethod
    def of_left(cls, a: Quantized, begins_at_any_row: bool) -> tuple["Grid", ...]:
        block = BlockSize.of(a, True).for_float8(False)
        assert block
        return (cls("scales", block, FLOAT32, depth_is_last=begins_at_any_row),)

    @classmethod
    def of_right(cls, b: Quantized, depth_is_last: bool, a_dtype: np.dtype) -> tuple["Grid", ...]:
        """As they lie, if TMA can read them so."""
        own = BlockSize.of(b, depth_is_last)
        block = own.for_widening() if a_dtype in HALF_DTYPES else own.for_float8(True)
        assert block
        dtypes = {"scales": b.scales.dtype if b.scales.dtype in (*HALF_DTYPES, _POWERS_OF_TWO) else FLOAT32}
        if b.zero_points is not None:  # A difference of two codes is exact in 16 bits.
            is_code = b.zero_points.dtype == b.dtype and jnp.issubdtype(b.dtype, jnp.integer)
            dtypes["zero_points"] = a_dtype if is_code else FLOAT32
        is_readable = lambda dtype: b.scales.shape[-1] * dtype.itemsize % _TMA_BYTES == 0
        formats = a_dtype, b.dtype, *dtypes.values()
        is_microscaled = formats == (jnp.bfloat16, jnp.float4_e2m1fn, _POWERS_OF_TWO)
        joins_bias = is_microscaled and block.outer == 1 and block.depth < PANEL
        return tuple(
            cls(field, block, dtype, block.depth == 1 or (depth_is_last and is_readable(dtype)), joins_bias)
            for field, dtype in dtypes.items()
        )

    def array(self, x: Quantized, depth_is_last: bool) -> jax.Array:
        order = 1 if depth_is_last else -1
        numbers = getattr(x, self.field).astype(self.dtype)
        numbers, lengths = numbers if depth_is_last else numbers.mT, x.shape[-2:][::order]
        counts = tuple(map(pl.cdiv, lengths, self.block))
        repeats = (own // size for own, size in zip(BlockSize.of(x, depth_is_last), self.block, strict=True))
        shape = (*numbers.shape[:2], *counts)
        numbers = jnp.broadcast_to(spread(numbers, (1, 1, *repeats), shape), shape)
        return numbers if self.depth_is_last else numbers.mT


class _Axis(NamedTuple):
    """The blocks that a tile touches along one axis. A tile begins at a multiple of its length."""

    block: int
    tile: int
    unit: int  # A box begins at a multiple of so many blocks.

    @property
    def extent(self) -> int:
        stride = self.block * self.unit
        reach = self.tile + stride - math.gcd(self.tile, stride)
        return self.unit * (1 if self.block == WHOLE else pl.cdiv(reach, stride))

    def first(self, start: Index) -> Index:
        return 0 if self.block == WHOLE else unsigned_divmod(start, self.block * self.unit)[0] * self.unit

    def block_of(self, start: Index, offset: Index) -> Index:
        """In the box, of the block that has this entry of the tile."""
        if self.block == WHOLE:
            return 0
        if self.tile % (self.block * self.unit):
            offset += unsigned_divmod(start, self.block * self.unit)[1]
        return unsigned_divmod(offset, self.block)[0]


class Place(NamedTuple):
    """Of a tile in its factor, or of a part in the tile."""

    outer: Index
    depth: Index


@dataclasses.dataclass(frozen=True)
class GridTile(TileFormat):
    """The numbers for one tile of a factor."""

    grid: Grid
    outer: int
    depth: int

    @property
    def boxes(self) -> list[Box]:
        return [Box((), (0, 0), self._shape)]

    def slots(self, stages: int) -> Slots:
        view = plgpu.SMEM((stages, *self._shape), self.grid.dtype)
        return Slots(view, view)

    @property
    def bytes(self) -> int:
        return math.prod(self._shape) * self.grid.dtype.itemsize

    def corner(self, tile: Place) -> tuple[Index, Index]:
        return self._stored(*(axis.first(start) for axis, start in zip(self._axes, tile, strict=True)))

    def for_panel(self, ref: Ref, tile: Place, part: Place, columns: int = PANEL) -> jax.Array:
        """`[64, columns]`, for so many entries of the outer axis and of the depth."""
        outer, depth = self.grid.block
        if depth == 1:
            row, numbers = across(row_numbers(), PANEL), None
            for first in range(0, ROWS, outer):
                own = ref.at[self._axes[0].block_of(tile.outer, part.outer + first), pl.ds(part.depth, PANEL)]
                own = down(_as_floats(read(own, PER_COLUMN)))
                numbers = own if numbers is None else jnp.where(row >= first, own, numbers)
            assert numbers is not None
            return numbers
        width = min(depth, columns)
        places = (part._replace(depth=part.depth + first) for first in range(0, columns, width))
        return jnp.concatenate([across(self.for_rows(ref, tile, x), width) for x in places], axis=1)

    def for_rows(self, ref: Ref, tile: Place, part: Place) -> jax.Array:
        """`[64]`, for so many entries of the outer axis and one of the depth."""
        return _as_floats(self.stored_for_rows(ref, tile, part))

    def stored_for_rows(self, ref: Ref, tile: Place, part: Place) -> jax.Array:
        """Likewise, in the grid's dtype."""
        outer, depth = (axis.block_of(*at) for axis, *at in zip(self._axes, tile, part, strict=True))
        if self.grid.block.outer == 1:
            return read(ref.at[self._stored(pl.ds(outer, ROWS), depth)], PER_ROW)
        return plgpu.layout_cast(jnp.full(ROWS, ref[self._stored(outer, depth)]), PER_ROW)

    def for_columns(self, ref: Ref, tile: Place) -> jax.Array:
        """`[64, outer]`, for the whole tile, which lies in one block along the depth."""
        own = ref.at[self._stored(pl.ds(0, self.outer), self._axes[1].block_of(tile.depth, 0))]
        if not self.grid.depth_is_last:
            return down(read(own, PER_COLUMN))
        singles = lax.broadcast_in_dim(read(own, SINGLES.reduce(0)), (ROWS, self.outer), [1])
        return plgpu.layout_cast(plgpu.layout_cast(singles, SINGLES), MATRIX)

    @property
    def _axes(self) -> tuple[_Axis, _Axis]:
        units = self._stored(1, _TMA_BYTES // self.grid.dtype.itemsize)
        outer, depth = map(_Axis, self.grid.block, (self.outer, self.depth), units)
        return outer, depth

    def _stored[T](self, outer: T, depth: T) -> tuple[T, T]:
        return (outer, depth) if self.grid.depth_is_last else (depth, outer)

    @property
    def _shape(self) -> tuple[int, int]:
        """With further rows or further columns, whichever makes it a whole number of lines sooner."""
        (rows, columns), size = self._stored(*(axis.extent for axis in self._axes)), self.grid.dtype.itemsize
        taller = rows + -rows % (_LINE_BYTES // math.gcd(_LINE_BYTES, columns * size))
        wider = columns + -columns % (_LINE_BYTES // math.gcd(_LINE_BYTES, rows * size))
        return min((rows, wider), (taller, columns), key=math.prod)


def _as_floats(x: jax.Array) -> jax.Array:
    """A Hopper cannot convert float8_e8m0fnu. It is bfloat16's exponent, but for 2**-127 and NaN."""
    if x.dtype != _POWERS_OF_TWO:
        return x
    exponent = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.uint16) << 7
    power = lax.bitcast_convert_type(jnp.maximum(exponent, 1 << 6), jnp.bfloat16)
    return power * 0 + power

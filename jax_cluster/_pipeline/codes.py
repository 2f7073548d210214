"""Tiles of 4-bit or 8-bit codes, and their way from shared memory into a wgmma's left operand."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.code_loads import CodeLoad, load_codes
from jax_cluster._pipeline.formats import Box, Slots, TileFormat
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import SWIZZLE_BYTES


@dataclasses.dataclass(frozen=True)
class Codes(TileFormat):
    """A tile as `[1, panel, tile, row, column]`, in the widest swizzled panels that divide it."""

    rows: int
    columns: int
    dtype: np.dtype
    tiles: int  # Two for a `PairedStream`.

    @property
    def _panel_bytes(self) -> int:
        return math.gcd(self.columns * jax.dtypes.itemsize_bits(self.dtype) // 8, SWIZZLE_BYTES)

    @property
    def _width(self) -> int:
        return 8 * self._panel_bytes // jax.dtypes.itemsize_bits(self.dtype)

    @property
    def boxes(self) -> list[Box]:
        return [
            Box((0, panel, tile, pl.ds(0, self.rows)), (0, panel * self._width), (self.rows, self._width))
            for panel in range(self.columns // self._width)
            for tile in range(self.tiles)
        ]

    def slots(self, stages: int) -> Slots:
        shape = stages, 1, self.columns // self._width, self.tiles, self.rows, self._width
        view = plgpu.SMEM(shape, self.dtype, transforms=(plgpu.SwizzleTransform(self._panel_bytes),))
        return Slots(view, view)

    def widened(
        self,
        slots: Slots,
        slot: Index,
        tile: int,
        corner: tuple[Index, Index],
        to: np.dtype,
        transposes: bool,
    ) -> tuple[jax.Array, float]:
        """The `[64, 64]` codes from a `corner`, or their transpose, plus a number that is the second result.

        They are exact, and of type `to`, except that float8 becomes float16.
        """
        panel, column = unsigned_divmod(corner[1], self._width)
        wide = jnp.dtype(jnp.float16) if self.dtype == jnp.float8_e4m3fn else to
        load = CodeLoad(self.dtype, wide, self._panel_bytes, transposes)
        return load_codes(load, slots.for_compute.at[slot, 0, panel, tile], corner[0], column), load.excess

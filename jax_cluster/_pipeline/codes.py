"""Tiles of 4-bit or 8-bit codes, and their way from shared memory into a wgmma's left operand."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.code_loads import CodeLoad, load_codes
from jax_cluster._pipeline.formats import Box, Slots, TileFormat
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import SWIZZLE_BYTES


def as_bytes(codes: jax.Array) -> jax.Array:
    """The same memory. Given 4-bit numbers, the TMA of jax 0.11 takes their columns for bytes."""
    if jax.dtypes.itemsize_bits(codes.dtype) == 4:
        codes = codes.reshape(*codes.shape[:-1], -1, 2)
    return lax.bitcast_convert_type(codes, jnp.uint8)


@dataclasses.dataclass(frozen=True)
class Codes(TileFormat):
    """A tile of an array `as_bytes`, as `[1, panel, tile, row, byte]`, in the widest swizzled panels that divide it."""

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
        size = self._panel_bytes
        return [
            Box((0, panel, tile, pl.ds(0, self.rows)), (0, panel * size), (self.rows, size))
            for panel in range(self.columns // self._width)
            for tile in range(self.tiles)
        ]

    def slots(self, stages: int) -> Slots:
        shape = stages, 1, self.columns // self._width, self.tiles, self.rows, self._panel_bytes
        view = plgpu.SMEM(shape, jnp.uint8, transforms=(plgpu.SwizzleTransform(self._panel_bytes),))
        return Slots(view, view)

    def load_to(self, wide: np.dtype, transposes: bool, least_unit: float) -> CodeLoad:
        """float8 codes become float16 whatever is asked."""
        wide = jnp.dtype(jnp.float16) if self.dtype == jnp.float8_e4m3fn else wide
        return CodeLoad(self.dtype, wide, self._panel_bytes, transposes, least_unit)

    def widened(
        self, load: CodeLoad, slots: Slots, slot: Index, tile: int, corner: tuple[Index, Index]
    ) -> jax.Array:
        """The `[64, 64]` codes from a `corner`, or their transpose."""
        panel, column = unsigned_divmod(corner[1], self._width)
        return load_codes(load, slots.for_compute.at[slot, 0, panel, tile], corner[0], column)

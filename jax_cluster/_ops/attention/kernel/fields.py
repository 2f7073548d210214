"""Arrays that broadcast to the logits, and the functions of them, a tile at a time."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.tiling import Place, Tiling
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._ops.matmul.elementwise import Constant, Elementwise, applied
from jax_cluster._pipeline.registers import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    STRIP,
    across,
    down,
    read,
    zeros,
)
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster.primitives.smem import Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Field:
    """Holds an array outside a kernel, and a ref to it inside. One that is the same in all columns lacks their axis."""

    tiling: Tiling = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})  # Before it was widened.
    # If so, a tile's first column says it all.
    counts_up: bool = dataclasses.field(metadata={"static": True})
    array: Ref

    @classmethod
    def of(cls, x: jax.Array, tiling: Tiling, counts_up: bool = False) -> "Field":
        dtype = x.dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            x = x.astype(jnp.int32)
        elif 1 in x.shape[2:] or dtype not in (jnp.bfloat16, jnp.float16):
            x = x.astype(jnp.float32)
        x = tiling.padded(x)
        if x.shape[3] == 1:
            x = jnp.broadcast_to(x, (*x.shape[:2], max(x.shape[2], ROWS), 1))[..., 0]
        return cls(tiling, dtype, counts_up, x)

    @classmethod
    def of_mod(cls, mod: Mod | None, operands: Sequence[jax.Array], tiling: Tiling) -> list["Field"]:
        return [cls.of(x, tiling, y) for x, y in zip(operands, mod.are_positions if mod else (), strict=True)]

    def load(self, place: Place) -> jax.Array:
        """`[64, column tile]`, as it is stored."""
        tiling = self.tiling
        own = self.array.at[
            broadcast_index(self.array, place.batch_index, tiling.batch),
            broadcast_index(self.array, place.head, tiling.heads, axis=1),
        ]
        rows = pl.ds(place.row if own.shape[0] > ROWS else 0, ROWS)
        columns = pl.ds(place.column_tile * tiling.column_tile, tiling.column_tile)
        if len(own.shape) == 1:
            return across(read(own.at[rows], PER_ROW), tiling.column_tile)
        if own.shape[0] > 1:
            return read(own.at[rows, columns], MATRIX)
        if not self.counts_up:
            return down(read(own.at[0, columns], PER_COLUMN))
        strip = (
            down(plgpu.broadcasted_iota(jnp.int32, (STRIP,), 0, layout=PER_COLUMN)) + own[0, columns.start]
        )
        return jnp.concatenate([strip + first for first in range(0, tiling.column_tile, STRIP)], axis=1)

    def load_argument(self, place: Place) -> jax.Array:
        stored = self.load(place)
        return stored != 0 if self.dtype == jnp.bool_ else stored.astype(self.dtype)


def run(program: Elementwise | None, arguments: Sequence[jax.Array]) -> jax.Array:
    """Constants become tiles too: from two scalars, Mosaic's `where` would make unsigned integers."""
    assert program is not None

    def tile_of(constant: Constant) -> jax.Array:
        nothing = zeros(arguments[0].shape[1], jnp.int32)
        if constant.dtype == jnp.bool_:
            return nothing == int(not constant.value)
        return plgpu.layout_cast(jnp.full(nothing.shape, constant.value, constant.dtype), MATRIX)

    return program.evaluate(arguments, tile_of, applied)

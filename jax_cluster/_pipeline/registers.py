"""A consumer's arrays in registers, and the products that make them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_cluster._pipeline.formats import Slots
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

ROWS = 64  # Of one warpgroup's products.
PANEL = 64  # 16-bit columns in a swizzled row.
STRIP = 8  # An accumulator's layout repeats after this many columns.
Arrays = list[jax.Array]
Layout = Any  # Pallas has no public type that covers both its named layouts and their reductions.
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
PER_THREAD = plgpu.Layout.WG_STRIDED((128,), vec_size=1)
# The accumulator's layout with each number on its own, for pairs that are not neighbours in memory.
SINGLES = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)


def zeros(columns: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), dtype), MATRIX)


def row_numbers() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)


def across(per_row: jax.Array, columns: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, columns), [0]), MATRIX)


def down(per_column: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, (ROWS, len(per_column)), [1]), MATRIX)


def split_columns(x: jax.Array, width: int) -> list[jax.Array]:
    return [x[:, start : start + width] for start in range(0, x.shape[1], width)]


def read(ref: Ref, layout: Layout) -> jax.Array:
    """`ref[...]`, in a layout that Mosaic has no tuned load for."""
    return plgpu.load(ref, layout=layout, optimized=False)


def write(ref: Ref, value: jax.Array) -> None:
    """`ref[...] = value`, for a layout that Mosaic has no tuned store for. From jax 0.12 it must be told so."""
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


def with_accumulators[Result](body: Callable[..., Result], *columns: int) -> Result:
    """Calls `body` with a float32 accumulator of 64 rows, all zeros, for each number of `columns`."""
    return pl.run_scoped(body, *(plgpu.ACC((ROWS, count), jnp.float32) for count in columns))


def accumulate(accumulator: Ref, left: jax.Array, tiles: Slots, slot: Index) -> None:
    """Starts `accumulator += left @ tile`, as one wgmma group. The tile's format must be `is_one_operand`."""
    plgpu.wgmma(accumulator, left, tiles.whole.at[slot])


def dot_rows(accumulator: Ref, left: Sequence[Ref], right: Sequence[Ref]) -> int:
    """Starts `accumulator += left @ right.T`, and returns the number of wgmma groups that it took.

    `left` stays in shared memory. Held in registers across a loop it would be a little faster, but ptxas 13.0 can
    then give those registers to a later wgmma's operand, and the results are silently wrong.
    """
    for left_panel, right_panel in zip(left, right, strict=True):
        plgpu.wgmma(accumulator, left_panel, right_panel.transpose((1, 0)))
    return len(right)

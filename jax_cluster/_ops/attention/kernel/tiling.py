"""How a kernel cuts up the logits, and the names of its places among them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel.tiles import pad_to, round_up
from jax_cluster._pipeline.registers import ROWS
from jax_cluster.primitives.scalar import Index

Integers = Any  # Arrays: NumPy's if the mask is static, and JAX's if not. Scalars inside a kernel.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up the `[batch, heads, rows, columns]` logits."""

    batch: int
    heads: int
    rows: int
    columns: int
    row_tile: int
    column_tile: int
    keys_are_rows: bool = False

    @property
    def first_rows(self) -> np.ndarray:
        """Query tiles align with the end, so that the partial one is the cheapest under a causal mask."""
        end = round_up(self.rows, self.row_tile if self.keys_are_rows else ROWS)
        return np.arange(end - round_up(end, self.row_tile), end, self.row_tile)

    @property
    def column_tiles(self) -> int:
        return pl.cdiv(self.columns, self.column_tile)

    def orient[Each](self, per_query: Each, per_key: Each) -> tuple[Each, Each]:
        return (per_key, per_query) if self.keys_are_rows else (per_query, per_key)

    def padded(self, per_logit: jax.Array) -> jax.Array:
        """`[b, n, t, s]` as `[b, n, rows, columns]` in whole tiles. Axes of size 1 stay."""
        x = per_logit.swapaxes(2, 3) if self.keys_are_rows else per_logit
        x = x if x.shape[2] == 1 else pad_to(x, 2, self.row_tile if self.keys_are_rows else ROWS)
        return x if x.shape[3] == 1 else pad_to(x, 3, self.column_tile)

    def by_tile(self, per_logit: jax.Array, unit: int = 1) -> jax.Array:
        """`[b, n, t, s]` as `[b, n, row tile, row, column tile, column]`, with the edges repeated.

        An entry stands for `unit` rows and columns. An axis of size 1 becomes one tile of one.
        """
        x = per_logit.swapaxes(2, 3) if self.keys_are_rows else per_logit
        widths, shape = [(0, 0), (0, 0)], [*x.shape[:2]]
        fronts, tiles = (
            (-int(self.first_rows[0]) // unit, 0),
            (self.row_tile // unit, self.column_tile // unit),
        )
        for size, front, tile in zip(x.shape[2:], fronts, tiles, strict=True):
            widths.append((0, 0) if size == 1 else (front, -(front + size) % tile))
            shape += (1, 1) if size == 1 else (pl.cdiv(front + size, tile), tile)
        return jnp.pad(x, widths, mode="edge").reshape(shape)


class Place(NamedTuple):
    """The 64 rows and the tile of columns on which a warpgroup is working."""

    batch_index: Index
    head: Index
    row: Index
    column_tile: Index
    # With `TileLists`: its place in the rows' list, and whether it is wholly visible.
    listed: Index | None = None
    is_clear: jax.Array | None = None

    @property
    def in_span(self) -> Index:
        return self.column_tile if self.listed is None else self.listed


class Spans(NamedTuple):
    """For each `[batch, head, row tile]`, the column tiles that are partly, and wholly, visible.

    With `TileLists`, the first two are places in the row tile's list, and the others are not used.
    """

    start: Integers
    stop: Integers
    clear_start: Integers
    clear_stop: Integers

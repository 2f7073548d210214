"""Which query sees which key: per tile for the schedule, and per element inside a kernel.

A kernel keeps a tile of rows and streams tiles of columns past it. Rows are queries in the forward pass and
keys in the backward pass. Every rule is symmetric under that swap, so one `Mask` serves both.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel import fields, tile_lists
from jax_cluster._ops.attention.kernel.fields import Field
from jax_cluster._ops.attention.kernel.tile_lists import Interval, TileLists
from jax_cluster._ops.attention.kernel.tile_rules import TileRules, hidden_unless, pack_bits
from jax_cluster._ops.attention.kernel.tiling import Integers, Place, Spans, Tiling
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._ops.attention.operands import MASK_BLOCK, Operands, Options
from jax_cluster._pipeline.registers import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    STRIP,
    across,
    down,
    row_numbers,
    zeros,
)
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

Limit = Any  # None, a number, an array with one for each example, or inside a kernel a ref to that.


class _Limits(NamedTuple):
    """Visible: `low <= column - row <= high`, `row < rows`, `column < columns`. None is no limit."""

    low: Limit = None
    high: Limit = None
    rows: Limit = None
    columns: Limit = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Holds arrays outside a kernel, and refs to them inside it."""

    tiling: Tiling = dataclasses.field(metadata={"static": True})
    static: _Limits = dataclasses.field(metadata={"static": True})
    traced: _Limits
    row_segments: Ref  # This and what follows may be None.
    column_segments: Ref
    bits: Ref  # From `pack_bits`.
    mod: Mod | None = dataclasses.field(metadata={"static": True})
    mod_operands: Sequence[Field]
    blocks: Ref  # int32 [b, n, 64 rows, 64 columns]
    lists: TileLists | None = None
    listed_spans: Spans | None = None

    @classmethod
    def of(cls, operands: Operands, options: Options, tiling: Tiling, groups: int | None = None) -> "Mask":
        """Work items may cover several heads, and so divide them into fewer `groups`."""
        static = _Limits()
        traced = _Limits(None, None, *tiling.orient(operands.query_lengths, operands.key_lengths))
        low, high = operands.band_ends(options)
        low, high = (-high, -low) if tiling.keys_are_rows else (low, high)
        if options.band is None:
            traced = traced._replace(low=low, high=high)
        else:
            static = _Limits(
                low if low > 1 - tiling.rows else None, high if high < tiling.columns - 1 else None
            )
        if tiling.columns % tiling.column_tile:
            static = static._replace(columns=tiling.columns)
        if tiling.keys_are_rows and tiling.rows % tiling.row_tile:  # Padding queries are dropped anyway.
            static = static._replace(rows=tiling.rows)

        row_ids, column_ids = tiling.orient(operands.query_segments, operands.key_segments)
        if row_ids is not None and column_ids is not None:
            row_ids = _repeat_last(row_ids, tiling.first_rows[-1] + tiling.row_tile)
            column_ids = _repeat_last(column_ids, tiling.column_tiles * tiling.column_tile)
        bits = None if operands.mask is None else pack_bits(tiling.padded(operands.mask), tiling.column_tile)
        mod, blocks, shown = options.mask_mod, None, []
        if mod is not None:
            shown.append(tile_lists.of_mask_mod(mod, operands.mask_operands, tiling))
        if operands.blocks is not None:
            shown.append(tile_lists.of_blocks(operands.blocks, tiling))
            blocks = (operands.blocks.swapaxes(2, 3) if tiling.keys_are_rows else operands.blocks).astype(
                jnp.int32
            )
        mod_operands = Field.of_mod(mod, operands.mask_operands, tiling)
        mask = cls(tiling, static, traced, row_ids, column_ids, bits, mod, mod_operands, blocks)
        return mask._with_lists(shown, groups or tiling.heads) if shown else mask

    def _with_lists(self, shown: Sequence[Interval], groups: int) -> "Mask":
        """Such masks may hide tiles anywhere, so one range of tiles to visit would not do."""
        start, stop, clear_start, clear_stop = (jnp.asarray(x)[..., None] for x in self._spans_of_limits(jnp))
        tile = jnp.arange(self.tiling.column_tiles)[None, None, None]
        some = (start <= tile) & (tile < stop)
        rules = [
            Interval(some & (clear_start <= tile) & (tile < clear_stop), some),
            *jax.tree.map(self._per_example, shown),
        ]
        rules += [Interval(every, some) for some, every in self._tiles_of_arrays()]
        shown_by_all = jax.tree.map(lambda *x: functools.reduce(jnp.logical_and, x), *rules)
        lists, spans = TileLists.of(Interval(*jnp.broadcast_arrays(*shown_by_all)), groups, self.tiling)
        return dataclasses.replace(self, lists=lists, listed_spans=spans)

    @property
    def is_static(self) -> bool:
        return not jax.tree.leaves(self)

    @property
    def hides_nothing(self) -> bool:
        return self.is_static and self.static == _Limits()

    @property
    def is_narrow_band(self) -> bool:
        """Whether a window gives most row tiles spans of one length, each a little later than the last."""
        (low, high, _, _), t = self.static, self.tiling
        is_band = (
            low is not None
            and high is not None
            and self.row_segments is None
            and self.bits is None
            and self.lists is None
        )
        return is_band and 2 * (high - low) <= min(t.rows, t.columns)

    def spans(self) -> Spans:
        """NumPy arrays if the mask is static. No span is empty: kernels take one step, masked, at least."""
        if self.listed_spans is not None:
            return self.listed_spans
        xp: ModuleType = np if self.is_static else jnp
        spans = self._spans_of_limits(xp)
        for some, every in self._tiles_of_arrays():
            spans = _narrow(spans, some, every)
        start, stop, clear_start, clear_stop = spans
        empty = start >= stop
        fields = (
            xp.where(empty, 0, start),
            xp.where(empty, 1, stop),
            clear_start,
            xp.where(empty, 0, clear_stop),
        )
        return Spans(*xp.broadcast_arrays(*fields))

    def _per_example(self, x: jax.Array) -> jax.Array:
        return per_example(x, self.tiling.batch, keep_shared=True)

    def _spans_of_limits(self, xp: ModuleType) -> Spans:
        t = self.tiling
        unbounded = _Limits(-t.rows, t.columns, t.rows, t.columns)

        def limit(traced: Limit, static: int | None, no_limit: int) -> Integers:
            if traced is not None:
                return self._per_example(traced)[:, None, None]
            return no_limit if static is None else static

        low, high, rows, columns = map(limit, self.traced, self.static, unbounded)
        corners = t.first_rows[None, None]
        first, last = np.maximum(corners, 0), xp.minimum(corners + t.row_tile, rows) - 1
        some_from, some_to = xp.maximum(first + low, 0), xp.minimum(last + high + 1, columns)
        all_from, all_to = xp.maximum(last + low, 0), xp.minimum(first + high + 1, columns)
        sees_any = (first <= last) & (low <= high) & (some_from < some_to)
        if self.traced.rows is not None or self.static.rows is not None:
            all_to = xp.where(corners + t.row_tile <= rows, all_to, 0)
        return Spans(
            start=some_from // t.column_tile,
            stop=xp.where(sees_any, -(-some_to // t.column_tile), 0),
            clear_start=-(-all_from // t.column_tile),
            clear_stop=all_to // t.column_tile,
        )

    def _by_row_tile(self, x: jax.Array) -> jax.Array:
        """`[..., row]` as `[..., row tile, row]`."""
        front = -int(self.tiling.first_rows[0])
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(front, 0)], mode="edge")
        return x.reshape(*x.shape[:-1], -1, self.tiling.row_tile)

    def _tiles_of_arrays(self) -> list[tuple[jax.Array, jax.Array]]:
        """For the segments and for the bits, which tiles they show in part, and in whole."""
        found = [] if self.row_segments is None else [self._tiles_of_segments()]
        return found + ([] if self.bits is None else [self._tiles_of_bits()])

    def _tiles_of_segments(self) -> tuple[jax.Array, jax.Array]:
        """Judged by each tile's range of ids: exact for sorted ids, and safe for any."""
        rows = self._by_row_tile(self._per_example(self.row_segments))[:, None, :, None]
        columns = self._per_example(self.column_segments)
        columns = columns.reshape(len(columns), 1, 1, -1, self.tiling.column_tile)
        row_min, row_max = rows.min(-1), rows.max(-1)
        column_min, column_max = columns.min(-1), columns.max(-1)
        some = (row_min <= column_max) & (column_min <= row_max)
        return some, (row_min == column_max) & (column_min == row_max)

    def _tiles_of_bits(self) -> tuple[jax.Array, jax.Array]:
        full = np.array((1 << self.tiling.column_tile // STRIP) - 1).astype(self.bits.dtype)

        def per_tile(holds: jax.Array, reduce: Callable[..., jax.Array]) -> jax.Array:
            per_row = reduce(holds, axis=-1)
            tiles = per_row[..., None, :] if per_row.shape[-1] == ROWS else self._by_row_tile(per_row)
            return self._per_example(reduce(tiles, axis=-1).swapaxes(2, 3))

        return per_tile(self.bits != 0, jnp.any), per_tile(self.bits == full, jnp.all)

    def resolved(self, place: Place, work_row: Index) -> Place:
        """Inside a kernel: the place, from one whose `column_tile` counts as the spans do."""
        return place if self.lists is None else self.lists.resolved(place, work_row)

    def apply(self, logits: jax.Array, place: Place, spans: Spans) -> jax.Array:
        """Inside a kernel: -inf for the hidden logits. A wholly visible tile pays for one branch."""
        if self.hides_nothing:
            return logits
        return lax.cond(self.is_clear(place, spans), lambda x: x, lambda x: self.hide(x, place), logits)

    def is_clear(self, place: Place, spans: Spans) -> jax.Array | bool:
        if self.hides_nothing:
            return True
        if place.is_clear is not None:
            return place.is_clear
        return (spans.clear_start <= place.column_tile) & (place.column_tile < spans.clear_stop)

    def hide(self, logits: jax.Array, place: Place) -> jax.Array:
        if self.hides_nothing:
            return logits
        t = self.tiling
        tile = TileRules(t.column_tile)
        rules = tile.between(*self._visible_columns(place))
        if self.row_segments is not None:
            rows, columns = pl.ds(place.row, ROWS), pl.ds(place.column_tile * t.column_tile, t.column_tile)
            row_ids = self.row_segments.at[
                broadcast_index(self.row_segments, place.batch_index, t.batch), rows
            ]
            column_ids = self.column_segments.at[
                broadcast_index(self.column_segments, place.batch_index, t.batch), columns
            ]
            row_ids = across(plgpu.load(row_ids, layout=PER_ROW, optimized=False), t.column_tile)
            rules.append(row_ids == down(plgpu.load(column_ids, layout=PER_COLUMN, optimized=False)))
        if self.bits is not None:
            rules.append(tile.of_bits(self._load_bits(place)))
        if self.mod is not None:
            rules.append(fields.run(self.mod.program, [x.load_argument(place) for x in self.mod_operands]))
        if self.blocks is not None:
            rules.append(self._of_blocks(place))
        return hidden_unless(rules, logits)

    def _of_blocks(self, place: Place) -> jax.Array:
        t, (_, _, rows, columns) = self.tiling, self.blocks.shape
        own = self.blocks.at[
            broadcast_index(self.blocks, place.batch_index, t.batch),
            broadcast_index(self.blocks, place.head, t.heads, axis=1),
            jnp.minimum(unsigned_divmod(place.row, MASK_BLOCK)[0], rows - 1),
        ]
        count = t.column_tile // MASK_BLOCK
        flags = [own[jnp.minimum(place.column_tile * count + i, columns - 1)] for i in range(count)]
        return jnp.concatenate([zeros(MASK_BLOCK, jnp.int32) + flag for flag in flags], axis=1) != 0

    def _visible_columns(self, place: Place) -> tuple[Limit, Limit]:
        """Each row's first and last visible column, counted from the tile's first. None is no limit."""
        low, high, rows, columns = (
            static
            if traced is None
            else traced[broadcast_index(traced, place.batch_index, self.tiling.batch)]
            for traced, static in zip(self.traced, self.static, strict=True)
        )
        row = row_numbers() + place.row
        origin = place.column_tile * self.tiling.column_tile
        first = None if low is None else row + (low - origin)
        if high is None and rows is None and columns is None:
            return first, None
        last = row + ((self.tiling.columns if high is None else high) - origin)
        if columns is not None:
            last = jnp.minimum(last, columns - 1 - origin)
        return first, last if rows is None else jnp.where(row < rows, last, -1)

    def _load_bits(self, place: Place) -> jax.Array:
        _, _, column_tiles, rows, _ = self.bits.shape
        words = self.bits.at[
            broadcast_index(self.bits, place.batch_index, self.tiling.batch),
            broadcast_index(self.bits, place.head, self.tiling.heads, axis=1),
            place.column_tile if column_tiles > 1 else 0,
            pl.ds(place.row if rows > ROWS else 0, ROWS),
        ]
        return plgpu.load(words, layout=MATRIX, optimized=False).astype(jnp.int32)


def _repeat_last(ids: jax.Array, size: int) -> jax.Array:
    return jnp.pad(ids, [(0, 0), (0, size - ids.shape[1])], mode="edge")


def _narrow(spans: Spans, some: jax.Array, every: jax.Array) -> Spans:
    """Given which `[b, n, row tile, column tile]` a further rule shows in part, and in whole."""
    if some.shape[3] == 1:
        some, every = some[..., 0], every[..., 0]
        return spans._replace(
            stop=jnp.where(some, spans.stop, 0), clear_stop=jnp.where(every, spans.clear_stop, 0)
        )
    count = some.shape[3]
    tile = jnp.arange(count)
    start, stop, clear_start, clear_stop = (jnp.asarray(x)[..., None] for x in spans)
    some = some & (start <= tile) & (tile < stop)
    every = every & (clear_start <= tile) & (tile < clear_stop)
    first_clear = jnp.where(every, tile, count).min(axis=-1)
    return Spans(
        start=jnp.where(some, tile, count).min(axis=-1),
        stop=jnp.where(some, tile + 1, 0).max(axis=-1),
        clear_start=first_clear,
        clear_stop=jnp.where(~every & (tile > first_clear[..., None]), tile, count).min(axis=-1),
    )

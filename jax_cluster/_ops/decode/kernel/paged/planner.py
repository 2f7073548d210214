"""The kernel that divides a call into work items by its real lengths. XLA would take six kernels for it.

Each sequence has its own blocks. They look at all sequences to find where its items begin, and then write those.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.tiling import Spans
from jax_cluster._ops.decode.kernel.paged.plan import Plan, fixed_parts, most_steps, most_tiles
from jax_cluster._ops.decode.kernel.paged.schedule import ITEM_WORDS, Item, Schedule
from jax_cluster._ops.decode.kernel.paged.sequences import Sequences
from jax_cluster._ops.decode.operands import Operands, Options
from jax_cluster._pipeline.paged import PageTable
from jax_cluster._pipeline.registers import PER_THREAD, read
from jax_cluster._pipeline.roles import BLOCK, launch
from jax_cluster._runtime.hardware import target_device
from jax_cluster.primitives import ptx
from jax_cluster.primitives.ptx import WARPGROUP_THREADS as LANES
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_SHORTEST_PART = 4  # In steps.
_STEPS_TO_MERGE_A_PART = 0.5
_BLOCKS_PER_SM = 8
_UNROLLED_VECTORS = 8  # Of a page table's row, so that their loads wait together.


def schedule(x: Operands, options: Options, plan: Plan, sequences: Sequences, table: PageTable) -> Schedule:
    sm_count, count, parts = target_device().sm_count, len(sequences.tokens), None
    if options.num_splits is None and most_steps(x, options, plan) >= 2 * _SHORTEST_PART:
        most_items, most_partials = most_tiles(x, plan) + sm_count, sm_count
    else:
        parts = fixed_parts(x, options, plan)
        most_items = most_tiles(x, plan) * parts
        most_partials = most_items if parts > 1 else 0
    head_tiles = x.query.shape[2] // plan.rows.heads
    most_of_one = pl.cdiv(x.query.shape[1], plan.rows.tokens) * head_tiles * (parts or 1)
    writers = min(pl.cdiv(most_of_one, LANES), pl.cdiv(_BLOCKS_PER_SM * sm_count, count))
    planner = _Planner(
        plan,
        head_tiles,
        parts,
        table.entries.shape[1],
        sm_count,
        writers,
        has_drafts=x.draft_mask is not None,
    )
    entries = jnp.pad(table.entries.ravel(), (0, max(0, LANES - table.entries.size)))
    fields, total = launch(
        planner.kernel,
        name="decode_plan",
        consumers=0,
        blocks=count * writers,
        results=[jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((most_items, ITEM_WORDS), (1,))],
        scratch=[],
        approximate_math=True,
        reduces_across_warps=True,
    )(sequences.stacked(), entries)
    return Schedule(fields, total, min(sm_count, most_items), most_partials)


@dataclasses.dataclass(frozen=True)
class _Planner:
    plan: Plan
    head_tiles: int
    fixed_parts: int | None
    table_width: int
    sm_count: int
    writers: int  # The blocks of a sequence.
    has_drafts: bool

    def kernel(self, sequences: Ref, page_table: Ref, fields: Ref, total: Ref) -> None:
        sequence, writer = unsigned_divmod(lax.axis_index(BLOCK), self.writers)
        own = Sequences.read(sequences, sequence)
        (own_tiles, own_steps), has_holes = self._size(own), self._has_holes(own, page_table, sequence)

        def work(index: jax.Array, tiles: jax.Array, steps: jax.Array) -> list[jax.Array]:
            return [tiles.astype(jnp.float32) * steps.astype(jnp.float32)]

        all_steps = None if self.fixed_parts else self._sums(sequences, work)[0]

        def counts(index: jax.Array, tiles: jax.Array, steps: jax.Array) -> list[jax.Array]:
            parts = self._parts(steps, all_steps)
            comes_before = (steps > own_steps) | ((steps == own_steps) & (index < sequence))
            return [
                jnp.where(index == sequence, parts, 0),
                jnp.where(comes_before, tiles * parts, 0),
                tiles * parts,
            ]

        parts, start, all_items = self._sums(sequences, counts)

        @pl.when(lax.axis_index(BLOCK) == 0)
        def _() -> None:
            total[0] = all_items

        @pl.loop(writer * LANES, own_tiles * parts, step=self.writers * LANES)
        def _(first: jax.Array) -> None:
            within = first + _lanes()
            items = self._items(own, sequence, within, parts, has_holes)
            rows = jnp.where(within < own_tiles * parts, start + within, -1)
            ptx.store_records(fields, rows, *(0 * within + y for y in jax.tree.leaves(items)))

    def _sums(self, sequences: Ref, terms: Callable[..., list[jax.Array]]) -> list[jax.Array]:
        """Over all sequences, of each of `terms(index, tiles, steps)`."""

        def of_vector(number: Index) -> list[jax.Array]:
            span = pl.ds(number * LANES, LANES)
            some = Sequences._make(read(sequences.at[i, span], PER_THREAD) for i in range(sequences.shape[0]))
            return terms(number * LANES + _lanes(), *self._size(some))

        add = lambda number, sums: jax.tree.map(jnp.add, sums, of_vector(number))
        return [y.sum() for y in lax.fori_loop(1, sequences.shape[1] // LANES, add, of_vector(0))]

    def _size(self, some: Sequences) -> tuple[jax.Array, jax.Array]:
        """The tiles of queries, and the most steps of one."""
        key_tile, tokens = self.plan.key_tile, self.plan.rows.tokens
        whole = _ceiling(some.high, key_tile) - _floor(some.low, key_tile)
        steps = jnp.minimum(whole, _floor(some.window, key_tile) + (pl.cdiv(tokens, key_tile) + 1))
        return self.head_tiles * _ceiling(some.tokens, tokens), jnp.where(some.tokens > 0, steps, 0)

    def _parts(self, steps: jax.Array, all_steps: jax.Array | None) -> jax.Array:
        """One for each whole share of a block in a tile's steps, so there are no more partial results than blocks."""
        if all_steps is None:
            return 0 * steps + (self.fixed_parts or 1)
        steps = steps.astype(jnp.float32)
        shares = steps * ((self.sm_count + 0.5) / jnp.maximum(all_steps, 1))  # The half outweighs rounding.
        worthwhile = jnp.minimum(steps * (1 / _SHORTEST_PART), jnp.sqrt(steps * (1 / _STEPS_TO_MERGE_A_PART)))
        return jnp.maximum(jnp.minimum(shares, worthwhile).astype(jnp.int32), 1)

    def _has_holes(self, own: Sequences, entries: Ref, sequence: jax.Array) -> jax.Array:
        """The table is flat, so that a vector may be longer than a row."""
        (pages, page_size, _), row = self.plan.paging, sequence * self.table_width
        first_page, stop_page = row + _floor(own.low, page_size), row + _ceiling(own.high, page_size)
        vectors = min(_UNROLLED_VECTORS, pl.cdiv(self.table_width, LANES))

        def count(turn: jax.Array, holes: jax.Array) -> jax.Array:
            for i in range(vectors):
                start = jnp.minimum(first_page + (turn * vectors + i) * LANES, entries.shape[0] - LANES)
                page, index = read(entries.at[pl.ds(start, LANES)], PER_THREAD), start + _lanes()
                is_hole = (index >= first_page) & (index < stop_page) & ((page < 0) | (page >= pages))
                holes += is_hole.astype(jnp.int32)
            return holes

        return (
            lax.fori_loop(0, _ceiling(stop_page - first_page, vectors * LANES), count, 0 * _lanes()).sum() > 0
        )

    def _items(
        self, own: Sequences, sequence: jax.Array, within: jax.Array, parts: jax.Array, has_holes: jax.Array
    ) -> Item:
        """Heads are innermost, so that blocks read the same pages at the same time. The longest tile comes first."""
        rows = self.plan.rows
        rest, head_tile = unsigned_divmod(within, self.head_tiles)
        tiles_after, part = unsigned_divmod(rest, parts)
        offset = (_ceiling(own.tokens, rows.tokens) - 1 - tiles_after) * rows.tokens
        tokens = jnp.minimum(own.tokens - offset, rows.tokens)
        spans = _part_of(self._spans(own, offset, tokens, has_holes), part, parts)
        # The main loop takes one step at least. With `high` at 0 it loads nothing and sees nothing.
        is_empty = spans.start >= spans.stop
        return Item(
            spans=Spans(*(jnp.where(is_empty, none, y) for none, y in zip((0, 1, 0, 0), spans, strict=True))),
            sequence=sequence,
            head=head_tile * rows.heads,
            token=own.start + offset,
            offset=offset,
            slot=own.first + offset,
            tokens=tokens,
            part=part,
            parts=parts,
            layer=own.layer,
            window=own.window,
            low=own.low,
            high=jnp.where(is_empty, 0, own.high),
            has_holes=jnp.where(has_holes, 1, 0),
        )

    def _spans(self, own: Sequences, offset: jax.Array, tokens: jax.Array, has_holes: jax.Array) -> Spans:
        """The key tiles of which some, and all, of a tile's tokens see some, and all, slots."""
        in_range = lambda slot: jnp.minimum(jnp.maximum(slot, 0), own.high)
        if self.has_drafts:  # A token may see any new one, and have the position of any.
            some_from, some_to = own.low, own.high
            all_from, all_to = own.window_start(own.first + (own.tokens - 1)), in_range(own.first)
        else:
            first, last = own.first + offset, own.first + (offset + tokens - 1)
            some_from, some_to = own.window_start(first), in_range(last + 1)
            all_from, all_to = own.window_start(last), in_range(first + 1)
        key_tile = self.plan.key_tile
        start = _floor(some_from, key_tile)
        return Spans(
            start=start,
            stop=jnp.where(some_from < some_to, _ceiling(some_to, key_tile), start),
            clear_start=_ceiling(all_from, key_tile),
            clear_stop=jnp.where(has_holes, 0, _floor(all_to, key_tile)),
        )


def _part_of(spans: Spans, part: jax.Array, parts: jax.Array) -> Spans:
    each, longer = unsigned_divmod(spans.stop - spans.start, parts)
    start, stop = (spans.start + i * each + jnp.minimum(i, longer) for i in (part, part + 1))
    return spans._replace(start=start, stop=stop)


def _lanes() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=PER_THREAD)


def _floor(x: jax.Array, n: int) -> jax.Array:
    return unsigned_divmod(x, n)[0]


def _ceiling(x: jax.Array, n: int) -> jax.Array:
    """Without overflow."""
    whole, rest = unsigned_divmod(x, n)
    return whole + jnp.minimum(rest, 1)

"""Divides a call into work items by its real lengths. XLA makes the table, and the kernel's blocks read it.

A work item is a tile of one sequence's queries and a part of the keys that they see. Sequences with the most keys come
first, so those that are split into parts do too, and an item's number is also the place of its partial result.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.attention.kernel.mask import Spans
from jax_cluster._ops.decode.kernel.paged.plan import Plan, fixed_parts, most_steps, most_tiles
from jax_cluster._ops.decode.kernel.paged.sequences import Sequences
from jax_cluster._ops.decode.operands import Operands, Options
from jax_cluster._pipeline.roles import BLOCK
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.hardware import target_device
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_SHORTEST_PART = 4  # In steps.
_STEPS_TO_MERGE_A_PART = 0.5


class Item(NamedTuple):
    """Arrays with an entry for each work item, or inside a kernel one item's scalars."""

    spans: Spans
    sequence: jax.Array
    head: jax.Array  # The first of its query heads.
    token: jax.Array  # The first, among all of the call's.
    offset: jax.Array  # That token's, among its sequence's new ones.
    slot: jax.Array  # That token's.
    tokens: jax.Array
    part: jax.Array
    parts: jax.Array
    # As in `Sequences`.
    layer: jax.Array
    window: jax.Array
    low: jax.Array
    high: jax.Array
    has_holes: jax.Array


class Work(NamedTuple):
    """Holds what each step needs. The rest would only take registers, so it is read where it is used."""

    number: jax.Array
    spans: Spans
    sequence: jax.Array
    head: jax.Array
    tokens: jax.Array
    read: Callable[[], Item]

    @property
    def steps(self) -> jax.Array:
        return self.spans.stop - self.spans.start


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Items are dealt back and forth in waves. Every other block takes its own from last to first, so that a mixed
    batch's prompts, bound by the tensor cores, run beside its single tokens, bound by memory (as in POD-Attention).
    """

    fields: Ref  # [item, field]
    starts: Ref  # Its last entry is the number of items. Slicing that out would cost a kernel.
    blocks: int = dataclasses.field(metadata={"static": True})
    most_partials: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> jax.Array:
        waves, rest = unsigned_divmod(self.starts[self.starts.shape[0] - 1], self.blocks)
        return waves + (self._place_in(waves) < rest).astype(jnp.int32)

    def __getitem__(self, work_index: Index) -> Work:
        wave = jnp.where(lax.axis_index(BLOCK) & 1 == 0, work_index, self.count - 1 - work_index)
        number = wave * self.blocks + self._place_in(wave)
        item = self.item(number)
        return Work(number, item.spans, item.sequence, item.head, item.tokens, lambda: self.item(number))

    def item(self, number: Index) -> Item:
        fields = [self.fields[number, i] for i in range(self.fields.shape[1])]
        return Item(Spans(*fields[:4]), *fields[4:])

    def _place_in(self, wave: jax.Array) -> jax.Array:
        block = lax.axis_index(BLOCK)
        return jnp.where(wave & 1 == 0, block, self.blocks - 1 - block)


def schedule(x: Operands, options: Options, plan: Plan, sequences: Sequences) -> Schedule:
    head_tiles, sm_count = x.query.shape[2] // plan.rows.heads, target_device().sm_count
    tiles = head_tiles * cdiv(sequences.tokens, plan.rows.tokens)
    steps = jnp.where(tiles > 0, _most_steps_of_a_tile(sequences, plan), 0)
    if options.num_splits is None and most_steps(x, options, plan) >= 2 * _SHORTEST_PART:
        parts, most_partials = _fair_parts(tiles, steps, sm_count), sm_count
        most_items = most_tiles(x, plan) + most_partials
    else:
        count = fixed_parts(x, options, plan)
        parts, most_items = jnp.full_like(tiles, count), most_tiles(x, plan) * count
        most_partials = most_items if count > 1 else 0

    starts = _longest_first(tiles * parts, steps)
    numbers = jnp.arange(most_items)
    place = numbers[:, None] - starts[:-1]
    sequence = jnp.where((place >= 0) & (place < tiles * parts), jnp.arange(len(steps)), 0).sum(axis=1)
    is_real = numbers < starts[-1]
    within = jnp.where(is_real, numbers - starts[sequence], 0)
    own = jax.tree.map(lambda y: y[sequence], sequences)
    item_parts = jnp.where(is_real, parts[sequence], 1)

    # Heads are innermost, so that blocks read the same pages at the same time. The longest tile comes first.
    rest, head_tile = unsigned_divmod(within, head_tiles)
    tiles_after, part = unsigned_divmod(rest, item_parts)
    offset = (cdiv(own.tokens, plan.rows.tokens) - 1 - tiles_after) * plan.rows.tokens
    tokens = jnp.minimum(own.tokens - offset, plan.rows.tokens)
    spans = _part_of(_spans(own, offset, tokens, plan, has_drafts=x.draft_mask is not None), part, item_parts)
    # The main loop takes one step at least. With `high` at 0 it loads nothing and sees nothing.
    is_empty = spans.start >= spans.stop
    spans = Spans(*(jnp.where(is_empty, none, y) for none, y in zip((0, 1, 0, 0), spans, strict=True)))
    items = Item(
        spans=spans,
        sequence=sequence,
        head=head_tile * plan.rows.heads,
        token=own.start + offset,
        offset=offset,
        slot=own.first + offset,
        tokens=tokens,
        part=part,
        parts=item_parts,
        layer=own.layer,
        window=own.window,
        low=own.low,
        high=jnp.where(is_empty, 0, own.high),
        has_holes=own.has_holes.astype(jnp.int32),
    )
    return Schedule(
        jnp.stack(jax.tree.leaves(items), axis=1), starts, min(sm_count, most_items), most_partials
    )


def _most_steps_of_a_tile(sequences: Sequences, plan: Plan) -> jax.Array:
    whole = cdiv(sequences.high, plan.key_tile) - sequences.low // plan.key_tile
    return jnp.minimum(whole, sequences.window // plan.key_tile + cdiv(plan.rows.tokens, plan.key_tile) + 1)


def _fair_parts(tiles: jax.Array, steps: jax.Array, blocks: int) -> jax.Array:
    """A part for each whole share of a block in a tile's steps, so there are no more partial results than blocks."""
    steps = steps.astype(jnp.float32)
    shares = steps * (blocks + 0.5) / jnp.maximum((tiles * steps).sum(), 1)  # The half outweighs rounding.
    worthwhile = jnp.minimum(steps / _SHORTEST_PART, jnp.sqrt(steps / _STEPS_TO_MERGE_A_PART))
    return jnp.maximum(jnp.minimum(shares, worthwhile).astype(jnp.int32), 1)


def _longest_first(sizes: jax.Array, steps: jax.Array) -> jax.Array:
    """The number of each sequence's first item, and then of all. Sorting would take more kernels."""
    own_steps, index = jnp.append(steps, -1)[:, None], jnp.arange(len(steps) + 1)
    comes_before = (steps > own_steps) | ((steps == own_steps) & (index[:-1] < index[:, None]))
    return jnp.where(comes_before, sizes, 0).sum(axis=1)


def _spans(own: Sequences, offset: jax.Array, tokens: jax.Array, plan: Plan, *, has_drafts: bool) -> Spans:
    """The key tiles of which some, and all, of a tile's tokens see some, and all, slots."""
    if has_drafts:  # A token may see any new one, and have the position of any.
        some_from, some_to = own.low, own.high
        all_from, all_to = own.window_start(own.first + (own.tokens - 1)), own.first.clip(0, own.high)
    else:
        first, last = own.first + offset, own.first + (offset + tokens - 1)
        some_from, some_to = own.window_start(first), (last + 1).clip(0, own.high)
        all_from, all_to = own.window_start(last), (first + 1).clip(0, own.high)
    start = some_from // plan.key_tile
    return Spans(
        start=start,
        stop=jnp.where(some_from < some_to, cdiv(some_to, plan.key_tile), start),
        clear_start=cdiv(all_from, plan.key_tile),
        clear_stop=jnp.where(own.has_holes, 0, all_to // plan.key_tile),
    )


def _part_of(spans: Spans, part: jax.Array, parts: jax.Array) -> Spans:
    each, longer = unsigned_divmod(spans.stop - spans.start, parts)
    start, stop = (spans.start + i * each + jnp.minimum(i, longer) for i in (part, part + 1))
    return spans._replace(start=start, stop=stop)

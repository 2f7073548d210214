"""The table of work items, which `planner.py` makes, and how the kernel's blocks share them.

A work item is a tile of one sequence's queries and a part of the keys that they see. Sequences with the most keys come
first, so those that are split into parts do too, and an item's number is also the place of its partial result.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.attention.kernel.tiling import Spans
from jax_cluster._pipeline.roles import BLOCK
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_PHASES = 8  # Heads come in such numbers, so blocks that read the same keys stay in step.


class Item(NamedTuple):
    """One work item's scalars, or in the planner vectors of several."""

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
    has_holes: jax.Array  # Whether a slot in `[low, high)` is on a page outside the pool.


_FIELDS = len(Spans._fields) + len(Item._fields) - 1
ITEM_WORDS = _FIELDS + -_FIELDS % 4  # So that they are stored 16 bytes at a time.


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
    """Items are dealt back and forth in waves. Blocks begin at different waves, so that a mixed batch's prompts,
    bound by the tensor cores, run beside its single tokens, bound by memory (as in POD-Attention).
    """

    fields: Ref  # [item, field]
    total: Ref  # [1]: the number of items. The rows after them hold anything.
    blocks: int = dataclasses.field(metadata={"static": True})
    most_partials: int = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> jax.Array:
        waves, rest = unsigned_divmod(self.total[0], self.blocks)
        return waves + (self._place_in(waves) < rest).astype(jnp.int32)

    def __getitem__(self, work_index: Index) -> Work:
        count, (_, phase) = self.count, unsigned_divmod(lax.axis_index(BLOCK), _PHASES)
        wave = work_index + unsigned_divmod(phase * count, _PHASES)[0]
        wave = jnp.where(wave < count, wave, wave - count)
        number = wave * self.blocks + self._place_in(wave)
        item = self.item(number)
        return Work(number, item.spans, item.sequence, item.head, item.tokens, lambda: self.item(number))

    def item(self, number: Index) -> Item:
        fields = [self.fields[number, i] for i in range(_FIELDS)]
        return Item(Spans(*fields[:4]), *fields[4:])

    def _place_in(self, wave: jax.Array) -> jax.Array:
        block = lax.axis_index(BLOCK)
        return jnp.where(wave & 1 == 0, block, self.blocks - 1 - block)

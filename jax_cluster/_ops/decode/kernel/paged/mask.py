"""Which of a work item's rows sees which slot, and the clearing of slots that none may see."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.tile_rules import TileRules, hidden_unless, pack_bits
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.schedule import Item, Work
from jax_cluster._ops.decode.kernel.paged.sequences import Sequences, window_start
from jax_cluster._ops.decode.new_tokens import NewTokens
from jax_cluster._ops.decode.operands import Operands
from jax_cluster._pipeline.paged import NO_PAGE, PageTable
from jax_cluster._pipeline.registers import (
    MATRIX,
    PANEL,
    PER_ROW,
    ROWS,
    STRIP,
    across,
    down,
    read,
    row_numbers,
)
from jax_cluster._runtime.arguments import INT32_MAX
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Drafts(NamedTuple):
    """A draft mask, with the window, written out for the key tiles that may hold new tokens."""

    first_tile: Ref  # [sequence]
    bits: Ref  # [sequence, key tile, row, 8], from `pack_bits`
    is_seen: Ref  # [sequence, slot in those tiles]
    positions: Ref  # [sequence, row]

    @classmethod
    def of(cls, x: Operands, plan: Plan, sequences: Sequences) -> "Drafts":
        new, tokens, rows = NewTokens(x), x.query.shape[1], plan.rows
        first_tile = sequences.first.clip(0, sequences.high) // plan.key_tile
        slots = jnp.arange((pl.cdiv(tokens, plan.key_tile) + 1) * plan.key_tile)
        visible = new.see(first_tile[:, None] * plan.key_tile + slots)
        block_starts = np.arange(pl.cdiv(tokens, rows.tokens) * rows.blocks) * rows.block_tokens
        row_tokens = np.minimum(block_starts[:, None] + rows.in_block()[0], tokens - 1).ravel()
        bits = pack_bits(visible[:, None, row_tokens], plan.key_tile)[:, 0]
        return cls(first_tile, bits, visible.any(axis=1).astype(jnp.int32), new.positions[:, row_tokens])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Holds arrays outside a kernel, and refs to them inside it. `tile` counts a sequence's key tiles."""

    plan: Plan = dataclasses.field(metadata={"static": True})
    has_window: bool = dataclasses.field(metadata={"static": True})
    table: PageTable
    drafts: Drafts | None

    def apply(self, scores: jax.Array, work: Work, block: Index, tile: Index) -> jax.Array:
        """-inf for what a block of rows does not see. A wholly visible tile pays for one branch."""

        def hide(scores: jax.Array) -> jax.Array:
            item = work.read()
            if self.drafts is None:
                scores = hidden_unless(self._causal_rules(item, block, tile), scores)
            else:
                scores = hidden_unless(self._draft_rules(self.drafts, item, block, tile), scores)
            hide_holes = lambda x: hidden_unless([self._is_on_a_page(item, tile)], x)
            return lax.cond(item.has_holes != 0, hide_holes, lambda x: x, scores)

        return lax.cond(_is_clear(work, tile), lambda x: x, hide, scores)

    def _causal_rules(self, item: Item, block: Index, tile: Index) -> list[jax.Array]:
        slot = item.slot + self.plan.rows.in_registers(block)[0]
        return self._between(window_start(slot, item.window), slot, item, tile)

    def _draft_rules(self, drafts: Drafts, item: Item, block: Index, tile: Index) -> list[jax.Array]:
        """The bits decide in the tiles that have them, and the window in earlier ones."""
        rows = pl.ds((unsigned_divmod(item.offset, self.plan.rows.block_tokens)[0] + block) * ROWS, ROWS)
        draft_tile = tile - drafts.first_tile[item.sequence]
        words = read(drafts.bits.at[item.sequence, jnp.maximum(draft_tile, 0), rows], MATRIX)
        by_bits = TileRules(self.plan.key_tile).of_bits(
            words.astype(jnp.int32) | jnp.where(draft_tile < 0, -1, 0)
        )
        position = read(drafts.positions.at[item.sequence, rows], PER_ROW)
        first = window_start(position, jnp.where(draft_tile < 0, item.window, INT32_MAX))
        return [*self._between(first, jnp.maximum(position, item.high), item, tile), by_bits]

    def _between(self, first: jax.Array, last: jax.Array, item: Item, tile: Index) -> list[jax.Array]:
        """From each row's first and last slot. No row sees past the sequence's end."""
        origin = tile * self.plan.key_tile
        last = jnp.maximum(jnp.minimum(last, item.high - 1), -1)
        return TileRules(self.plan.key_tile).between(
            first - origin if self.has_window else None, last - origin
        )

    def _is_on_a_page(self, item: Item, tile: Index) -> jax.Array:
        key_tile, run = self.plan.key_tile, self.plan.paging.run
        pages = self.table.pages_of(item.sequence, tile * key_tile, key_tile, item.low, item.high)
        bits = sum(jnp.where(page == NO_PAGE, 0, 1 << i) for i, page in enumerate(pages))
        return down(1 << lax.div(TileRules(key_tile).column & -STRIP, jnp.int32(run))) & bits != 0

    def has_unseen_slots(self, work: Work, tile: Index) -> jax.Array:
        """Whether the tile may hold a slot that no token of the sequence sees."""

        def look() -> jax.Array:
            item, origin = work.read(), tile * self.plan.key_tile
            overhangs = (origin < item.low) | (origin + self.plan.key_tile > item.high)
            if self.drafts is None:
                return overhangs
            return overhangs | (tile >= self.drafts.first_tile[item.sequence])

        return lax.cond(_is_clear(work, tile), lambda: jnp.bool_(False), look)

    def clear_unseen_slots(self, piece: Ref, work: Work, tile: Index, block: Index) -> None:
        """In a `[64, 64]` piece of a value tile. They may hold NaN, which a weight of zero would not cancel."""
        item = work.read()
        origin = tile * self.plan.key_tile + block * ROWS
        slot = across(row_numbers(), PANEL) + origin
        is_seen = (slot >= item.low) & (slot < item.high)
        if self.drafts is not None:
            offset = origin - self.drafts.first_tile[item.sequence] * self.plan.key_tile
            flags = read(self.drafts.is_seen.at[item.sequence, pl.ds(jnp.maximum(offset, 0), ROWS)], PER_ROW)
            is_seen &= across(flags | jnp.where(offset < 0, 1, 0), PANEL) != 0
        piece[...] = jnp.where(is_seen, plgpu.load(piece, layout=MATRIX), 0)


def _is_clear(work: Work, tile: Index) -> jax.Array:
    return (work.spans.clear_start <= tile) & (tile < work.spans.clear_stop)

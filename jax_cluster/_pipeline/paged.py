"""Tiles of a paged cache, with a copy for each run of slots that lies in one page."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._pipeline.streams import Corner, Stream, window
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

NO_PAGE = -1


class Paging(NamedTuple):
    pages: int
    page_size: int
    run: int  # So many slots, from a multiple of it on, lie in one page. A sequence's only page may end within them.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PageTable:
    entries: Ref  # [sequence, page]
    paging: Paging = dataclasses.field(metadata={"static": True})

    def _page_of(self, sequence: Index, slot: Index) -> jax.Array:
        """`NO_PAGE` for an entry outside the pool. Past the table's end its last entry repeats."""
        index = jnp.minimum(unsigned_divmod(slot, self.paging.page_size)[0], self.entries.shape[1] - 1)
        page = self.entries[sequence, index]
        return jnp.where((page >= 0) & (page < self.paging.pages), page, NO_PAGE)

    def pages_of(
        self, sequence: Index, first_slot: Index, slots: int, low: Index, high: Index
    ) -> list[jax.Array]:
        """The page of each run in a tile, or `NO_PAGE` where the run has no slot in `[low, high)`."""
        starts = [first_slot + offset for offset in range(0, slots, self.paging.run)]
        return [
            jnp.where(
                (start < high) & (start + self.paging.run > low), self._page_of(sequence, start), NO_PAGE
            )
            for start in starts
        ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedStream(Stream):
    """One head of a `[layer, page, ...]` pool. `axes` are those of its slots and columns. No box spans two runs.

    A corner is `(layer, head, first slot, *pages)`, so the pages are looked up before the wait for a free stage.
    """

    paging: Paging = dataclasses.field(metadata={"static": True})

    def source(self, corner: Corner, number: int) -> Ref:
        (layer, head, first_slot, *pages), box = corner, self.format.boxes[number]
        _, page_size, run = self.paging
        index, row = divmod(box.start[0], run)
        run_start = 0 if run == page_size else unsigned_divmod(first_slot + index * run, page_size)[1]
        # Past a page's end, TMA reads nothing and fills in zeros.
        slot = jnp.where(pages[index] == NO_PAGE, page_size, run_start)
        in_page = (slot, head) if self.axes[0] == 2 else (head, slot)
        in_pool = layer, jnp.maximum(pages[index], 0), *in_page, 0
        return window(self.array, in_pool, self.axes, box._replace(start=(row, box.start[1])))

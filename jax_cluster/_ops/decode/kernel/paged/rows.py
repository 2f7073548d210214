"""A work item's rows: some tokens of one sequence, each with several heads that share a key head."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._pipeline.formats import Box, Panels
from jax_cluster._pipeline.registers import PANEL, ROWS, row_numbers
from jax_cluster._pipeline.streams import Corner, Stream, window
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

_NO_TOKEN = 2 * ROWS


@dataclasses.dataclass(frozen=True)
class QueryRows:
    """Each block of 64 rows has as many whole tokens as fit. A copy moves one head's tokens or one token's heads, so
    the rows go by whichever is fewer, and eight copies are always enough.
    """

    heads: int
    blocks: int

    @property
    def count(self) -> int:
        return self.blocks * ROWS

    @property
    def block_tokens(self) -> int:
        return ROWS // self.heads

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_tokens

    @property
    def goes_by_head(self) -> bool:
        return self.heads <= self.block_tokens

    def in_block(self) -> tuple[np.ndarray, np.ndarray]:
        """The token and the head of each of a block's rows. Rows that are left over repeat others."""
        row = np.arange(ROWS) % (self.block_tokens * self.heads)
        return np.divmod(row, self.block_tokens)[::-1] if self.goes_by_head else np.divmod(row, self.heads)

    def in_registers(self, block: Index) -> tuple[jax.Array, jax.Array]:
        """Likewise in a kernel. Tokens count from the work item's first, and rows left over lie past its last."""
        row, inner = row_numbers(), self.block_tokens if self.goes_by_head else self.heads
        major = lax.div(row, jnp.int32(inner))
        token, head = (row - major * inner, major)[:: 1 if self.goes_by_head else -1]
        is_used = row < self.block_tokens * self.heads
        return jnp.where(is_used, token + block * self.block_tokens, _NO_TOKEN), head


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryPanels(Panels):
    """A box starts at a token, a head and a column. It may begin at any row: see `staging.first_rows`."""

    order: QueryRows

    @property
    def boxes(self) -> list[Box]:
        tokens, heads = self.order.block_tokens, self.order.heads
        corners, height = [(token, 0) for token in range(tokens)], heads
        if self.order.goes_by_head:
            corners, height = [(0, head) for head in range(heads)], tokens
        return [
            Box(
                (block, panel, pl.ds(i * height, height)),
                (block * tokens + token, head, panel * PANEL),
                (height, PANEL),
            )
            for block, panel, (i, (token, head)) in itertools.product(
                range(self.order.blocks), range(self.columns // PANEL), enumerate(corners)
            )
        ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryStream(Stream):
    """Of a `[token, head, dim]` array."""

    @classmethod
    def of(cls, query: jax.Array, rows: QueryRows, width: int) -> "QueryStream":
        panels = QueryPanels(rows.count, width, query.dtype, block_rows=ROWS, order=rows)
        return cls(lax.collapse(query, 0, 2), panels, axes=(0 if rows.goes_by_head else 1, 2))

    def source(self, corner: Corner, number: int) -> Ref:
        box = self.format.boxes[number]
        start = [first + offset for first, offset in zip(corner, box.start, strict=True)]
        return window(self.array, start, self.axes, box._replace(start=(0, 0)))

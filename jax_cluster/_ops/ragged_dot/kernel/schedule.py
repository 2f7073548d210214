"""The tiles that cover ragged rows. Each group's tiles begin at its first row, so none has two groups' weights.

An example's rows fall into spans: the rows before its first group, each group, and the rows after its last.
"""

import enum

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import ALONG_N, Work, rank
from jax_cluster._ops.ragged_dot.groups import Groups, running_sums
from jax_cluster._pipeline.roles import BLOCK
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.schedule import banded_position
from jax_cluster.primitives.smem import Ref


class Before(enum.IntEnum):
    """What the table counts before each span."""

    ROWS = 0
    GROUP_TILE_ROWS = 1
    BLANK_TILE_ROWS = 2  # Those of the rows in no group.


def span_table(groups: Groups, rows: int, plan: Plan) -> jax.Array:
    """`[Before, batch * spans + 1]`. As one array it takes XLA one kernel."""
    starts, ends = groups
    sizes = jnp.concatenate([starts[:, :1], ends - starts, rows - ends[:, -1:]], axis=1)
    span, tile_rows = jnp.arange(sizes.shape[1]), _tile_rows(sizes, plan)
    is_group = (span > 0) & (span <= groups.number)
    counts = jnp.stack([sizes, jnp.where(is_group, tile_rows, 0), jnp.where(is_group, 0, tile_rows)])
    return running_sums(counts.reshape(len(Before), -1))


class SpanSchedule:
    """Deals the groups' tiles, or the blank ones, to the blocks in turn. A block may get none.

    An empty span has no tiles. A group's tiles are consecutive, so its weights come from memory once.
    """

    def __init__(self, plan: Plan, table: Ref, tile_rows: Before, batch: int, rows: int) -> None:
        self._plan, self._table, self._tile_rows = plan, table, int(tile_rows)
        self._batch, self._rows, self._spans = batch, rows, table.shape[1] - 1
        self._block = lax.axis_index(BLOCK)
        tiles = table[self._tile_rows, self._spans] * plan.tile_columns
        self.count, _ = unsigned_divmod(tiles - self._block + plan.workers - 1, plan.workers)

    def __getitem__(self, work_index: Index) -> Work:
        plan, number = self._plan, self._block + work_index * self._plan.workers
        span = self._span_of(unsigned_divmod(number, plan.tile_columns)[0])
        example, own_span = (
            unsigned_divmod(span, self._spans // self._batch) if self._batch > 1 else (0, span)
        )
        # Over many examples the count of rows may wrap, and then the product wraps alike.
        start, end = (self._table[int(Before.ROWS), span + i] - example * self._rows for i in (0, 1))
        number -= self._table[self._tile_rows, span] * plan.tile_columns
        row, column = banded_position(number, _tile_rows(end - start, plan), plan.tile_columns, plan.band)
        column = (column * plan.config.cluster_n + rank(plan, ALONG_N)) * plan.tile_n
        column = column if plan.problem.disjoint_tiles else lax.min(column, plan.last_column)
        return Work((example, own_span - 1), 0, start + row * plan.tile_m, 0, column, end)

    def _span_of(self, tile_row: jax.Array) -> jax.Array:
        """A binary search for the last span that begins at or before this row of tiles."""
        span = jnp.int32(0)
        for bit in reversed(range((self._spans - 1).bit_length())):
            later = jnp.minimum(span + (1 << bit), self._spans)
            span = jnp.where(self._table[self._tile_rows, later] <= tile_row, later, span)
        return span


def _tile_rows(rows: jax.Array, plan: Plan) -> jax.Array:
    return unsigned_divmod(rows + (plan.tile_m - 1), plan.tile_m)[0]

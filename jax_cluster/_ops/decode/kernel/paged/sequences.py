"""A call's sequences in one form, whether or not its batch is packed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.new_tokens import NewTokens
from jax_cluster._ops.decode.operands import Operands
from jax_cluster._ops.decode.packed import Packing
from jax_cluster._pipeline.paged import PageTable
from jax_cluster._runtime.arguments import INT32_MAX
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives.ptx import WARPGROUP_THREADS
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class Sequences(NamedTuple):
    """An entry for each. Whatever the caller's arrays hold, these are in range."""

    start: jax.Array  # Its first new token, among all of the call's.
    tokens: jax.Array  # How many are new.
    first: jax.Array  # The first one's slot. It may be negative, or past the capacity.
    layer: jax.Array
    window: jax.Array
    # No token sees a slot outside `[low, high)`.
    low: jax.Array
    high: jax.Array

    def stacked(self) -> jax.Array:
        """`[field, sequence]`, for a kernel to read in whole vectors. The sequences that are added have no tokens."""
        return jnp.pad(jnp.stack(self), ((0, 0), (0, -len(self.tokens) % WARPGROUP_THREADS)))

    @classmethod
    def read(cls, stacked: Ref, sequence: Index) -> "Sequences":
        return cls._make(stacked[field, sequence] for field in range(len(cls._fields)))

    def window_start(self, position: jax.Array) -> jax.Array:
        return window_start(position, self.window)


def window_start(position: jax.Array, window: jax.Array) -> jax.Array:
    """The first slot in a token's window, without overflow."""
    return jnp.maximum(jnp.maximum(position, 0) - window, 0)


def sequences_of(x: Operands, plan: Plan) -> tuple[Sequences, PageTable]:
    batch, tokens = x.query.shape[:2]
    if x.query_starts is None:
        new = NewTokens(x)
        start, count, first = tokens * jnp.arange(batch), new.count[:, 0], new.first[:, 0]
        own_pages = np.arange(batch, dtype=np.int32)[:, None]
        table = jnp.asarray(own_pages) if x.page_table is None else per_example(x.page_table, batch)
    else:
        packing = Packing(x)
        start, count, table = packing.starts, packing.counts, packing.page_table
        first = packing.lengths - count

    each = lambda y, default: jnp.full_like(count, default) if y is None else per_example(y, len(count))
    layer, window = each(x.layer, 0), each(x.window, INT32_MAX)
    sees_any = (layer >= 0) & (layer < len(x.k)) & (window >= 0)
    layer, window = layer.clip(0, len(x.k) - 1), jnp.maximum(window, 0)
    high = jnp.where(sees_any, jnp.minimum(first + count, plan.paging.page_size * table.shape[1]), 0)
    low = window_start(first, window)
    if x.draft_mask is not None:
        lowest_position = new.positions.min(axis=1, where=new.present, initial=INT32_MAX)
        low = jnp.minimum(window_start(lowest_position, window), jnp.maximum(first, 0))
    low = jnp.minimum(low, high)
    return Sequences(start, count, first, layer, window, low, high), PageTable(table, plan.paging)

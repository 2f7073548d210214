"""Tiles of tokens, and the small sums over them."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_cluster._pipeline.formats import Panels
from jax_cluster._pipeline.registers import PANEL, STRIP, across, row_numbers, split_columns
from jax_cluster._pipeline.streams import ClearedStream, Stream, broadcast_index
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def pad_to(x: jax.Array, axis: int, multiple: int, value: float = 0) -> jax.Array:
    widths = [(0, -size % multiple if i == axis % x.ndim else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def strip_sum(x: jax.Array) -> jax.Array:
    """The part of a row sum that needs no traffic between threads."""
    first, *others = split_columns(x, STRIP)
    return sum(others, first)


def zero_past_length(
    rows: jax.Array, lengths: Ref | None, batch_index: Index, batch: int, first_row: Index
) -> jax.Array:
    """64 rows of a sequence, with zeros for those from its length on."""
    if lengths is None:
        return rows
    row = row_numbers() + first_row
    left = lengths[broadcast_index(lengths, batch_index, batch)] - row
    return jnp.where(across(left, rows.shape[1]) > 0, rows, 0.0)


def token_stream(
    array: jax.Array,
    lengths: jax.Array | None,
    rows: int,
    batch: int,
    *,
    width: int | None = None,
    block_rows: int | None = None,
    multicast: str | None = None,
) -> Stream:
    """Tiles of a `[batch, token, head, dim]` array, read as if it held zeros past `lengths`."""
    tile = Panels(
        rows, width or round_up(array.shape[3], PANEL), array.dtype, block_rows, is_one_operand=True
    )
    dense = Stream(array, tile, axes=(1, 3), batch_shape=(batch,), multicast=multicast)
    return dense if lengths is None else ClearedStream(**vars(dense), lengths=lengths)

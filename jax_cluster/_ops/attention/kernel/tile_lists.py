"""The tiles that a `mask_mod` or a `block_mask` shows, found without a look at single logits.

The function runs on intervals: each operand's least and largest value in a tile. That is exact for most masks whose
operands are sorted, and otherwise errs towards visiting and masking a tile.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cluster._ops.attention.kernel.tiling import Place, Spans, Tiling
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._ops.attention.operands import MASK_BLOCK
from jax_cluster._ops.matmul.elementwise import Constant, Operation, applied
from jax_cluster._pipeline.streams import broadcast_index
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_ENDS = {jnp.dtype(jnp.bool_): (False, True), jnp.dtype(jnp.int32): (-(2**31), 2**31 - 1)}
_SAFE_INTEGER = 2.0**30  # A result that float32 puts below this has not overflowed.


class Interval(NamedTuple):
    """For booleans, whether all and whether any are true. Floats that may be anything, or NaN, have NaN."""

    low: jax.Array
    high: jax.Array


def of_mask_mod(mod: Mod, operands: Sequence[jax.Array], tiling: Tiling) -> Interval:
    """`[b, n, row tile, column tile]`"""
    assert mod.program is not None
    return mod.program.evaluate([_range_of(tiling.by_tile(x)) for x in operands], _of_constant, _of_operation)


def of_blocks(blocks: jax.Array, tiling: Tiling) -> Interval:
    return _range_of(tiling.by_tile(blocks, MASK_BLOCK))


def _range_of(by_tile: jax.Array) -> Interval:
    """As one reduction, for which XLA launches one kernel."""
    lowest, highest = np.array(_ENDS.get(by_tile.dtype, (-np.inf, np.inf)), by_tile.dtype)
    widen = lambda x, y: Interval(jnp.minimum(x.low, y.low), jnp.maximum(x.high, y.high))
    return lax.reduce(Interval(by_tile, by_tile), Interval(highest, lowest), widen, (3, 5))


def _of_constant(constant: Constant) -> Interval:
    return Interval(*[jnp.full((1, 1, 1, 1), constant.value, constant.dtype)] * 2)


def _of_operation(operation: Operation, *inputs: Interval) -> Interval:
    inputs = jax.tree.map(
        lambda x: jnp.broadcast_to(x, jnp.broadcast_shapes(*(y.low.shape for y in inputs))), inputs
    )
    name, (first, *_) = operation.primitive, inputs
    at_lows = applied(operation, *(x.low for x in inputs))
    are_integers = all(x.low.dtype == jnp.int32 for x in inputs)
    are_booleans = all(x.low.dtype == jnp.bool_ for x in inputs)
    if name in ("lt", "le", "gt", "ge", "eq", "ne"):
        return _compared(name, *inputs)
    if name == "select_n" and at_lows.dtype in (jnp.int32, jnp.bool_):
        which, no, yes = inputs
        either = Interval(jnp.minimum(no.low, yes.low), jnp.maximum(no.high, yes.high))
        pick = lambda if_all, if_some, if_none: jnp.where(
            which.low, if_all, jnp.where(which.high, if_some, if_none)
        )
        return jax.tree.map(pick, yes, either, no)
    if name == "abs" and are_integers:
        sizes = _at_corners(operation, inputs, may_overflow=True)
        return sizes._replace(
            low=jnp.where((first.low < 0) & (first.high > 0), jnp.minimum(sizes.low, 0), sizes.low)
        )
    if name in ("add", "sub", "mul", "neg") and are_integers:
        return _at_corners(operation, inputs, may_overflow=True)
    is_division = name == "div" and isinstance(divisor := operation.inputs[1], Constant) and divisor.value > 0
    is_widening = name == "convert_element_type" and (are_booleans or first.low.dtype == at_lows.dtype)
    if (
        are_booleans
        or is_widening
        or (are_integers and (is_division or name in ("min", "max", "sign", "clamp")))
    ):
        return _at_corners(operation, inputs)
    return _anything(at_lows)


def _at_corners(operation: Operation, inputs: Sequence[Interval], may_overflow: bool = False) -> Interval:
    """For an operation that is monotonic in each input while the others are fixed."""
    corners = list(itertools.product(*inputs))
    results = [applied(operation, *corner) for corner in corners]
    found = Interval(functools.reduce(jnp.minimum, results), functools.reduce(jnp.maximum, results))
    if not may_overflow:
        return found
    sizes = (jnp.abs(applied(operation, *(x.astype(jnp.float32) for x in corner))) for corner in corners)
    is_safe = functools.reduce(jnp.maximum, sizes) < _SAFE_INTEGER
    return jax.tree.map(functools.partial(jnp.where, is_safe), found, _anything(found.low))


def _compared(name: str, x: Interval, y: Interval) -> Interval:
    """With NaN every test here is false, which leaves both answers open."""
    x, y = (y, x) if name in ("gt", "ge") else (x, y)
    if name in ("lt", "gt"):
        return Interval(x.high < y.low, ~(x.low >= y.high))
    if name in ("le", "ge"):
        return Interval(x.high <= y.low, ~(x.low > y.high))
    all_equal, none_equal = (x.low == y.high) & (x.high == y.low), (x.high < y.low) | (y.high < x.low)
    return Interval(all_equal, ~none_equal) if name == "eq" else Interval(none_equal, ~all_equal)


def _anything(like: jax.Array) -> Interval:
    return Interval(*(jnp.full_like(like, end) for end in _ENDS.get(like.dtype, (jnp.nan, jnp.nan))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileLists:
    """For each tile of rows, the column tiles to visit."""

    tiling: Tiling = dataclasses.field(metadata={"static": True})
    tiles: Ref  # [b, group of heads, row tile, place]: twice the column tile, plus 1 if it is wholly visible.

    @classmethod
    def of(cls, shown: Interval, groups: int, tiling: Tiling) -> tuple["TileLists", Spans]:
        """The heads of a group share a work item. No span is empty."""
        by_group = lambda x: x.reshape(len(x), min(groups, x.shape[1]), -1, *x.shape[2:])
        every, some = by_group(shown.low).all(axis=2), by_group(shown.high).any(axis=2)
        stop = jnp.maximum(some.sum(axis=3, dtype=jnp.int32), 1)
        tile = jnp.arange(tiling.column_tiles)[None, None, None]
        due = tile % _period(stop, tiling.column_tiles)[..., None] if tiling.keys_are_rows else tile
        _, tiles = lax.sort(
            (jnp.where(some, due, tiling.column_tiles), 2 * tile + (every & some)), num_keys=1
        )
        return cls(tiling, tiles), Spans(0 * stop, stop, 0 * stop, 0 * stop)

    def resolved(self, place: Place, work_row: Index) -> Place:
        """From a place whose `column_tile` is still a place in the list."""
        tiling = self.tiling
        tile = self.tiles[
            broadcast_index(self.tiles, place.batch_index, tiling.batch),
            broadcast_index(self.tiles, place.head, tiling.heads, axis=1),
            unsigned_divmod(work_row - int(tiling.first_rows[0]), tiling.row_tile)[0],
            jnp.minimum(place.column_tile, tiling.column_tiles - 1),
        ]
        return place._replace(column_tile=tile >> 1, listed=place.column_tile, is_clear=tile & 1 == 1)


def _period(lengths: jax.Array, column_tiles: int) -> jax.Array:
    """Neighbours with short lists of one length are a band. They go round it in step: see `KeyBlock.place`."""
    is_band = (lengths == jnp.roll(lengths, 1, axis=2)) | (lengths == jnp.roll(lengths, -1, axis=2))
    return jnp.where(is_band & (2 * lengths <= column_tiles), lengths, column_tiles)

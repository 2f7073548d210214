"""The parts of which a kernel builds its mask. A rule is a boolean tile of 64 rows, and is true where visible."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.registers import PER_COLUMN, ROWS, STRIP, across, down


class TileRules:
    """A column is its strip's start, a constant for each register, plus a place in the strip, which goes into the
    bounds. Whole column numbers would be hoisted out of the loop, one register each, and spill.
    """

    def __init__(self, columns: int) -> None:
        self.column = plgpu.broadcasted_iota(jnp.int32, (columns,), 0, layout=PER_COLUMN)
        self._in_strip = down(plgpu.broadcasted_iota(jnp.int32, (STRIP,), 0, layout=PER_COLUMN))

    def between(self, first: jax.Array | None, last: jax.Array | None) -> list[jax.Array]:
        """From each row's first and last visible column. None is no limit."""
        return [
            compare(down(self.column & -STRIP), self._every_strip(across(limit, STRIP) - self._in_strip))
            for compare, limit in ((operator.ge, first), (operator.le, last))
            if limit is not None
        ]

    def of_bits(self, words: jax.Array) -> jax.Array:
        """From `[64, 8]` int32 words of `pack_bits`."""
        return self._every_strip(words) & down(1 << (self.column >> 3)) != 0

    def _every_strip(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x] * (len(self.column) // STRIP), axis=1)


def hidden_unless(rules: list[jax.Array], logits: jax.Array) -> jax.Array:
    return jnp.where(functools.reduce(operator.and_, rules), logits, -jnp.inf)


def pack_bits(mask: jax.Array, column_tile: int) -> jax.Array:
    """`[b, n, row, column]` as `[b, n, column tile, row, 8]`. Bit k of word c is column 8k + c, as wgmma deals them.

    An axis of size 1 becomes one warpgroup's rows, or one tile's columns, which then serve all.
    """
    b, n, rows, columns = mask.shape
    mask = jnp.broadcast_to(mask, (b, n, rows, max(columns, column_tile)))
    strips = column_tile // STRIP
    bits = mask.reshape(b, n, rows, -1, strips, STRIP).astype(jnp.int32) << jnp.arange(strips)[:, None]
    words = bits.sum(axis=4).astype(jnp.int16 if strips <= 16 else jnp.int32).swapaxes(2, 3)
    return jnp.broadcast_to(words, (*words.shape[:3], max(rows, ROWS), STRIP))

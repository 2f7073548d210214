"""The operands of a `score_mod` or a `mask_mod`, a tile at a time. Rows are of several heads, so each is gathered."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._ops.attention.kernel.tiles import pad_to
from jax_cluster._ops.decode.operands import Operands
from jax_cluster._pipeline.registers import STRIP, across
from jax_cluster._runtime.transforms.signature import per_example
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class RowIndices(NamedTuple):
    """Along an operand's axes. The last two have an entry for each of 64 rows, and all are in range."""

    example: Index
    sequence: Index
    head: jax.Array
    token: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Field:
    """Holds an array outside a kernel, and a ref to it inside."""

    # Of the axes that its rows stand for.
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})  # Before it was widened.
    key_tile: int = dataclasses.field(metadata={"static": True})
    array: Ref

    @classmethod
    def of(cls, operand: jax.Array, x: Operands, key_tile: int) -> "Field":
        wide = jnp.float32 if jnp.issubdtype(operand.dtype, jnp.floating) else jnp.int32
        array = per_example(operand, len(x.query), keep_shared=True).astype(wide)
        array = array if array.shape[4] == 1 else pad_to(array, 4, key_tile)
        return cls(array.shape[:4], operand.dtype, key_tile, array.reshape(-1, array.shape[4]))

    def load(self, indices: RowIndices, tile: Index) -> jax.Array:
        rows = indices.token * 0
        for size, index in zip(self.sizes, indices, strict=True):
            rows = rows if size == 1 else rows * size + index
        if self.array.shape[1] == 1:
            strip = ptx.load_rows(self.array, across(rows, STRIP), 0, STRIP)
            stored = jnp.concatenate([strip] * (self.key_tile // STRIP), axis=1)
        else:
            stored = ptx.load_rows(self.array, across(rows, STRIP), tile * self.key_tile, self.key_tile)
        return stored != 0 if self.dtype == jnp.bool_ else stored.astype(self.dtype)

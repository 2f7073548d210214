"""The named axes of one launch."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster._runtime.types import Shape


class CacheAxis(enum.Enum):
    """The axes of a cache, which `vmap` and sharding treat unlike any axis that is named by a string."""

    # The pages of a pool that sequences share. `vmap` joins its pools along this axis instead of the batch.
    PAGE = enum.auto()
    # The tokens of a page. It marks a pool: too large to copy, and as a result updated rather than summed.
    SLOT = enum.auto()
    # A sequence's row of a page table. Its values are indices along `PAGE`, which `vmap` renumbers.
    PAGE_LIST = enum.auto()


# Among the strings, `vmap` extends "batch", and a mesh may divide those in `sharding._SPLITTABLE`.
Axis = str | CacheAxis
ArrayAxes = str | tuple[Axis, ...]  # A string has spaces between the names: "batch token head dim".
# The axes of the arrays in a named tuple, by field. A field that is itself a named tuple has a table of its own.
type AxesTable = Mapping[str, ArrayAxes | AxesTable]


def entry_at(table: AxesTable, fields: Iterable[str]) -> tuple[str, tuple[Axis, ...]]:
    """The name and the axes of the array that these nested fields reach. One entry may serve a whole pytree."""
    field, *inner = fields
    found = table[field]
    if isinstance(found, Mapping):
        return entry_at(found, inner)
    return field, tuple(found.split() if isinstance(found, str) else found)


class Array(NamedTuple):
    name: str
    axes: tuple[Axis, ...]
    shape: Shape
    dtype: np.dtype

    @property
    def is_pool(self) -> bool:
        return CacheAxis.SLOT in self.axes

    @property
    def has_pages(self) -> bool:
        return CacheAxis.PAGE in self.axes

    @property
    def is_page_table(self) -> bool:
        return CacheAxis.PAGE_LIST in self.axes

    def size(self, axis: Axis) -> int:
        """1 where the array lacks the axis, since that means the same as broadcasting along it."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1


@dataclasses.dataclass(frozen=True)
class Signature:
    """Axes of one name may differ in size. With n the largest, index i uses element `i // (n // size)`."""

    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    anchors: tuple[str, ...] = ()  # The arrays that keep their sharding, whichever others must move for it.
    # A device's part of these axes must be a multiple of so much.
    units: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.operands + self.results

    def size(self, axis: Axis) -> int:
        return max(array.size(axis) for array in self.arrays)


def per_example(x: jax.Array, batch: int, *, keep_shared: bool = False) -> jax.Array:
    """`x` repeated to the whole batch, as `Signature` assigns it. With `keep_shared`, a batch of 1 stays."""
    size = x.shape[0]
    if size == batch or (keep_shared and size == 1):
        return x
    return jnp.repeat(x, batch // size, axis=0)

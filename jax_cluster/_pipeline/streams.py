"""Where in global memory an operand's tiles come from.

A stream holds arrays outside a kernel, and refs to them inside it. A new kind of operand overrides `source`.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.formats import Box, Slots, TileFormat
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

_STATIC = {"static": True}
Corner = Sequence[Index]  # The index of a tile's first element, along each axis of its array.


def broadcast_index(ref: Ref, index: Index, count: int, axis: int = 0) -> Index:
    """The index along `axis` that serves element `index` of `count`. Equal runs of elements share one."""
    size = ref.shape[axis]
    return 0 if size == 1 else unsigned_divmod(index, count // size)[0]


def window(array: Ref, corner: Corner, axes: Sequence[int], box: Box) -> Ref:
    """A box of the tile that extends from `corner` along `axes`. It may overhang the array."""
    index: list[Index | pl.Slice] = list(corner)
    for axis, start, size in zip(axes, box.start, box.shape, strict=True):
        # The sum is traced even if both terms are known, since Pallas refuses a static slice that overhangs.
        index[axis] = pl.ds(jnp.int32(corner[axis]) + start, size)
    return array.at[*index]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """The tiles of a dense array, with zeros past its edges."""

    array: Ref
    format: TileFormat = dataclasses.field(metadata=_STATIC)
    _: dataclasses.KW_ONLY
    # Those of the array along which a tile extends.
    axes: tuple[int, ...] = dataclasses.field(default=(-2, -1), metadata=_STATIC)
    # The range of a corner's leading indices. The array may have fewer: see `broadcast_index`.
    batch_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    # A cluster axis along which all blocks load the same tiles, so that each can fetch a part for all.
    multicast: str | None = dataclasses.field(default=None, metadata=_STATIC)
    # If so, TMA could overtake the consumers' ordinary loads from a slot, and each load begins with a fence.
    is_read_by_threads: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def arrivals(self) -> int:
        """On a barrier, for each tile."""
        return len(self.format.boxes)

    def source(self, corner: Corner, number: int) -> Ref:
        """What goes into the format's box of this number."""
        return self._window(self.array, corner, number)

    def load(self, corner: Corner, slots: Slots, slot: Index, arrived: Ref) -> None:
        """Starts loading a tile. `arrived` is a `barrier_for` this stream, and perhaps others."""
        if self.is_read_by_threads:
            ptx.async_proxy_fence()
        for number, box in enumerate(self.format.boxes):
            source, destination = self.source(corner, number), self.format.place_of(box, slots, slot)
            plgpu.copy_gmem_to_smem(source, destination, arrived, collective_axes=self.multicast)

    def prefetch(self, corner: Corner) -> None:
        """Pulls a tile into L2."""
        for number in range(len(self.format.boxes)):
            plgpu.async_prefetch(self.source(corner, number))

    def _window(self, array: Ref, corner: Corner, number: int) -> Ref:
        batch = [broadcast_index(array, corner[i], count, i) for i, count in enumerate(self.batch_shape)]
        return window(array, (*batch, *corner[len(batch) :]), self.axes, self.format.boxes[number])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PairedStream(Stream):
    """The tiles of two arrays at the same corner, in a format whose boxes alternate between them."""

    second: Ref

    def source(self, corner: Corner, number: int) -> Ref:
        return self._window(self.second if number % 2 else self.array, corner, number)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ClearedStream(Stream):
    """A `[batch, row, ...]` array, read as if it held zeros past each example's length.

    A weight of zero does not cancel a NaN. So a `Pipeline` has the producer `clear` the one tile that straddles a
    length, once it has landed. The format is `Panels` of 16-bit numbers.
    """

    lengths: Ref

    def source(self, corner: Corner, number: int) -> Ref:
        """A tile wholly past the length comes from past the array's edge."""
        batch_index, row, *rest = corner
        row = jnp.where(self._live_rows(corner) > 0, row, self.array.shape[1])
        return super().source((batch_index, row, *rest), number)

    def straddles(self, corner: Corner) -> jax.Array:
        live = self._live_rows(corner)
        return (live > 0) & (live < max(box.start[0] + box.shape[0] for box in self.format.boxes))

    def clear(self, corner: Corner, slots: Slots, slot: Index) -> None:
        live = self._live_rows(corner)
        for box in self.format.boxes:
            ptx.clear_rows(self.format.place_of(box, slots, slot), jnp.maximum(live - box.start[0], 0))

    def _live_rows(self, corner: Corner) -> jax.Array:
        return self.lengths[broadcast_index(self.lengths, corner[0], *self.batch_shape)] - corner[1]


def arrivals(streams: Sequence[Stream]) -> int:
    return sum(stream.arrivals for stream in streams)


def barrier_for(streams: Sequence[Stream], count: int | tuple[()] = ()) -> plgpu.Barrier:
    """The type of a barrier, or of `count` of them, that completes when each stream has loaded one tile."""
    return plgpu.Barrier(num_arrivals=arrivals(streams), num_barriers=count)

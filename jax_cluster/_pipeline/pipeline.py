"""The stages and barriers between a producer and its consumers, derived from the streams that pass through."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.formats import Slots, aliased
from jax_cluster._pipeline.streams import ClearedStream, Corner, Stream, arrivals, barrier_for
from jax_cluster.primitives import ptx
from jax_cluster.primitives.ring import Ring, drain_after, ring_barriers
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class PipelineScratch(NamedTuple):
    """The slots are in `apart` or in `together`."""

    apart: Sequence[Ref]  # For each stream, its views.
    together: Ref  # The streams' views for TMA, their views for wgmma, and the overlays.
    barriers: tuple[Ref, Ref]
    landed: Ref  # With a `ClearedStream`, each stage's barrier for tiles that the producer sees first.


class Pipeline(Ring):
    """A ring with a tile of each stream in every stage. Steps count from 0, over all of a block's work.

    The producer calls `fill` for each step, and then `drain_after` or `close`. Each consumer calls `wait` and
    `release` for each step, and in between reads slot `slot(step)` of `slots`. Unless the pipeline `starts_free`
    it first calls `open`: that delays the first loads, but spares the producer a branch in every step.
    """

    @staticmethod
    def scratch(
        streams: Sequence[Stream],
        *,
        stages: int,
        consumers: int,
        overlays: Sequence[pl.MemoryRef] | None = None,
    ) -> PipelineScratch:
        """With a list of `overlays`, all slots lie in one buffer, whose bytes each overlay may reuse at the end."""
        slots = [stream.format.slots(stages) for stream in streams]
        barriers = ring_barriers(stages, consumers, arrivals(streams), _multicast_axes(streams))
        has_cleared = any(isinstance(stream, ClearedStream) for stream in streams)
        landed = barrier_for(streams, stages) if has_cleared else None
        if overlays is None:
            return PipelineScratch([aliased(views) for views in slots], None, barriers, landed)
        views = [x.for_tma for x in slots], [x.for_compute for x in slots]
        return PipelineScratch([], plgpu.RefUnion(*views, *overlays), barriers, landed)

    def __init__(
        self,
        streams: Sequence[Stream],
        scratch: PipelineScratch,
        *,
        starts_free: bool = False,
        loads_first: int = 0,
    ) -> None:
        """The slots lie in the order of the `streams`. A step's loads go round from stream `loads_first`."""
        super().__init__(scratch.barriers)
        self.streams, self._starts_free, self._loads_first = streams, starts_free, loads_first
        self._landed, views = scratch.landed, scratch.apart
        if scratch.together is not None:
            for_tma, for_compute, *self.overlays = scratch.together
            views = list(zip(for_tma, for_compute, strict=True))
        self.slots = [Slots(*refs) for refs in views]

    @property
    def tiles(self) -> Slots:
        """The slots of the first stream, which is often the only one."""
        return self.slots[0]

    def fill(self, step: Index, *corners: Corner) -> None:
        """Waits until the step's slot is free, and starts loading each stream's tile at its corner."""
        if self.stages == 1:  # Nothing else would hide the latency.
            self.prefetch(*corners)
        arrived, slot = self.acquire(step), self.slot(step)
        loads = list(zip(self.streams, corners, self.slots, strict=True))
        cleared = [(x, corner, slots) for x, corner, slots in loads if isinstance(x, ClearedStream)]

        def load(barrier: Ref) -> None:
            for stream, corner, slots in loads[self._loads_first :] + loads[: self._loads_first]:
                stream.load(corner, slots, slot, barrier)

        def load_and_clear() -> None:
            load(self._landed.at[slot])
            plgpu.barrier_wait(self._landed.at[slot])
            for stream, corner, slots in cleared:
                stream.clear(corner, slots, slot)
            ptx.async_proxy_fence()
            self._complete(arrived)

        if not cleared:
            return load(arrived)
        straddles = functools.reduce(
            operator.or_, (stream.straddles(corner) for stream, corner, _ in cleared)
        )
        lax.cond(straddles, load_and_clear, lambda: load(arrived))

    def prefetch(self, *corners: Corner) -> None:
        for stream, corner in zip(self.streams, corners, strict=True):
            stream.prefetch(corner)

    def drain_after(self, steps: Index) -> None:
        """With multicast, waits until all `steps` are released: peers arrive on this block's barriers."""
        if _multicast_axes(self.streams):
            drain_after(self, steps)

    def close(self, steps: Index) -> None:
        """Like `drain_after`, but completes one more step without data, for consumers that wait a step ahead."""
        self._complete(self.acquire(steps))
        if _multicast_axes(self.streams):
            for ahead in range(1, self.stages):
                self.acquire(steps + ahead)

    def _complete(self, arrived: Ref) -> None:
        for _ in range(arrivals(self.streams)):
            plgpu.barrier_arrive(arrived)


def _multicast_axes(streams: Sequence[Stream]) -> tuple[str, ...]:
    return tuple(sorted({stream.multicast for stream in streams if stream.multicast}))

"""A ring buffer for kernels whose first loads are on the critical path."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster.primitives.ring import Ring
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class OpenRing(Ring):
    """A `Ring` whose slots start out free, so the producer does not wait for the consumers to `open` it.

    The producer ends with `drain_after` instead of `drain`.
    """

    @staticmethod
    def barriers_across(axes: tuple[str, ...], stages: int, *, consumers: int, copies: int) -> Any:
        """Like `barriers`, for items that are multicast along any number of cluster axes."""
        full, empty = Ring.barriers(stages, consumers=consumers, copies=copies)
        if axes:
            empty = plgpu.ClusterBarrier(collective_axes=axes, num_arrivals=consumers, num_barriers=stages)
        return full, empty

    def acquire(self, item: Index) -> Ref:
        slot = self.slot(item)
        pl.when(item >= self.stages)(lambda: plgpu.barrier_wait(self._empty.at[slot]))
        return self._full.at[slot]

    def drain_after(self, items: Index) -> None:
        """Waits until all `items` are released: a block must outlive its peers' arrivals on its barriers."""

        @pl.loop(items, items + self.stages)
        def _(item: jax.Array) -> None:
            self.acquire(item)

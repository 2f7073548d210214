"""The N-stage ring buffer between a producer and its consumers."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Ring:
    """The barriers of a ring of shared-memory slots. Item i, counted from 0, lives in slot `i % stages`.

    The producer calls `acquire` (or `load`) for each item, and `drain` at the end. Each consumer calls `open`
    once, then `wait` and `release` for each item. With a `cluster_axis`, a slot is free only when the
    consumers of all the blocks along it have released it, as multicast needs.
    """

    @staticmethod
    def barriers(stages: int, *, consumers: int, copies: int = 1, cluster_axis: str | None = None) -> Any:
        """The scratch type of a ring whose items each arrive in `copies` copies."""
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
        if cluster_axis is None:
            return full, plgpu.Barrier(num_arrivals=consumers, num_barriers=stages)
        return full, plgpu.ClusterBarrier(
            collective_axes=(cluster_axis,), num_arrivals=consumers, num_barriers=stages
        )

    def __init__(self, barriers: tuple[Ref, Ref], cluster_axis: str | None = None) -> None:
        self._full, self._empty = barriers
        self._cluster_axis = cluster_axis
        self.stages: int = self._full.shape[0]

    def slot(self, item: Index) -> Index:
        return unsigned_divmod(item, self.stages)[1]

    def acquire(self, item: Index) -> Ref:
        """Waits until the item's slot is free, and returns the barrier on which its copies complete."""
        slot = self.slot(item)
        plgpu.barrier_wait(self._empty.at[slot])
        return self._full.at[slot]

    def load(self, item: Index, *copies: tuple[Ref, Ref]) -> None:
        """Acquires the slot and copies each `(source, buffers)` pair into `buffers[slot]`."""
        arrived = self.acquire(item)
        for source, buffers in copies:
            destination = buffers.at[self.slot(item)]
            plgpu.copy_gmem_to_smem(source, destination, arrived, collective_axes=self._cluster_axis)

    def drain(self) -> None:
        """Waits until every slot is free: a block must outlive its peers' arrivals on its barriers."""
        for slot in range(self.stages):
            plgpu.barrier_wait(self._empty.at[slot])

    def open(self) -> None:
        """Marks every slot as free."""
        for slot in range(self.stages):
            plgpu.barrier_arrive(self._empty.at[slot])

    def wait(self, item: Index) -> None:
        plgpu.barrier_wait(self._full.at[self.slot(item)])

    def release(self, item: Index) -> None:
        plgpu.barrier_arrive(self._empty.at[self.slot(item)])

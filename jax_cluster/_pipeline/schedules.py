"""Which work a block of a persistent kernel does, and in what order.

A work item is a kernel's own named tuple of scalars, which say where its tiles lie. Producers and consumers
each read the schedule for themselves, so they need not talk about it.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np
from jax import lax

from jax_cluster._pipeline.roles import BLOCK
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.schedule import tiles_of_worker
from jax_cluster.primitives.smem import Ref


class Schedule[Work](Protocol):
    """This block's work items. The blocks of a cluster get the same ones, and divide each among them."""

    @property
    def count(self) -> Index: ...

    def __getitem__(self, work_index: Index) -> Work: ...


class RoundRobin[Work]:
    """Deals `total` items of equal cost to the blocks in turn. `describe` makes an item from its number."""

    def __init__(self, describe: Callable[[jax.Array], Work], *, total: int, blocks: int) -> None:
        self._describe, self._blocks = describe, blocks
        self._block: jax.Array = lax.axis_index(BLOCK)
        self.count = tiles_of_worker(self._block, blocks, total)

    def __getitem__(self, work_index: Index) -> Work:
        return self._describe(self._block + work_index * self._blocks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkTable[Work]:
    """Items that were dealt beforehand, on the host or by XLA. It is one of the kernel's inputs."""

    counts: Ref  # [block], and a 0: XLA would launch a kernel to fill an array of equal numbers.
    fields: Ref  # [block, work_index, field]
    # Makes an item from its fields.
    describe: Callable[..., Work] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, describe: Callable[..., Work], fields: np.ndarray | jax.Array, counts: np.ndarray
    ) -> "WorkTable[Work]":
        return cls(np.append(counts, 0).astype(np.int32), fields.astype(np.int32), describe)

    @property
    def blocks(self) -> int:
        return self.fields.shape[0]

    @property
    def count(self) -> jax.Array:
        return self.counts[lax.axis_index(BLOCK)]

    def __getitem__(self, work_index: Index) -> Work:
        block = lax.axis_index(BLOCK)
        return self.describe(*(self.fields[block, work_index, i] for i in range(self.fields.shape[2])))

"""Rows by index. TMA has no gather on a Hopper, so all threads of the producers' warpgroup copy them."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.formats import Slots
from jax_cluster._pipeline.pipeline import Pipeline, PipelineScratch
from jax_cluster._pipeline.streams import Corner, Stream, broadcast_index
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

LEAST_STAGES = 3  # A step arrives once the next has its slot, and a consumer may hold two.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredStream(Stream):
    """Row i of a `[batch, 1, row, 1, column]` array is its row `sources[batch, i]`. The format is one box."""

    sources: Ref

    def load(self, corner: Corner, slots: Slots, slot: Index, arrived: Ref) -> None:
        batch_index, _, row, _, column = corner
        (box,) = self.format.boxes
        array, sources = (
            x.at[broadcast_index(x, batch_index, self.batch_shape[0])] for x in (self.array, self.sources)
        )
        ptx.start_gather(self.format.place_of(box, slots, slot), array.at[0, :, 0], sources, row, column)


class GatheringPipeline(Pipeline):
    """One with a `GatheredStream`. Its copies cannot arrive on a barrier by themselves, so the next step does it."""

    def __init__(self, streams: Sequence[Stream], scratch: PipelineScratch) -> None:
        super().__init__(streams, scratch, starts_free=True, loads_first=1)

    def fill(self, step: Index, *corners: Corner) -> None:
        super().fill(step, *corners)
        self._publish(step - 1, later_gathers=1)

    def drain_after(self, steps: Index) -> None:
        self._publish(steps - 1, later_gathers=0)

    def _publish(self, step: Index, later_gathers: int) -> None:
        @pl.when(step >= 0)
        def _() -> None:
            ptx.wait_for_gathers(later_gathers)
            plgpu.barrier_arrive(self._full.at[self.slot(step)])

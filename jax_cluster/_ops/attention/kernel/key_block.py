"""The part of the backward kernels that keeps a tile of keys and streams the queries that see it.

A work item visits every query tile in its span once for each query head that it serves. Logits are transposed:
[key, query].
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel import per_query
from jax_cluster._ops.attention.kernel.backward_inputs import Inputs
from jax_cluster._ops.attention.kernel.schedule import Work
from jax_cluster._ops.attention.kernel.tiles import round_up
from jax_cluster._ops.attention.kernel.tiling import Place
from jax_cluster._pipeline.pipeline import Pipeline, PipelineScratch
from jax_cluster._pipeline.registers import ROWS, write
from jax_cluster._pipeline.staging import Staging
from jax_cluster._pipeline.streams import Stream, broadcast_index
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref

CONSUMERS = 2


class Sums(NamedTuple):
    """The float32 buffers that all blocks add to. The first two may be None."""

    query: Ref
    bias: Ref
    score_operands: dict[int, Ref]


def _streams(inputs: Inputs) -> list[list[Stream]]:
    """Of each pipeline."""
    statistics = per_query.kind_for(inputs).stream(inputs)
    return [[inputs.key], [inputs.value], [inputs.query, inputs.d_output, statistics]]


class KeyBlock:
    """A block's work, and the pipelines through which its operands arrive."""

    @staticmethod
    def scratch(inputs: Inputs, *, key_stages: int, value_stages: int = 1) -> list[PipelineScratch]:
        pairs = zip(_streams(inputs), (key_stages, value_stages, 2), strict=True)
        return [Pipeline.scratch(streams, stages=stages, consumers=CONSUMERS) for streams, stages in pairs]

    @staticmethod
    def results(inputs: Inputs) -> list[jax.ShapeDtypeStruct]:
        """dK and dV. If work items serve parts of groups, these are float32 parts, in whole tiles."""
        arrays = inputs.key.array, inputs.value.array
        tiling, heads = inputs.mask.tiling, inputs.schedule.heads
        if heads == inputs.key.array.shape[2]:
            return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        shape = tiling.batch, round_up(tiling.rows, tiling.row_tile), heads
        return [jax.ShapeDtypeStruct((*shape, x.shape[3]), jnp.float32) for x in arrays]

    @staticmethod
    def store(staging: Staging, gradient: jax.Array, result: Ref, work: Work, row: Index) -> None:
        if result.dtype == jnp.float32:
            write(result.at[work.batch_index, pl.ds(row, ROWS), work.head], gradient[:, : result.shape[3]])
        else:
            staging.store(gradient, result, work.batch_index, row, work.head)

    def __init__(self, inputs: Inputs, scratch: Sequence[PipelineScratch]) -> None:
        self.inputs, self.schedule = inputs.opened(), inputs.schedule
        self.keys, self.values, self.queries = map(Pipeline, _streams(inputs), scratch)
        _, self.d_outputs, statistics = self.queries.slots
        self.per_query = per_query.kind_for(inputs)(statistics)
        self._group: int = inputs.mask.tiling.heads // inputs.schedule.heads

    def steps(self, work: Work) -> jax.Array:
        return work.steps * self._group

    def place(self, work: Work, step_in_work: Index, row_in_tile: Index = 0) -> Place:
        tile, head = unsigned_divmod(step_in_work, self._group)
        start, stop = work.spans.start, work.spans.stop
        if self.inputs.mask.is_narrow_band:
            # Each work item goes round its span from the multiple of its length, so that all those that need a
            # tile are there at the same time. Otherwise it would have left L2 when the next one came.
            tile += stop - 1 - unsigned_divmod(stop - 1, work.steps)[1]
            tile = jnp.where(tile < stop, tile, tile - work.steps)
        else:
            tile = jnp.where(work.reverse != 0, stop - 1 - tile, start + tile)
        place = Place(work.batch_index, work.head * self._group + head, work.row + row_in_tile, tile)
        return self.inputs.mask.resolved(place, work.row)

    def tile_number(self, place: Place) -> Index:
        """Counts query tiles over the batch and the heads."""
        tiling = self.inputs.mask.tiling
        return (place.batch_index * tiling.heads + place.head) * tiling.column_tiles + place.column_tile

    def open(self, warpgroup: jax.Array) -> None:
        pl.when(warpgroup == 0)(self.per_query.open)
        for pipeline in (self.keys, self.values, self.queries):
            pipeline.open()

    def load_keys(self) -> None:
        @pl.loop(0, self.schedule.count)
        def _(work_index: jax.Array) -> None:
            work = self.schedule[work_index]
            head = broadcast_index(self.inputs.key.array, work.head, self.schedule.heads, axis=2)
            corner = work.batch_index, work.row, head, 0
            if self.keys.stages == 1:  # Or the values would wait until the keys have their slot.
                self.values.prefetch(corner)
            self.keys.fill(work_index, corner)
            self.values.fill(work_index, corner)

    def load_queries(self) -> None:
        def load_work(work_index: jax.Array, step: jax.Array) -> jax.Array:
            work = self.schedule[work_index]
            pl.loop(0, self.steps(work))(lambda i: self._load_step(step + i, self.place(work, i)))
            return step + self.steps(work)

        lax.fori_loop(0, self.schedule.count, load_work, jnp.int32(0))

    def _load_step(self, step: jax.Array, place: Place) -> None:
        row = place.column_tile * self.queries.tiles.rows
        tokens = place.batch_index, row, place.head, 0
        self.queries.fill(step, tokens, tokens, (place.batch_index, place.head, 0, row))

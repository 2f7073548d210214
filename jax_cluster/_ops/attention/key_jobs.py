"""The part of the backward kernels that keeps a tile of keys and streams the queries that see it.

A job visits every query tile in its span once for each head of its group. Logits are transposed: [key, query].
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.gradients import Inputs
from jax_cluster._ops.attention.mask import Place, Tiling
from jax_cluster._ops.attention.roles import load_row_tiles
from jax_cluster._ops.attention.schedule import Job
from jax_cluster._ops.attention.tiles import PER_COLUMN, TileRing, Tokens, down
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


class Sums(NamedTuple):
    """The float32 buffers that all blocks add to. Either may be None."""

    query: Any
    bias: Any


class KeyJobs:
    """A block's jobs, and the rings through which their operands arrive."""

    @staticmethod
    def scratch(tiling: Tiling, key_width: int, value_width: int, dtype: Any, *, key_stages: int) -> Any:
        ring = functools.partial(TileRing.scratch, dtype=dtype, consumers=2)
        return (
            ring(key_stages, tiling.row_tile, key_width),
            ring(1, tiling.row_tile, value_width),
            ring(2, tiling.column_tile, key_width, extra_copies=1),
            ring(2, tiling.column_tile, value_width, extra_copies=1),
            plgpu.SMEM((2, 2, tiling.column_tile), jnp.float32),
        )

    def __init__(self, inputs: Inputs, scratch: Any) -> None:
        *rings, statistics = scratch
        self.inputs = inputs
        self.keys, self.values, self.queries, self.d_outputs = map(TileRing, rings)
        self._levels, self._offsets = statistics.at[0], statistics.at[1]
        self._group: int = inputs.query.array.shape[2] // inputs.key.array.shape[2]

    @property
    def count(self) -> jax.Array:
        return self.inputs.schedule.counts[lax.axis_index("block")]

    def job(self, turn: Index) -> Job:
        return self.inputs.schedule.job(lax.axis_index("block"), turn)

    def steps(self, job: Job) -> jax.Array:
        return job.steps * self._group

    def place(self, job: Job, i: Index, row_in_tile: Index = 0) -> Place:
        """Where the job's step i works."""
        tile, head = unsigned_divmod(i, self._group)
        tile = jnp.where(job.reverse != 0, job.spans.stop - 1 - tile, job.spans.start + tile)
        return Place(job.batch, job.head * self._group + head, job.row + row_in_tile, tile)

    def tile_number(self, place: Place) -> jax.Array:
        """Counts query tiles over the batch and the heads."""
        tiling = self.inputs.mask.tiling
        return (place.batch * tiling.heads + place.head) * tiling.column_tiles + place.column_tile

    def open(self) -> None:
        for ring in (self.keys, self.values, self.queries, self.d_outputs):
            ring.open()

    def levels(self, slot: Index) -> jax.Array:
        return down(plgpu.load(self._levels.at[slot], layout=PER_COLUMN))

    def offsets(self, slot: Index) -> jax.Array:
        return down(plgpu.load(self._offsets.at[slot], layout=PER_COLUMN))

    @property
    def producers(self) -> list[Any]:
        inputs = self.inputs
        return [
            functools.partial(self._stream, self.queries, inputs.query, inputs.levels, self._levels),
            functools.partial(self._stream, self.d_outputs, inputs.d_output, inputs.offsets, self._offsets),
            functools.partial(load_row_tiles, self.keys, inputs.key, self.job, self.count),
            functools.partial(load_row_tiles, self.values, inputs.value, self.job, self.count),
        ]

    def _stream(self, ring: TileRing, tokens: Tokens, statistic: Ref, statistic_slots: Ref) -> None:
        def load_job(turn: jax.Array, step: jax.Array) -> jax.Array:
            job = self.job(turn)

            @pl.loop(0, self.steps(job))
            def _(i: jax.Array) -> None:
                place = self.place(job, i)
                row = place.column_tile * ring.rows
                arrived = ring.fill(step + i, tokens, job.batch, row, place.head)
                source = statistic.at[job.batch, place.head, pl.ds(row, ring.rows)]
                plgpu.copy_gmem_to_smem(source, statistic_slots.at[ring.slot(step + i)], arrived)

            return step + self.steps(job)

        lax.fori_loop(0, self.count, load_job, jnp.int32(0))

"""Cluster attention: the blocks of a cluster divide a job's keys, and merge through distributed shared memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.schedule import Job
from jax_cluster._ops.attention.softmax import Softmax
from jax_cluster._ops.attention.tiles import PANEL, PER_ROW, ROWS, Staging, across, split_columns, write
from jax_cluster.primitives.cluster import cluster_sync
from jax_cluster.primitives.scalar import unsigned_divmod

AXIS = "split"


def scratch(consumers: int) -> Any:
    met = plgpu.ClusterBarrier(collective_axes=(AXIS,), num_barriers=consumers)
    return plgpu.SMEM((consumers, 3, ROWS), jnp.float32), met


def _bounds(job: Job, splits: int) -> tuple[jax.Array, jax.Array]:
    rank = lax.axis_index(AXIS)
    start, stop = (job.spans.start + unsigned_divmod(job.steps * r, splits)[0] for r in (rank, rank + 1))
    return start, stop


def share_of(job: Job, splits: int) -> Job:
    """This block's key tiles. If none is left for it, it repeats a peer's, and `merge` ignores the result."""
    start, stop = _bounds(job, splits)
    return job._replace(spans=job.spans._replace(start=start, stop=jnp.maximum(stop, start + 1)))


class Merger:
    """Joins one warpgroup with its namesakes in the cluster. One of them, the owner, pulls the others' results."""

    def __init__(
        self, scratch: Any, staging: Staging, softmax: Softmax, warpgroup: jax.Array, splits: int
    ) -> None:
        self._statistics, met = scratch
        self._met, self._staging, self._softmax = met.at[warpgroup], staging, softmax
        self._warpgroup, self._splits = warpgroup, splits
        rank = lax.axis_index(AXIS)
        self._peers = [{AXIS: unsigned_divmod(rank + i, splits)[1]} for i in range(1, splits)]
        self.is_owner = rank == unsigned_divmod(warpgroup, splits)[1]

    def merge(
        self, job: Job, weighted: jax.Array, level: jax.Array, total: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The whole job's weighted values, level and sum of weights. Only the owner's are meaningful."""
        start, stop = _bounds(job, self._splits)
        counts = jnp.where(start < stop, 1.0, 0.0)
        write(self._statistics.at[self._warpgroup, 0], level)
        write(self._statistics.at[self._warpgroup, 1], total * counts)
        cluster_sync(self._met)
        parts = [(level, total * counts), *map(self._statistics_of, self._peers)]
        top = level
        for other, _ in parts[1:]:
            top = jnp.maximum(top, other)
        total = functools.reduce(
            jnp.add, (part * self._softmax.ratio(its_level, top) for its_level, part in parts)
        )
        write(self._statistics.at[self._warpgroup, 2], total)  # See `_sum`.
        weighted *= across(self._softmax.ratio(level, top) * counts, weighted.shape[1])
        return (
            jnp.concatenate([self._sum(panel) for panel in split_columns(weighted, PANEL)], axis=1),
            top,
            total,
        )

    def _statistics_of(self, peer: dict[Any, Any]) -> tuple[jax.Array, jax.Array]:
        statistics = plgpu.cluster_ref(self._statistics, peer)
        level, total = (
            plgpu.load(statistics.at[self._warpgroup, i], layout=PER_ROW, optimized=False) for i in (0, 1)
        )
        return level, total

    def _sum(self, panel: jax.Array) -> jax.Array:
        def pull(panel: jax.Array) -> jax.Array:
            total = sum(map(self._staging.read_strips, self._peers), panel)
            self._staging.write_strips(
                total
            )  # Or the loads could sink past the last sync, and outlive the peer.
            return total

        pl.when(~self.is_owner)(lambda: self._staging.write_strips(panel))
        cluster_sync(self._met)
        panel = lax.cond(self.is_owner, pull, lambda panel: panel, panel)
        cluster_sync(self._met)  # A buffer, and its block, must outlast the owner's reads.
        return panel

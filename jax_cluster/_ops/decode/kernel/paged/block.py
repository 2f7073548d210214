"""What the warpgroups of a block share, and its producers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel.main_loop import Pipelines
from jax_cluster._ops.decode.kernel.paged.mask import Mask
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.results import Output, Partials
from jax_cluster._ops.decode.kernel.paged.schedule import Item, Schedule, Work
from jax_cluster._ops.decode.kernel.paged.scores import Scoring
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.streams import Corner, Stream, broadcast_index
from jax_cluster._pipeline.widening import widen
from jax_cluster.primitives.scalar import Index


class Inputs(NamedTuple):
    query: Stream
    pools: Sequence[Stream]  # The keys, and the values unless the cache is latent.
    raw_pools: Sequence[Stream]  # Of an 8-bit cache, from which `pools` are widened.
    schedule: Schedule
    mask: Mask
    scoring: Scoring
    output: Output


class Block(NamedTuple):
    plan: Plan
    inputs: Inputs
    partials: Partials | None
    queries: Pipeline
    pools: Sequence[Pipeline]
    raw_pools: Sequence[Pipeline]

    @property
    def pipelines(self) -> Pipelines:
        return Pipelines(self.queries, self.pools[0], self.pools[-1])

    def producers(self) -> list[Callable[[], None]]:
        """Each is for a warp. That of an 8-bit cache is alone, and needs the whole warpgroup."""
        if self.raw_pools:
            return [self._load_and_widen]
        return [*(functools.partial(self._load_pool, pool) for pool in self.pools), self._load_queries]

    def _load_queries(self) -> None:
        pl.loop(0, self.inputs.schedule.count)(self._load_query)

    def _load_query(self, work_index: jax.Array) -> None:
        item = self.inputs.schedule[work_index].read()
        self.queries.fill(work_index, (item.token, item.head, 0))

    def _load_pool(self, pool: Pipeline) -> None:
        def load_work(work_index: jax.Array, work: Work, step: jax.Array) -> None:
            item = work.read()
            pl.loop(0, work.steps)(lambda i: pool.fill(step + i, self._corner(item, i)))

        pool.close(self._for_each_work(load_work))

    def _load_and_widen(self) -> None:
        def load_work(work_index: jax.Array, work: Work, step: jax.Array) -> None:
            self._load_query(work_index)

            # A work item is widened to its end before the next one's queries wait for the consumers to finish it.
            @pl.loop(-self.plan.raw_stages, work.steps)
            def _(i: jax.Array) -> None:
                ahead = i + self.plan.raw_stages
                for raw, widened in zip(self.raw_pools, self.pools, strict=True):
                    pl.when(i >= 0)(lambda: widen(raw, widened, step + i))
                    pl.when(ahead < work.steps)(
                        lambda: raw.fill(step + ahead, self._corner(work.read(), ahead))
                    )

        self.pools[0].close(self._for_each_work(load_work))

    def _for_each_work(self, run: Callable[[jax.Array, Work, jax.Array], None]) -> jax.Array:
        """Calls `run(work_index, work, its first step)`, and returns the number of steps."""

        def one(work_index: jax.Array, step: jax.Array) -> jax.Array:
            work = self.inputs.schedule[work_index]
            run(work_index, work, step)
            return step + work.steps

        return lax.fori_loop(0, self.inputs.schedule.count, one, jnp.int32(0))

    def _corner(self, item: Item, i: Index) -> Corner:
        pool, tile = (self.inputs.raw_pools or self.inputs.pools)[0], self.plan.key_tile
        head = broadcast_index(pool.array, item.head, self.inputs.output.heads, axis=5 - pool.axes[0])
        slot = (item.spans.start + i) * tile
        return (
            item.layer,
            head,
            slot,
            *self.inputs.mask.table.pages_of(item.sequence, slot, tile, item.low, item.high),
        )

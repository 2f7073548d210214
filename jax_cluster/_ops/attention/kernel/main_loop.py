"""The consumers' loop of the forward kernels, on dense keys and on a paged cache.

It follows FlashAttention-3 (Shah et al., 2024). A step starts the scores of one key tile together with the
output product of the tile before, and runs its softmax under the latter. That holds from one work item to the next too.

`row_max` follows the maximum only when a weight would grow too large, so most steps rescale nothing.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.softmax import Shifted, Softmax
from jax_cluster._ops.attention.kernel.tiling import Place, Spans
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import (
    ROWS,
    STRIP,
    accumulate,
    across,
    dot_rows,
    split_columns,
    with_accumulators,
    zeros,
)
from jax_cluster._pipeline.schedules import Schedule
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref
from jax_cluster.primitives.turns import Turns

_NO_SUM = 1  # The bits of a denormal number, which no sum of exponentials has.


def _zero_that_needs(sums: jax.Array) -> jax.Array:
    """ptxas would put the exponentials after the wait for the output product, and lose the overlap.

    It moves nothing past the wait for the next keys, which is a branch. So that wait seems to need their sums.
    """
    return ptx.any_in_warp(lax.bitcast_convert_type(sums, jnp.int32) == _NO_SUM).astype(jnp.int32)


class KeyTiles(Protocol):
    """What the loop reads of a work item. It has at least one step."""

    @property
    def spans(self) -> Spans: ...

    @property
    def steps(self) -> jax.Array: ...


class Pipelines(NamedTuple):
    """The producer of the keys must `close` its pipeline, since the loop waits a step ahead."""

    queries: Pipeline
    keys: Pipeline
    values: Pipeline


class Carry(NamedTuple):
    """What a step hands to the next."""

    weights: jax.Array  # Their output product is still due.
    row_max: jax.Array  # [64]
    row_sums: jax.Array  # [64, 8]: each thread keeps its own part of a row's sum until the end.


class MainLoop[Work: KeyTiles](abc.ABC):
    """One warpgroup: 64 rows of each work item. `step` counts key tiles over all of the block's work."""

    has_one_item = False  # Whether that is known of every block.

    def __init__(
        self,
        pipelines: Pipelines,
        schedule: Schedule[Work],
        softmax: Softmax,
        warpgroup: jax.Array,
        output_acc: Ref,
    ) -> None:
        self.queries, self.keys, self.values = pipelines
        self.schedule, self.softmax, self.warpgroup, self.output_acc = (
            schedule,
            softmax,
            warpgroup,
            output_acc,
        )
        self.key_tile, self.consumers = self.keys.tiles.rows, self.queries.tiles.rows // ROWS
        self.ping_pong = Turns(warpgroup, self.consumers)

    @abc.abstractmethod
    def place(self, work: Work, i: Index) -> Place: ...

    @abc.abstractmethod
    def score_steps(self, work: Work, place: Place) -> Callable[[jax.Array], jax.Array]:
        """The function from a tile's products to its scores. What this loads arrives under the product."""

    @abc.abstractmethod
    def masked(self, scores: jax.Array, work: Work, place: Place) -> jax.Array: ...

    @abc.abstractmethod
    def masked_and_outgrowing(
        self, scores: jax.Array, row_max: jax.Array, work: Work, place: Place
    ) -> tuple[jax.Array, jax.Array]:
        """`masked`, and `Softmax.outgrows`."""

    @abc.abstractmethod
    def finish(self, work_index: jax.Array, carry: Carry) -> None:
        """Stores `output_so_far`."""

    def for_values(self, weights: jax.Array, place: Place) -> jax.Array:
        """The weights of the output product, from those of the row's sum."""
        return weights

    def run(self) -> None:
        for pipeline in (self.queries, self.keys, self.values):
            pipeline.open()
        self.keys.wait(0)
        zero = jnp.int32(0)
        lax.fori_loop(0, self.schedule.count, self.run_work, (zero, self.open_work(zero, zero, None)))
        self.ping_pong.close()

    def open_work(self, work_index: jax.Array, step: jax.Array, pending: jax.Array | None) -> Carry:
        """A work item's first step, which also completes the previous one's output."""
        work = self.schedule[work_index]
        self.queries.wait(work_index)
        place = self.place(work, 0)
        scores = self.masked(self.start_step(work_index, work, place, step, pending), work, place)
        shifted = self.softmax.raise_max(scores, self.softmax.lowest_max())
        weights, sums = self.end_step(step, place, shifted, pending)
        return Carry(weights, shifted.row_max, sums)

    def further_step(
        self, work_index: jax.Array, work: Work, first_step: jax.Array, i: jax.Array, carry: Carry
    ) -> Carry:
        step, softmax = first_step + i, self.softmax
        place = self.place(work, i)
        scores = self.start_step(work_index, work, place, step, carry.weights)
        scores, rises = self.masked_and_outgrowing(scores, carry.row_max, work, place)
        kept = softmax.keep_max(scores, carry.row_max)
        shifted = lax.cond(rises, lambda: softmax.raise_max(scores, carry.row_max), lambda: kept)
        weights, sums = self.end_step(step, place, shifted, carry.weights)

        def rescale(so_far: list[jax.Array]) -> list[jax.Array]:
            shrink = softmax.ratio(carry.row_max, shifted.row_max)
            return [x * across(shrink, x.shape[1]) for x in so_far]

        self.output_acc[...], earlier = lax.cond(
            rises, rescale, lambda x: x, [self.output_so_far(), carry.row_sums]
        )
        return Carry(weights, shifted.row_max, earlier + sums)

    def run_work(self, work_index: jax.Array, state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        (first_step, carry), work = state, self.schedule[work_index]
        carry = lax.fori_loop(
            1, work.steps, functools.partial(self.further_step, work_index, work, first_step), carry
        )
        step = first_step + work.steps

        def drain() -> Carry:
            self.start_output_product(step - 1, carry.weights)
            plgpu.wgmma_wait(0)
            self.values.release(step - 1)
            return carry

        if self.has_one_item:
            following = drain()
        else:
            has_next = work_index + 1 < self.schedule.count
            following = lax.cond(has_next, lambda: self.open_work(work_index + 1, step, carry.weights), drain)
        self.finish(work_index, carry)
        self.output_acc[...] = zeros(self.output_acc.shape[1])
        return step, following

    def output_so_far(self) -> jax.Array:
        return plgpu.wgmma_accumulator_load(self.output_acc, wait_n=None)

    def wait_for_values(self, step: jax.Array) -> None:
        self.values.wait(step)

    def start_output_product(self, step: jax.Array, weights: jax.Array) -> None:
        self.wait_for_values(step)
        accumulate(self.output_acc, weights, self.values.tiles, self.values.slot(step))

    def start_step(
        self, work_index: jax.Array, work: Work, place: Place, step: jax.Array, pending: jax.Array | None
    ) -> jax.Array:
        """One key tile's scores, unmasked. The output product of the `pending` weights is left in flight."""

        def multiply(products: Ref) -> jax.Array:
            queries = self.queries.tiles.panels(self.queries.slot(work_index), self.warpgroup)
            dot_rows(products, queries, self.keys.tiles.panels(self.keys.slot(step)))
            if pending is not None:
                self.start_output_product(step - 1, pending)
            self.ping_pong.give()
            return plgpu.wgmma_accumulator_load(products, wait_n=int(pending is not None))

        scores_of = self.score_steps(work, place)
        self.ping_pong.take()
        products = with_accumulators(multiply, self.key_tile)
        self.keys.release(step)
        pl.when(place.in_span + 1 == work.spans.stop)(lambda: self.queries.release(work_index))
        return scores_of(products)

    def end_step(
        self, step: jax.Array, place: Place, shifted: Shifted, pending: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The tile's weights and their sums. Nothing is in flight afterwards."""
        weights = self.softmax.weights(shifted.scores, across(shifted.shift, self.key_tile))
        strips, early = split_columns(weights, STRIP), self.keys_under_product // STRIP
        sums = functools.reduce(jnp.add, strips[:early])
        self.keys.wait(step + 1 + _zero_that_needs(sums))
        if pending is not None:
            plgpu.wgmma_wait(0)
            self.values.release(step - 1)
        # Without the barrier, LLVM would round in the next step, and carry twice the registers there.
        rounded = lax.optimization_barrier(
            self.for_values(weights, place).astype(self.values.tiles.whole.dtype)
        )
        return rounded, sum(strips[early:], sums)

    @property
    def keys_under_product(self) -> int:
        """How many keys' exponentials run before the wait for the output product. Later ones mix with the casts."""
        return (
            self.key_tile // 2 if self.consumers == 2 and self.output_acc.shape[1] <= 128 else self.key_tile
        )

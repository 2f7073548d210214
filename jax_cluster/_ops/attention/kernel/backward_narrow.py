"""The backward kernel for heads up to 128: two consumers, each with 64 keys and their dK and dV in registers.

A step takes five products, in two turns on the tensor cores: S and dP, and then dQ, dV and dK. While one consumer
has its turn, the other computes. `_Consumer.step` and `differentiate` are the algorithm.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.backward_inputs import Inputs, Weights
from jax_cluster._ops.attention.kernel.key_block import CONSUMERS, KeyBlock, Sums
from jax_cluster._ops.attention.kernel.late_query import NO_TILE, LateQueryGradient, half
from jax_cluster._ops.attention.kernel.roles import launch, run_roles
from jax_cluster._ops.attention.kernel.schedule import Work
from jax_cluster._pipeline.pipeline import PipelineScratch
from jax_cluster._pipeline.registers import PANEL, ROWS, accumulate, dot_rows, with_accumulators
from jax_cluster._pipeline.staging import Staging
from jax_cluster.primitives.scalar import Index, opaque_zero
from jax_cluster.primitives.smem import Ref
from jax_cluster.primitives.turns import Turns

KEY_TILE = CONSUMERS * ROWS


def widths(key_width: int, value_width: int) -> tuple[int, int, int]:
    """The key's and the value's width, and the query tile: a tile of dQ is one panel for each consumer."""
    return (PANEL, PANEL, 2 * ROWS) if key_width == value_width == PANEL else (2 * PANEL, value_width, ROWS)


def run(inputs: Inputs, sums: Sums) -> tuple[jax.Array, jax.Array]:
    """dK and dV. Adds to `sums`."""
    tiling, dtype = inputs.mask.tiling, inputs.key.array.dtype
    return launch(
        _kernel,
        name=f"attention_backward_{tiling.column_tile}x{KEY_TILE}{'_keys' if sums.query is None else ''}",
        consumers=CONSUMERS,
        blocks=inputs.schedule.blocks,
        results=KeyBlock.results(inputs),
        scratch=(
            KeyBlock.scratch(inputs, key_stages=2),
            Staging.scratch(CONSUMERS, dtype),
            None if sums.query is None else LateQueryGradient.scratch(tiling, dtype),
        ),
    )(inputs, sums)


def _kernel(
    inputs: Inputs,
    sums: Sums,
    d_key: Ref,
    d_value: Ref,
    pipelines: Sequence[PipelineScratch],
    staging: Ref,
    exchange: tuple[Ref, Ref],
) -> None:
    block = KeyBlock(inputs, pipelines)
    run_roles(
        CONSUMERS,
        producers=[block.load_queries, block.load_keys],
        consume=lambda i: _Consumer(block, sums, i, Staging(staging, i), exchange).run(d_key, d_value),
    )


class _Step(NamedTuple):
    work_index: jax.Array
    work: Work
    in_work: jax.Array  # Counts query tiles within the work item.
    overall: jax.Array  # Counts them over all of the block's work.


class _Progress(NamedTuple):
    steps: jax.Array
    due_tile: Index  # Whose dQ is still to be added.


class _Consumer:
    def __init__(
        self, block: KeyBlock, sums: Sums, warpgroup: jax.Array, staging: Staging, exchange: tuple[Ref, Ref]
    ) -> None:
        self.block, self.inputs, self.sums = block, block.inputs, sums
        self.warpgroup, self.staging, self.ping_pong = warpgroup, staging, Turns(warpgroup, CONSUMERS)
        self.d_query = None
        if sums.query is not None:
            self.d_query = LateQueryGradient(block, sums.query, exchange, staging, warpgroup)

    def run(self, d_key: Ref, d_value: Ref) -> None:
        block = self.block

        def run_work(work_index: jax.Array, progress: _Progress) -> _Progress:
            body = functools.partial(self.run_work, work_index, progress, (d_key, d_value))
            return with_accumulators(body, block.keys.tiles.columns, block.values.tiles.columns)

        block.open(self.warpgroup)
        if self.d_query:
            self.d_query.open()
        end = lax.fori_loop(0, block.schedule.count, run_work, _Progress(jnp.int32(0), jnp.int32(NO_TILE)))
        if self.d_query:
            self.d_query.close(*end)
        self.ping_pong.close()

    def run_work(
        self, work_index: jax.Array, progress: _Progress, results: tuple[Ref, Ref], d_key: Ref, d_value: Ref
    ) -> _Progress:
        block, work = self.block, self.block.schedule[work_index]
        block.keys.wait(work_index)
        block.values.wait(work_index)

        def step(i: jax.Array, due_tile: Index) -> Index:
            self.step(_Step(work_index, work, i, progress.steps + i), due_tile, d_key, d_value)
            return block.tile_number(block.place(work, i))

        due_tile = lax.fori_loop(0, block.steps(work), step, progress.due_tile)
        if not self.d_query:
            block.keys.release(work_index)
        # Read again, rather than held in registers.
        work = block.schedule[work_index + opaque_zero(due_tile + 1)]
        row = work.row + self.warpgroup * ROWS
        block.store(self.staging, self.inputs.scoring.made_up(d_value[...]), results[1], work, row)
        block.store(
            self.staging, d_key[...] * self.inputs.scoring.scale(work.batch_index), results[0], work, row
        )
        return _Progress(progress.steps + block.steps(work), due_tile)

    def step(self, step: _Step, due_tile: Index, d_key: Ref, d_value: Ref) -> None:
        block, queries = self.block, self.block.queries
        slot = queries.slot(step.overall) + opaque_zero(step.overall)
        queries.wait(step.overall)
        differentiate = functools.partial(self.differentiate, step, slot)
        weights, d_scores = with_accumulators(differentiate, queries.tiles.rows, queries.tiles.rows)
        pl.when(step.in_work + 1 == block.steps(step.work))(lambda: block.values.release(step.work_index))

        def start_key_gradients() -> int:
            accumulate(d_value, weights, block.d_outputs, slot)  # dV += P dO
            accumulate(d_key, d_scores, queries.tiles, slot)  # dK += dS Q
            self.ping_pong.give()
            return 2

        if self.d_query:
            self.d_query.put(step.overall, d_scores)
            self.ping_pong.take()
            self.d_query.add_previous(  # dQ += dSᵀ K
                step.overall, step.work_index, step.in_work == 0, due_tile, start_key_gradients
            )
        else:
            self.ping_pong.take()
            start_key_gradients()
        plgpu.wgmma_wait(0)
        queries.release(step.overall)

    def differentiate(
        self, step: _Step, slot: Index, products: Ref, d_weights: Ref
    ) -> tuple[jax.Array, jax.Array]:
        """P and dS, in 16 bits."""
        block, inputs, per_query = self.block, self.inputs, self.block.per_query
        place = block.place(step.work, step.in_work, self.warpgroup * ROWS)
        keys, values = self.own_keys_and_values(step)
        # Delta's wgmma is faster after the exponentials with tiles of 64 queries, and before them with 128.
        delta_is_late = self.d_query is not None and block.queries.tiles.rows == ROWS

        self.ping_pong.take()
        per_query.start_products(products, keys, block.queries.tiles.panels(slot), slot)  # S = K Qᵀ
        running = dot_rows(d_weights, values, block.d_outputs.panels(slot))  # dP = V dOᵀ
        if not delta_is_late:
            running += per_query.start_delta(d_weights, slot)
        self.ping_pong.give()
        loaded = inputs.scoring.load(place)
        scores = plgpu.wgmma_accumulator_load(products, wait_n=running)
        # P = exp(S - lse)
        weights = inputs.weights(scores, loaded, per_query.lse_left(slot), place, step.work.spans)
        kept = inputs.scoring.kept(place)
        weights, rounded = self.finished_under_product(weights, kept)
        if delta_is_late:
            per_query.start_delta(d_weights, slot)
        kept = None if kept is None else rounded != 0  # It says the same, and takes no further registers.
        difference = per_query.less_delta(inputs.scoring.through_dropout(d_weights[...], kept), slot)
        inputs.add_to_operands(self.sums.bias, self.sums.score_operands, weights, difference, place)
        return rounded, (weights.with_derivative * difference).astype(rounded.dtype)  # dS = P (dP - delta)

    def own_keys_and_values(self, step: _Step) -> tuple[list[Ref], list[Ref]]:
        work_index = step.work_index + opaque_zero(step.overall)
        rows, keys, values = half(self.warpgroup, opaque_zero(work_index)), self.block.keys, self.block.values
        tiles = keys.tiles.panels(keys.slot(work_index)), values.tiles.panels(opaque_zero(work_index))
        return [panel.at[rows] for panel in tiles[0]], [panel.at[rows] for panel in tiles[1]]

    def finished_under_product(self, weights: Weights, kept: jax.Array | None) -> tuple[Weights, jax.Array]:
        """The weights, and the kept P in 16 bits, computed while dP's product runs.

        ptxas would move this work behind the wait for dP, and lose the overlap. It would also keep P in both
        widths beside dS, and spill. It moves nothing past the wait for the peer, which is a branch.
        """
        dtype = self.inputs.key.array.dtype
        if not self.d_query:
            return weights, self.inputs.scoring.dropped(weights.plain, kept).astype(dtype)
        pinned = lax.optimization_barrier(weights.with_derivative)
        plain = pinned if weights.plain is weights.with_derivative else weights.plain
        weights = weights._replace(plain=plain, with_derivative=pinned)
        rounded = lax.optimization_barrier(self.inputs.scoring.dropped(plain, kept).astype(dtype))
        self.d_query.wait_for_peer()
        return weights, rounded

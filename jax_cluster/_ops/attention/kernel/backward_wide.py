"""dK and dV for heads wider than 128, where they do not fit in one warpgroup's registers together.

Both consumers work on the same 64 keys. With so few, adding dQ atomically would be bound by L2, and would take
as long as computing it in a kernel of its own.

    value consumer:  S -> P -> dV     dS
                                      ^ |
    key consumer:    dP --------------+ +--> dK
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.backward_inputs import Inputs
from jax_cluster._ops.attention.kernel.key_block import CONSUMERS, KeyBlock, Sums
from jax_cluster._ops.attention.kernel.roles import launch, run_roles
from jax_cluster._ops.attention.kernel.schedule import Work
from jax_cluster._ops.attention.kernel.tiles import round_up
from jax_cluster._ops.attention.kernel.tiling import Place
from jax_cluster._pipeline.pipeline import PipelineScratch
from jax_cluster._pipeline.registers import MATRIX, PANEL, ROWS, accumulate, dot_rows, with_accumulators
from jax_cluster._pipeline.staging import Staging
from jax_cluster.primitives.scalar import Index, opaque_zero
from jax_cluster.primitives.smem import Ref, tiled_smem

KEY_TILE = ROWS


class _Exchange(NamedTuple):
    """dP and dS have one buffer each: neither consumer writes again before it has had the other's answer."""

    key_staging: Ref  # Holds dP too.
    d_scores: Ref
    has_d_weights: Ref
    has_d_scores: Ref


class _Step(NamedTuple):
    work: Work
    place: Place
    slot: Index  # Of the queries.
    key_slot: Index  # And of the values.


def widths(key_width: int, value_width: int) -> tuple[int, int, int]:
    """The key's and the value's width, and the query tile."""
    return key_width, value_width, ROWS


def run(inputs: Inputs, sums: Sums) -> tuple[jax.Array, jax.Array]:
    """dK and dV. Adds to `sums`, which has no dQ."""
    dtype = inputs.key.array.dtype
    d_scores = tiled_smem((KEY_TILE, ROWS), dtype)
    has_room = (
        round_up(inputs.key.array.shape[3], PANEL) + round_up(inputs.value.array.shape[3], PANEL) <= 5 * PANEL
    )
    stages = 2 if has_room else 1  # With two, the next work item's keys and values arrive ahead of it.
    return launch(
        _kernel,
        name=f"attention_backward_{ROWS}x{KEY_TILE}_keys",
        consumers=CONSUMERS,
        blocks=inputs.schedule.blocks,
        results=KeyBlock.results(inputs),
        scratch=(
            Staging.scratch(1, dtype, panels=1),
            _Exchange(Staging.scratch(1, dtype), d_scores, plgpu.Barrier(), plgpu.Barrier()),
            KeyBlock.scratch(inputs, key_stages=stages, value_stages=stages),
        ),
    )(inputs, sums)


def _kernel(
    inputs: Inputs,
    sums: Sums,
    d_key: Ref,
    d_value: Ref,
    value_staging: Ref,
    exchange: _Exchange,
    pipelines: Sequence[PipelineScratch],
) -> None:
    block = KeyBlock(inputs, pipelines)

    def store_value(gradient: jax.Array, work: Work) -> None:
        block.store(Staging(value_staging, 0), inputs.scoring.made_up(gradient), d_value, work, work.row)

    def store_key(gradient: jax.Array, work: Work) -> None:
        gradient *= inputs.scoring.scale(work.batch_index)
        block.store(Staging(exchange.key_staging, 0), gradient, d_key, work, work.row)

    def consume(warpgroup: jax.Array) -> None:
        block.open(warpgroup)
        value_step = functools.partial(_value_step, block, exchange, sums)
        key_step = functools.partial(_key_step, block, exchange)
        pl.when(warpgroup == 0)(lambda: _consume(block, block.values.tiles.columns, value_step, store_value))
        pl.when(warpgroup == 1)(lambda: _consume(block, block.keys.tiles.columns, key_step, store_key))

    run_roles(CONSUMERS, [block.load_queries, block.load_keys], consume)


def _value_step(block: KeyBlock, exchange: _Exchange, sums: Sums, step: _Step, d_value: Ref) -> None:
    inputs, dtype = block.inputs, exchange.d_scores.dtype

    def multiply(products: Ref) -> jax.Array:
        keys, queries = block.keys.tiles.panels(step.key_slot), block.queries.tiles.panels(step.slot)
        block.per_query.start_products(products, keys, queries, step.slot)
        return products[...]

    loaded, lse = inputs.scoring.load(step.place), block.per_query.lse_left(step.slot)
    scores = with_accumulators(multiply, ROWS)  # S = K Qᵀ
    weights = inputs.weights(scores, loaded, lse, step.place, step.work.spans)  # P = exp(S - lse)
    kept_weights = inputs.scoring.dropped(weights.plain, inputs.scoring.kept(step.place))
    accumulate(d_value, kept_weights.astype(dtype), block.d_outputs, step.slot)  # dV += P dO
    plgpu.barrier_wait(exchange.has_d_weights)
    difference = Staging(exchange.key_staging, 0).read_strips()
    exchange.d_scores[...] = (weights.with_derivative * difference).astype(dtype)  # dS = P (dP - delta)
    plgpu.barrier_arrive(exchange.has_d_scores)
    inputs.add_to_operands(sums.bias, sums.score_operands, weights, difference, step.place)


def _key_step(block: KeyBlock, exchange: _Exchange, step: _Step, d_key: Ref) -> None:
    def multiply(d_weights: Ref) -> jax.Array:
        values, d_outputs = block.values.tiles.panels(step.key_slot), block.d_outputs.panels(step.slot)
        dot_rows(d_weights, values, d_outputs)
        block.per_query.start_delta(d_weights, step.slot)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last work item's dK left through dP's buffer.
        kept = block.inputs.scoring.kept(step.place)
        return block.per_query.less_delta(
            block.inputs.scoring.through_dropout(d_weights[...], kept), step.slot
        )

    Staging(exchange.key_staging, 0).write_strips(with_accumulators(multiply, ROWS))  # dP = V dOᵀ
    plgpu.barrier_arrive(exchange.has_d_weights)
    plgpu.barrier_wait(exchange.has_d_scores)
    # dK += dS Q
    accumulate(d_key, plgpu.load(exchange.d_scores, layout=MATRIX), block.queries.tiles, step.slot)


def _consume(
    block: KeyBlock,
    width: int,
    take_step: Callable[[_Step, Ref], None],
    store: Callable[[jax.Array, Work], None],
) -> None:
    """The loops around either consumer's step."""

    def run_work(work_index: jax.Array, first_step: jax.Array, gradient: Ref) -> jax.Array:
        work = block.schedule[work_index]
        block.keys.wait(work_index)
        block.values.wait(work_index)

        @pl.loop(0, block.steps(work))
        def _(i: jax.Array) -> None:
            step = first_step + i
            block.queries.wait(step)
            slots = block.queries.slot(step), block.keys.slot(work_index) + opaque_zero(step)
            take_step(_Step(work, block.place(work, i), *slots), gradient)
            plgpu.wgmma_wait(0)
            block.queries.release(step)

        block.keys.release(work_index)
        block.values.release(work_index)
        store(gradient[...], work)
        return first_step + block.steps(work)

    def with_gradient(work_index: jax.Array, step: jax.Array) -> jax.Array:
        return with_accumulators(functools.partial(run_work, work_index, step), width)

    lax.fori_loop(0, block.schedule.count, with_gradient, jnp.int32(0))

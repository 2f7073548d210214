"""The forward kernel: flash attention with a producer and one consumer warpgroup for every 64 queries."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel import split
from jax_cluster._ops.attention.kernel.main_loop import Carry, MainLoop, Pipelines
from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.plan import Plan, forward_plan
from jax_cluster._ops.attention.kernel.roles import launch, load_column_tiles, load_row_tiles, run_roles
from jax_cluster._ops.attention.kernel.schedule import Schedule, Work, goes_by_head, schedule
from jax_cluster._ops.attention.kernel.scores import Scoring
from jax_cluster._ops.attention.kernel.softmax import Softmax
from jax_cluster._ops.attention.kernel.tiles import round_up, token_stream
from jax_cluster._ops.attention.kernel.tiling import Place, Tiling
from jax_cluster._ops.attention.operands import Operands, Options
from jax_cluster._ops.attention.reference import sinks_of
from jax_cluster._ops.attention.score_steps import score_form
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import (
    PANEL,
    ROWS,
    across,
    with_accumulators,
    write,
)
from jax_cluster._pipeline.staging import Staging
from jax_cluster._pipeline.streams import Stream, broadcast_index
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


class _Inputs(NamedTuple):
    query: Stream
    key: Stream
    value: Stream
    sinks: Ref | None
    mask: Mask
    scoring: Scoring
    softmax: Softmax
    schedule: Schedule


class _Finished(NamedTuple):
    output: Ref
    statistics: Statistics


class _Shares:
    """This block's part of each work item: a pair divides its queries or heads, and a split its keys."""

    def __init__(self, plan: Plan, schedule: Schedule) -> None:
        self._plan, self._schedule = plan, schedule

    @property
    def count(self) -> jax.Array:
        return self._schedule.count

    def with_all_keys(self, work_index: Index) -> Work:
        return self._plan.pairs.share_of(self._schedule[work_index], self._plan.query_tile)

    def __getitem__(self, work_index: Index) -> Work:
        work, splits = self.with_all_keys(work_index), self._plan.key_splits
        return work if splits == 1 else split.share_of(work, splits)


class _Block(NamedTuple):
    """What the warpgroups of a block share."""

    plan: Plan
    inputs: _Inputs
    schedule: _Shares
    results: _Finished | split.Parts
    pipelines: Pipelines
    staging: Ref
    merge: Ref | None


def forward(operands: Operands, options: Options) -> tuple[jax.Array, Statistics]:
    (B, T, N, H), (_, S, K, value_dim) = operands.query.shape, operands.value.shape
    dtype, plan = operands.query.dtype, forward_plan(operands, options)
    tiling = Tiling(B, N, T, S, plan.pairs.work_rows(plan.query_tile), plan.key_tile)
    heads = plan.pairs.work_heads(N)
    mask = Mask.of(operands, options, tiling, heads)
    splits = {split.AXIS: plan.key_splits} if plan.key_splits > 1 else {}
    merges_in_cluster = bool(splits) and not plan.merges_globally
    # Blocks that split their keys take one work item, since the merge ends their pipeline.
    blocks = B * heads * len(tiling.first_rows) if splits else plan.pairs.resident
    streamed = functools.partial(
        token_stream, lengths=operands.key_lengths, rows=plan.key_tile, batch=B, multicast=plan.pairs.axis
    )
    inputs = _Inputs(
        query=token_stream(operands.query, None, plan.query_tile, B, width=plan.key_width, block_rows=ROWS),
        key=streamed(operands.key, width=plan.key_width),
        value=streamed(
            operands.value, width=plan.value_width, block_rows=ROWS if plan.value_width > PANEL else None
        ),
        sinks=operands.sinks,
        mask=mask,
        scoring=Scoring.of(operands, options, tiling),
        softmax=Softmax(score_form(operands, options)),
        schedule=schedule(
            mask,
            heads=heads,
            blocks=blocks,
            bytes_per_head=2 * S * (H + value_dim) * K // heads,
            by_head=goes_by_head(operands),
        ),
    )
    pipeline = functools.partial(Pipeline.scratch, consumers=plan.consumers)
    per_query = B, N, round_up(T, ROWS)
    rows: Ref = jax.ShapeDtypeStruct(per_query, jnp.float32)
    finished = _Finished(jax.ShapeDtypeStruct((B, T, N, value_dim), dtype), Statistics(rows, rows))
    (results,) = launch(
        functools.partial(_kernel, plan),
        name=f"attention_forward_{plan.name}",
        consumers=plan.consumers,
        blocks=inputs.schedule.blocks,
        cluster=splits if merges_in_cluster else plan.pairs.cluster,
        outer_grid=splits if plan.merges_globally else None,
        results=[
            split.Parts.types(plan.key_splits, per_query, plan.value_width)
            if plan.merges_globally
            else finished
        ],
        scratch=(
            pipeline([inputs.query], stages=plan.query_stages),
            pipeline([inputs.key], stages=plan.stages),
            pipeline([inputs.value], stages=plan.stages),
            Staging.scratch(plan.consumers, dtype, plan.staging_panels),
            split.scratch(plan.consumers) if merges_in_cluster else None,
        ),
    )(inputs)
    if plan.merges_globally:
        output, statistics = results.merge(inputs.softmax, sinks_of(operands))
        results = output[:, :, :T, :value_dim].swapaxes(1, 2).astype(dtype), statistics
    output, statistics = results
    return output, jax.tree.map(lambda x: x[:, :, :T], statistics)


def _kernel(plan: Plan, inputs: _Inputs, results: _Finished | split.Parts, *scratch: Ref) -> None:
    *pipelines, staging, merge = scratch
    streams = [inputs.query], [inputs.key], [inputs.value]
    queries, keys, values = map(Pipeline, streams, pipelines)
    shares = _Shares(plan, inputs.schedule)
    block = _Block(plan, inputs, shares, results, Pipelines(queries, keys, values), staging, merge)
    run_roles(
        plan.consumers,
        producers=[
            lambda: load_column_tiles(keys, shares, inputs.mask),
            lambda: load_column_tiles(values, shares, inputs.mask),
            lambda: load_row_tiles(queries, shares),
        ],
        consume=lambda warpgroup: with_accumulators(
            lambda output_acc: _Consumer(block, warpgroup, output_acc).run(), plan.value_width
        ),
    )


class _Consumer(MainLoop[Work]):
    def __init__(self, block: _Block, warpgroup: jax.Array, output_acc: Ref) -> None:
        self.block, self.staging = block, Staging(block.staging, warpgroup)
        self.has_one_item = block.plan.key_splits > 1
        super().__init__(block.pipelines, block.schedule, block.inputs.softmax, warpgroup, output_acc)

    def place(self, work: Work, i: Index) -> Place:
        row = jnp.maximum(work.row + self.warpgroup * ROWS, 0)
        place = Place(work.batch_index, work.head, row, work.spans.start + i)
        return self.block.inputs.mask.resolved(place, work.row)

    def score_steps(self, work: Work, place: Place) -> Callable[[jax.Array], jax.Array]:
        scoring = self.block.inputs.scoring
        loaded = scoring.load(place)
        return lambda products: scoring.scores(products, loaded, place).array

    def for_values(self, weights: jax.Array, place: Place) -> jax.Array:
        return Scoring.dropped(weights, self.block.inputs.scoring.kept(place))

    def masked(self, scores: jax.Array, work: Work, place: Place) -> jax.Array:
        return self.block.inputs.mask.apply(scores, place, work.spans)

    def masked_and_outgrowing(
        self, scores: jax.Array, row_max: jax.Array, work: Work, place: Place
    ) -> tuple[jax.Array, jax.Array]:
        # Before the mask's branch, so that it runs under a soft cap's tanh.
        rises = self.softmax.outgrows(scores, row_max)
        return self.masked(scores, work, place), rises

    def finish(self, work_index: jax.Array, carry: Carry) -> None:
        block, plan, work = self.block, self.block.plan, self.block.schedule.with_all_keys(work_index)
        row = work.row + self.warpgroup * ROWS
        output = block.inputs.scoring.made_up(self.output_so_far())
        partial, writes = (output, carry.row_max, carry.row_sums.sum(axis=1)), row >= 0
        if block.merge is not None:
            merger = split.Merger(block.merge, self.staging, self.softmax, self.warpgroup, plan.key_splits)
            partial, writes = merger.merge(work, *partial), writes & merger.is_owner
        store = block.results.store if isinstance(block.results, split.Parts) else self.store
        pl.when(writes)(lambda: store(work, row, *partial))

    def store(
        self, work: Work, row: jax.Array, output_acc: jax.Array, row_max: jax.Array, row_sum: jax.Array
    ) -> None:
        assert isinstance(self.block.results, _Finished)
        (output, saved), sinks = self.block.results, self.block.inputs.sinks
        sink = (
            None
            if sinks is None
            else sinks[broadcast_index(sinks, work.batch_index, output.shape[0]), work.head]
        )
        statistics = Statistics(row_max, row_sum)
        factor = across(statistics.normaliser(self.softmax.form.unit, sink), output_acc.shape[1])
        self.staging.store(output_acc * factor, output, work.batch_index, row, work.head)
        for ref, value in zip(saved, statistics, strict=True):
            write(ref.at[work.batch_index, work.head, pl.ds(row, ROWS)], value)

"""The paged kernel's inputs, shared memory and launch."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._cache.append import append_within_launch
from jax_cluster._ops.attention.kernel.tiles import round_up
from jax_cluster._ops.decode.kernel.paged import narrow, wide
from jax_cluster._ops.decode.kernel.paged.blanks import Blanks
from jax_cluster._ops.decode.kernel.paged.block import Block, Inputs
from jax_cluster._ops.decode.kernel.paged.mask import Drafts, Mask
from jax_cluster._ops.decode.kernel.paged.merge import merge
from jax_cluster._ops.decode.kernel.paged.plan import Plan, plan_of, size_obstacle
from jax_cluster._ops.decode.kernel.paged.planner import schedule
from jax_cluster._ops.decode.kernel.paged.results import Output, Partials
from jax_cluster._ops.decode.kernel.paged.rows import QueryStream
from jax_cluster._ops.decode.kernel.paged.scores import Scoring
from jax_cluster._ops.decode.kernel.paged.sequences import Sequences, sequences_of
from jax_cluster._ops.decode.new_tokens import appended
from jax_cluster._ops.decode.operands import Operands, Options, Results, operation_of, output_shape
from jax_cluster._pipeline.formats import Panels
from jax_cluster._pipeline.paged import PagedStream, PageTable
from jax_cluster._pipeline.pipeline import Pipeline, PipelineScratch
from jax_cluster._pipeline.registers import PANEL, ROWS
from jax_cluster._pipeline.roles import WARPGROUP, Tree, launch, run_roles
from jax_cluster._pipeline.streams import Stream
from jax_cluster._pipeline.widening import WidenedStream
from jax_cluster._runtime.dispatch import refuse_after_vmap


def decode(operands: Operands, options: Options) -> Results:
    plan = plan_of(operands, options)
    refuse_after_vmap(operation_of(operands), size_obstacle(operands, options, plan))
    x = appended(operands, options, append_within_launch)
    sequences, table = sequences_of(x, plan)
    inputs = _inputs(x, options, plan, sequences, table)
    most_partials = inputs.schedule.most_partials
    (partials,) = launch(
        functools.partial(_kernel, plan),
        name=f"decode_{plan.name}",
        consumers=plan.consumers,
        blocks=inputs.schedule.blocks,
        results=[Partials.types(plan, most_partials) if most_partials else None],
        scratch=_scratch(plan, inputs, x.query.dtype),
        approximate_math=True,
    )(inputs)
    merge(inputs.schedule, partials, Blanks.of(x, sequences, inputs.scoring.softmax), inputs.output)
    output, residual = inputs.output.arrays()
    results = Results(output.reshape(output_shape(x, options)), residual.reshape(x.query.shape[:3]))
    return results if operands.key is None else results._replace(k=x.k, v=x.v)


def _inputs(x: Operands, options: Options, plan: Plan, sequences: Sequences, table: PageTable) -> Inputs:
    scoring = Scoring.of(x, options, plan, len(sequences.tokens))
    drafts = None if x.draft_mask is None else Drafts.of(x, plan, sequences)
    return Inputs(
        QueryStream.of(x.query, plan.rows, plan.key_width),
        *_pool_streams(x, options, plan),
        schedule(x, options, plan, sequences, table),
        Mask(plan, x.window is not None, table, drafts),
        scoring,
        Output.of(x, options, plan, len(sequences.tokens), scoring.softmax.form.unit),
    )


def _pool_streams(x: Operands, options: Options, plan: Plan) -> tuple[list[Stream], list[Stream]]:
    """Those that the consumers read, and those that must be widened for them."""
    panels = functools.partial(Panels, plan.key_tile, box_rows=plan.paging.run)
    paged = functools.partial(PagedStream, axes=(3 if options.layout == "HND" else 2, 4), paging=plan.paging)
    as_values = functools.partial(panels, dtype=x.query.dtype, block_rows=ROWS, is_one_operand=True)
    pools = [(x.k, as_values(plan.key_width))]
    if x.v is not None:
        pools = [(x.k, panels(plan.key_width, x.query.dtype)), (x.v, as_values(plan.value_width))]
    if not plan.raw_stages:
        return [paged(pool, tile) for pool, tile in pools], []
    return [WidenedStream(None, tile) for _, tile in pools], [
        paged(pool, panels(round_up(tile.columns, 2 * PANEL), pool.dtype), is_read_by_threads=True)
        for pool, tile in pools
    ]


def _scratch(plan: Plan, inputs: Inputs, dtype: jnp.dtype) -> list[Tree]:
    scoring = plan.rows.blocks  # How many warpgroups multiply queries by keys.
    readers = [scoring, plan.consumers][-len(inputs.pools) :]
    return [
        Pipeline.scratch([inputs.query], stages=plan.query_stages, consumers=scoring),
        [
            Pipeline.scratch([stream], stages=stages, consumers=count)
            for stream, stages, count in zip(inputs.pools, plan.stages, readers, strict=True)
        ],
        [Pipeline.scratch([stream], stages=plan.raw_stages, consumers=1) for stream in inputs.raw_pools],
        (wide if plan.is_wide else narrow).scratch(plan, dtype),
    ]


def _kernel(
    plan: Plan,
    inputs: Inputs,
    partials: Partials | None,
    queries: PipelineScratch,
    pools: Sequence[PipelineScratch],
    raw_pools: Sequence[PipelineScratch],
    of_consumers: Tree,
) -> None:
    block = Block(
        plan,
        inputs,
        partials,
        Pipeline([inputs.query], queries),
        [Pipeline([stream], scratch) for stream, scratch in zip(inputs.pools, pools, strict=True)],
        [
            Pipeline([stream], scratch, starts_free=True)
            for stream, scratch in zip(inputs.raw_pools, raw_pools, strict=True)
        ],
    )

    @pl.when(inputs.schedule.count > 0)
    def _() -> None:
        run_roles(
            lax.axis_index(WARPGROUP),
            block.producers(),
            functools.partial((wide if plan.is_wide else narrow).consume, block, of_consumers),
            registers=plan.registers,
            one_producer_has_all_warps=bool(plan.raw_stages),
        )

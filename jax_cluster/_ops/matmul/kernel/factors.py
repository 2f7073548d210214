"""The streams of `a` and `b`, and the wgmmas that multiply their tiles.

The kernel computes the transposed tile, Cᵀ = BᵀAᵀ. Every operand is then a panel 128 bytes wide, which TMA can fill
from an array of any size, and the rows of A land on wgmma's flexible side, where 16 rows cost 16 and not 64.
"""

import dataclasses
import functools
from collections.abc import Sequence

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.schedule import ALONG_M, ALONG_N, Work
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._pipeline.formats import Panels, Slots, Tiled
from jax_cluster._pipeline.registers import PANEL
from jax_cluster._pipeline.streams import Corner, PairedStream, Stream
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref


def terms(plan: Plan, operands: Operands, height: int | None = None) -> list[tuple[Stream, Stream]]:
    """For each product in the sum, the streams of `a` and of `b`. All terms pass through the same slots.

    `height`, here and below, is one of the plan's `heights`. By default it is the whole tile's.
    """
    x, batch_shape = operands, operands.batch_shape
    factors = [(x.a, x.b), (x.a2, x.b2)][: plan.problem.terms]
    up = x.b2 if x.gated else None
    return [
        (_a_stream(plan, a, batch_shape, height), _b_stream(plan, b, up, batch_shape)) for a, b in factors
    ]


def corners(plan: Plan, work: Work, k: Index) -> tuple[Corner, Corner]:
    """Where the tiles of `a` and of `b` begin."""
    of_b = (work.column, k) if plan.problem.transpose_b else (k, work.column)
    of_a = (k, work.row) if plan.problem.transpose_a else (work.row, work.row_class, k)
    return (*work.batch_index, *of_a), (*work.batch_index, *of_b)


def start_product(
    plan: Plan,
    slots: Sequence[Slots],
    panel: Index,
    branch: int,
    slot: Index,
    accumulator: Ref,
    height: int | None = None,
) -> None:
    """Starts adding one slot's product for one panel of `b` to `accumulator`."""
    (a_slots, b_slots), problem = slots, plan.problem
    b = b_slots.panel(slot, 0, block=panel) if problem.transpose_b else b_slots.panel(slot, panel)
    b = b.at[branch] if problem.branches > 1 else b
    b = b if problem.transpose_b else b.transpose((1, 0))
    for span, (start, size) in enumerate(plan.row_spans):
        size = min(size, height or size)
        rows = pl.ds(start, size)
        if plan.a_is_tiled:
            a = a_slots.for_compute.at[slot, :, rows]
        elif plan.a_in_panels:
            a = a_slots.panel(slot, span)
        else:
            a = a_slots.panel(slot, 0).at[rows].transpose((1, 0))
        plgpu.wgmma(accumulator if size == plan.tile_m else accumulator.at[:, rows], b, a)


def _a_stream(plan: Plan, a: Ref, batch_shape: tuple[int, int], height: int | None) -> Stream:
    multicast = ALONG_N if plan.config.cluster_n > 1 else None
    stream = functools.partial(Stream, a, batch_shape=batch_shape, multicast=multicast)
    if plan.problem.transpose_a:
        return stream((Tiled if plan.a_is_tiled else Panels)(plan.tile_k, plan.tile_m, a.dtype))
    _, span_rows = plan.row_spans[0]
    return stream(
        Panels(plan.tile_m, plan.tile_k, a.dtype, box_rows=span_rows, loaded_rows=height), axes=(-3, -1)
    )


def _b_stream(plan: Plan, b: Ref, up: Ref | None, batch_shape: tuple[int, int]) -> Stream:
    tile = Panels(plan.tile_k, plan.tile_n, b.dtype, is_pair=up is not None)
    if plan.problem.transpose_b:
        tile = dataclasses.replace(tile, rows=plan.tile_n, columns=plan.tile_k, block_rows=PANEL)
    kind = Stream if up is None else functools.partial(PairedStream, second=up)
    return kind(b, tile, batch_shape=batch_shape, multicast=ALONG_M if plan.config.cluster_m > 1 else None)

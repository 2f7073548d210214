"""The streams of `a` and `b`, and the wgmmas that multiply their tiles.

The kernel computes the transposed tile, Cᵀ = BᵀAᵀ. Every operand is then a panel 128 bytes wide, which TMA can fill
from an array of any size, and the rows of A land on wgmma's flexible side, where 16 rows cost 16 and not 64. The
exception is a plan that `is_upright`.
"""

import functools
from collections.abc import Sequence

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.scales import Place
from jax_cluster._ops.matmul.kernel.schedule import ALONG_M, ALONG_N, Work
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._pipeline.codes import Codes
from jax_cluster._pipeline.formats import Panels, Slots, Stacked, Tiled, TileFormat
from jax_cluster._pipeline.registers import PANEL, ROWS
from jax_cluster._pipeline.streams import Corner, PairedStream, Stream
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

RIGHT_FACTORS = ("b", "b2")  # By branch.


def terms(plan: Plan, operands: Operands, height: int | None = None) -> list[tuple[Stream, ...]]:
    """For each product in the sum, the streams of `a`, of `b` and of any grids. All terms pass through the same slots.

    `height`, here and below, is one of the plan's `heights`. By default it is the whole tile's.
    """
    x, batch_shape = operands, operands.batch_shape

    def streams(term: Operands) -> tuple[Stream, ...]:
        a, b, up = (y.values if isinstance(y, Quantized) else y for y in (term.a, term.b, term.b2))
        grids = (
            Stream(getattr(getattr(term, name), tile.grid.field), tile, batch_shape=batch_shape)
            for name, tile in plan.grid_tiles
        )
        return _a_stream(plan, a, batch_shape, height), _b_stream(plan, b, up, batch_shape), *grids

    if x.a2 is None or x.b2 is None:
        return [streams(x)]
    return [streams(Operands(x.a, x.b)), streams(Operands(x.a2, x.b2))]


def corners(plan: Plan, work: Work, k: Index) -> list[Corner]:
    """Where each stream's tile begins."""
    of_b = (work.column, k) if plan.problem.transpose_b else (k, work.column)
    if plan.problem.b_itemsize < 1:  # Counted in bytes.
        of_b = of_b[0], of_b[1] >> 1
    of_a = (k, work.row) if plan.problem.transpose_a else (work.row, work.row_class, k)
    of_grids = (
        tile.corner(Place(work.row if name == "a" else work.column, k)) for name, tile in plan.grid_tiles
    )
    return [(*work.batch_index, *corner) for corner in (of_a, of_b, *of_grids)]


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
    (a_slots, b_slots, *_), problem = slots, plan.problem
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


def start_upright_product(slots: Sequence[Slots], row: Index, slot: Index, accumulator: Ref) -> None:
    """The same for 64 rows of `a`, with the columns of all branches side by side."""
    a, b = (x.panel(slot, 0) for x in slots[:2])
    plgpu.wgmma(accumulator, a.at[pl.ds(row, ROWS)], b.transpose((1, 0)))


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
    problem = plan.problem
    shape = (plan.tile_n, plan.tile_k) if problem.transpose_b else (plan.tile_k, plan.tile_n)
    tile: TileFormat
    if problem.codes is not None:
        tile = Codes(*shape, problem.codes, tiles=problem.branches)
    elif plan.is_upright:
        tile = Stacked(plan.tile_n * problem.branches, plan.tile_k, b.dtype, box_rows=plan.tile_n)
    else:
        tile = Panels(*shape, b.dtype, PANEL if problem.transpose_b else None, is_pair=up is not None)
    kind = Stream if up is None else functools.partial(PairedStream, second=up)
    # It is loaded first, so its fence serves the grids too.
    return kind(
        b,
        tile,
        batch_shape=batch_shape,
        multicast=ALONG_M if plan.config.cluster_m > 1 else None,
        is_read_by_threads=bool(problem.grids),
    )

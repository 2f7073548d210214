"""The second kernel, which joins the parts of each split tile of queries, in order. It also stores the blank rows."""

import jax
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged.blanks import Blanks
from jax_cluster._ops.decode.kernel.paged.results import Output, Partials
from jax_cluster._ops.decode.kernel.paged.schedule import Schedule
from jax_cluster._pipeline.registers import MATRIX, PER_ROW, ROWS, STRIP, across, read
from jax_cluster._pipeline.roles import BLOCK, launch
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index, unsigned_divmod

_COLUMNS = 32  # Of a block. Latency bounds the kernel, so many small blocks are quickest.
_Part = tuple[jax.Array, Statistics]


def merge(schedule: Schedule, partials: Partials | None, blanks: Blanks | None, output: Output) -> None:
    if partials is None and blanks is None:
        return
    launch(
        _kernel,
        name="decode_merge_parts",
        consumers=0,
        blocks=(schedule.most_partials or schedule.blocks) * output.plan.rows.blocks * _panels(output),
        results=[],
        scratch=[],
        approximate_math=True,
    )(schedule, partials, blanks, output)


def _panels(output: Output) -> int:
    return pl.cdiv(output.values.shape[1], _COLUMNS)


def _kernel(schedule: Schedule, partials: Partials | None, blanks: Blanks | None, output: Output) -> None:
    if partials is not None:
        _join_parts(schedule, partials, output)
    if blanks is not None:
        blanks.store(output)


def _join_parts(schedule: Schedule, partials: Partials, output: Output) -> None:
    """There is a block for each panel of each part. Those of the first part do the work, and the others end at once."""
    rows = output.plan.rows
    rest, panel = unsigned_divmod(lax.axis_index(BLOCK), _panels(output))
    number, block = unsigned_divmod(rest, rows.blocks)
    item, items_between_parts = schedule.item(number), output.heads // rows.heads

    def load(part: Index) -> _Part:
        where = pl.ds((number + part * items_between_parts) * rows.count + block * ROWS, ROWS)
        sums = read(partials.sums.at[where, pl.ds(panel * _COLUMNS, _COLUMNS)], MATRIX)
        per_row = (read(ref.at[where], PER_ROW) for ref in partials.statistics)
        return sums, Statistics(*per_row)

    def add(part: Index, so_far: _Part) -> _Part:
        both = so_far, load(part)
        merged, *_ = both[0][1].merge(both[1][1], output.unit)
        first, second = (
            sums * across(own.shrink_to(merged.row_max, output.unit), _COLUMNS) for sums, own in both
        )
        return first + second, merged

    is_first_part = (number < schedule.total[0]) & (item.parts > 1) & (item.part == 0)

    # No barrier follows, so a warp with no real row need not read its garbage.
    @pl.when(is_first_part & ptx.any_in_warp(across(rows.in_registers(block)[0], STRIP) < item.tokens))
    def _() -> None:
        output.store(item, block, panel * _COLUMNS, *lax.fori_loop(2, item.parts, add, add(1, load(0))))

"""The second kernel, which joins the parts of each split tile of queries, in order."""

import jax
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged.results import Output, Partials
from jax_cluster._ops.decode.kernel.paged.schedule import Schedule
from jax_cluster._pipeline.registers import MATRIX, PANEL, PER_ROW, ROWS, across, read
from jax_cluster._pipeline.roles import BLOCK, launch
from jax_cluster.primitives.scalar import Index, unsigned_divmod

_Part = tuple[jax.Array, Statistics]


def merge(schedule: Schedule, partials: Partials, output: Output) -> None:
    launch(
        _kernel,
        name="decode_merge_parts",
        consumers=0,
        blocks=schedule.most_partials * output.plan.rows.blocks * _panels(output),
        results=[],
        scratch=[],
        approximate_math=True,
    )(schedule, partials, output)


def _panels(output: Output) -> int:
    return pl.cdiv(output.values.shape[1], PANEL)


def _kernel(schedule: Schedule, partials: Partials, output: Output) -> None:
    """There is a block for each panel of each part. Those of the first part do the work, and the others end at once."""
    rows = output.plan.rows
    rest, panel = unsigned_divmod(lax.axis_index(BLOCK), _panels(output))
    number, block = unsigned_divmod(rest, rows.blocks)
    item, items_between_parts = schedule.item(number), output.heads // rows.heads

    def load(part: Index) -> _Part:
        where = pl.ds((number + part * items_between_parts) * rows.count + block * ROWS, ROWS)
        sums = read(partials.sums.at[where, pl.ds(panel * PANEL, PANEL)], MATRIX)
        per_row = (read(ref.at[where], PER_ROW) for ref in partials.statistics)
        return sums, Statistics(*per_row)

    def add(part: jax.Array, so_far: _Part) -> _Part:
        both = so_far, load(part)
        merged, *_ = both[0][1].merge(both[1][1], output.unit)
        first, second = (
            sums * across(own.shrink_to(merged.row_max, output.unit), PANEL) for sums, own in both
        )
        return first + second, merged

    @pl.when((item.parts > 1) & (item.part == 0) & (block * rows.block_tokens < item.tokens))
    def _() -> None:
        output.store(item, block, panel * PANEL, *lax.fori_loop(1, item.parts, add, load(0)))

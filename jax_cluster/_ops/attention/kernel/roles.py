"""Attention's launch, and the producers of the kernels that keep queries and stream keys."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jax_cluster._ops.attention.kernel.mask import Mask
from jax_cluster._ops.attention.kernel.plan import REGISTERS
from jax_cluster._ops.attention.kernel.schedule import Work
from jax_cluster._ops.attention.kernel.tiling import Place
from jax_cluster._pipeline import roles
from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.schedules import Schedule
from jax_cluster._pipeline.streams import broadcast_index

launch = functools.partial(roles.launch, approximate_math=True)


def run_roles(
    consumers: int, producers: Sequence[Callable[[], None]], consume: Callable[[jax.Array], None]
) -> None:
    roles.run_roles(lax.axis_index(roles.WARPGROUP), producers, consume, registers=REGISTERS[consumers])


def load_row_tiles(pipeline: Pipeline, schedule: Schedule[Work]) -> None:
    """Produces the tile that each work item keeps."""

    @pl.loop(0, schedule.count)
    def _(work_index: jax.Array) -> None:
        work = schedule[work_index]
        pipeline.fill(work_index, (work.batch_index, work.row, work.head, 0))


def load_column_tiles(pipeline: Pipeline, schedule: Schedule[Work], mask: Mask) -> None:
    """Produces the key or value tiles in each work item's span."""

    def load_work(work_index: jax.Array, step: jax.Array) -> jax.Array:
        work = schedule[work_index]
        head = broadcast_index(pipeline.streams[0].array, work.head, mask.tiling.heads, axis=2)

        @pl.loop(0, work.steps)
        def _(i: jax.Array) -> None:
            overall = step + i
            place = mask.resolved(
                Place(work.batch_index, work.head, work.row, work.spans.start + i), work.row
            )
            pipeline.fill(overall, (work.batch_index, place.column_tile * pipeline.tiles.rows, head, 0))

        return step + work.steps

    pipeline.close(lax.fori_loop(0, schedule.count, load_work, jnp.int32(0)))

"""Tiles of 8-bit numbers, which the producers' warpgroup widens to 16 bits on their way to the consumers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._pipeline.pipeline import Pipeline
from jax_cluster._pipeline.registers import MATRIX, PANEL, ROWS, split_columns
from jax_cluster._pipeline.streams import Stream
from jax_cluster.primitives.scalar import Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WidenedStream(Stream):
    """It has no array: its tiles come from `widen`."""

    @property
    def arrivals(self) -> int:
        return 1


def widen(raw: Pipeline, widened: Pipeline, step: Index) -> None:
    """As the one consumer of `raw`, whose stream `is_read_by_threads`, produces a step of `widened`."""
    raw.wait(step)
    written = widened.acquire(step)
    panels = widened.tiles.columns // PANEL
    for block in range(widened.tiles.rows // ROWS):
        for pair in range(pl.cdiv(panels, 2)):
            loaded = plgpu.load(
                raw.tiles.piece(raw.slot(step), block, pair), layout=plgpu.Layout.WGMMA_UPCAST_2X
            )
            for panel, half in zip(range(2 * pair, panels), split_columns(loaded, PANEL), strict=False):
                destination = widened.tiles.piece(widened.slot(step), block, panel)
                destination[...] = _converted(plgpu.layout_cast(half, MATRIX), destination.dtype)
    plgpu.commit_smem()
    plgpu.barrier_arrive(written)
    raw.release(step)


def _converted(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.dtype == jnp.float8_e4m3fn and dtype == jnp.bfloat16:  # A Hopper widens float8 only to float16.
        x = x.astype(jnp.float16).astype(jnp.float32)
    return x.astype(dtype)

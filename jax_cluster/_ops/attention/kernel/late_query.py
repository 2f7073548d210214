"""dQ = dS K in the backward kernel for narrow heads.

It needs both consumers' dS, so it is computed one step late, even across work items. The consumers then need not
run in lockstep. Each makes one panel of the tile, which TMA adds to a float32 buffer.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.key_block import CONSUMERS, KeyBlock
from jax_cluster._ops.attention.kernel.tiling import Tiling
from jax_cluster._pipeline.registers import PANEL, ROWS, with_accumulators
from jax_cluster._pipeline.staging import SUM_PANEL, Staging
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index, opaque_zero
from jax_cluster.primitives.smem import Ref, tiled_smem

NO_TILE = -1  # Is due in a block's first step.


def half(warpgroup: jax.Array, zero: Index) -> pl.Slice:
    """A consumer's half of a tile."""
    return pl.ds((warpgroup + zero) * ROWS, ROWS)


class LateQueryGradient:
    """One consumer's view. Phase i + 1 of the barrier: both halves of dS(i) are stored, and dS(i - 1) is read."""

    @staticmethod
    def scratch(tiling: Tiling, dtype: jax.typing.DTypeLike) -> tuple[pl.MemoryRef, plgpu.Barrier]:
        d_scores = tiled_smem((2, tiling.row_tile, tiling.column_tile), dtype)
        return d_scores, plgpu.Barrier(num_arrivals=CONSUMERS)

    def __init__(
        self, block: KeyBlock, sums: Ref, scratch: tuple[Ref, Ref], staging: Staging, warpgroup: jax.Array
    ) -> None:
        self._block, self._sums, self._staging, self._warpgroup = block, sums, staging, warpgroup
        self._d_scores, self._exchanged = scratch

    def open(self) -> None:
        plgpu.barrier_arrive(self._exchanged)

    def wait_for_peer(self) -> None:
        """Once in each step, before `put`."""
        plgpu.barrier_wait(self._exchanged)

    def put(self, step: jax.Array, d_scores: jax.Array) -> None:
        ptx.store_operand(self._d_scores.at[step & 1, half(self._warpgroup, opaque_zero(step))], d_scores)

    def add_previous(
        self,
        step: jax.Array,
        work_index: jax.Array,
        is_first_in_work: jax.Array,
        tile: Index,
        start_overlapped: Callable[[], int],
    ) -> None:
        """Adds the dQ of the step before, and releases its keys if it was the last to need them.

        `start_overlapped()` starts the wgmma groups under which the result is sent, and says how many.
        """
        follows_other_work = is_first_in_work & (work_index > 0)
        self._add(step - 1, work_index - follows_other_work.astype(jnp.int32), tile, start_overlapped)
        plgpu.barrier_arrive(self._exchanged)  # Sending dQ has committed this step's dS too.
        pl.when(follows_other_work)(lambda: self._block.keys.release(work_index - 1))

    def close(self, steps: jax.Array, tile: Index) -> None:
        self.wait_for_peer()
        self._add(steps - 1, self._block.schedule.count - 1, tile, lambda: 0)

    def _add(
        self, step: jax.Array, work_index: jax.Array, tile: Index, start_overlapped: Callable[[], int]
    ) -> None:
        keys, zero = self._block.keys, opaque_zero(step + 1)
        d_scores, slot = self._d_scores.at[(step & 1) + zero], keys.slot(work_index) + zero

        def multiply(d_query: Ref) -> jax.Array:
            if self._block.queries.tiles.rows == ROWS:  # The consumers divide the head's columns.
                left, right = d_scores, keys.tiles.panel(slot, self._warpgroup + zero)
            else:  # They divide the queries.
                left, right = d_scores.at[:, half(self._warpgroup, zero)], keys.tiles.panel(slot, 0)
            plgpu.wgmma(d_query, left.transpose((1, 0)), right)
            return plgpu.wgmma_accumulator_load(d_query, wait_n=start_overlapped())

        d_query = with_accumulators(multiply, PANEL)
        destination = self._sums.at[CONSUMERS * tile + self._warpgroup]
        if destination.shape != SUM_PANEL:
            destination = destination.at[pl.ds(zero, SUM_PANEL[0])]  # TMA drops the strips that overhang.
        self._staging.add_to(destination, d_query, predicate=jnp.not_equal(tile, NO_TILE))

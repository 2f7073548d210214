"""The consumers for values of up to 256 numbers: attention's main loop, with a warpgroup for each block of rows."""

from collections.abc import Callable

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.kernel.main_loop import Carry, MainLoop
from jax_cluster._ops.attention.kernel.tiling import Place
from jax_cluster._ops.attention.statistics import Statistics
from jax_cluster._ops.decode.kernel.paged import results
from jax_cluster._ops.decode.kernel.paged.block import Block
from jax_cluster._ops.decode.kernel.paged.plan import Plan
from jax_cluster._ops.decode.kernel.paged.schedule import Work
from jax_cluster._pipeline.registers import PANEL, ROWS, STRIP, across, with_accumulators
from jax_cluster.primitives.scalar import Index, unsigned_divmod
from jax_cluster.primitives.smem import Ref


def scratch(plan: Plan, dtype: jax.typing.DTypeLike) -> plgpu.Barrier:
    """It completes when the consumers have cleared a value tile."""
    return plgpu.Barrier(num_arrivals=plan.consumers)


def consume(block: Block, cleared: Ref, warpgroup: jax.Array) -> None:
    with_accumulators(lambda acc: _Consumer(block, cleared, warpgroup, acc).run(), block.plan.value_width)


class _Consumer(MainLoop[Work]):
    def __init__(self, block: Block, cleared: Ref, warpgroup: jax.Array, output_acc: Ref) -> None:
        self.block, self.cleared, self.mask = block, cleared, block.inputs.mask
        softmax = block.inputs.scoring.softmax
        super().__init__(block.pipelines, block.inputs.schedule, softmax, warpgroup, output_acc)

    def place(self, work: Work, i: Index) -> Place:
        return Place(work.sequence, work.head, self.warpgroup * ROWS, work.spans.start + i)

    def score_steps(self, work: Work, place: Place) -> Callable[[jax.Array], jax.Array]:
        return self.block.inputs.scoring.steps(work, self.warpgroup, place.column_tile)

    def masked(self, scores: jax.Array, work: Work, place: Place) -> jax.Array:
        return self.mask.apply(scores, work, self.warpgroup, place.column_tile)

    def masked_and_outgrowing(
        self, scores: jax.Array, row_max: jax.Array, work: Work, place: Place
    ) -> tuple[jax.Array, jax.Array]:
        """Unused slots and other sequences' rows have no say, so they cannot change even a result's last bit."""
        scores, (token, _) = (
            self.masked(scores, work, place),
            self.block.plan.rows.in_registers(self.warpgroup),
        )
        return scores, self.softmax.outgrows(scores, row_max, across(token, STRIP) < work.tokens)

    def open_work(self, work_index: jax.Array, step: jax.Array, pending: jax.Array | None) -> Carry:
        carry = super().open_work(work_index, step, pending)
        self.receive_values(self.schedule[work_index], 0, step)
        return carry

    def further_step(
        self, work_index: jax.Array, work: Work, first_step: jax.Array, i: jax.Array, carry: Carry
    ) -> Carry:
        carry = super().further_step(work_index, work, first_step, i, carry)
        self.receive_values(work, i, first_step + i)
        return carry

    def wait_for_values(self, step: jax.Array) -> None:
        """`receive_values` has, between two steps, when no product holds the registers or the turn."""

    def receive_values(self, work: Work, i: Index, step: jax.Array) -> None:
        tile, panels = work.spans.start + i, self.block.plan.value_width // PANEL
        self.values.wait(step)

        @pl.when(self.mask.has_unseen_slots(work, tile))
        def _() -> None:
            @pl.loop(self.warpgroup, self.key_tile // ROWS * panels, step=self.consumers)
            def _(number: jax.Array) -> None:
                block, panel = unsigned_divmod(number, panels)
                piece = self.values.tiles.piece(self.values.slot(step), block, panel)
                self.mask.clear_unseen_slots(piece, work, tile, block)

            plgpu.commit_smem()
            plgpu.barrier_arrive(self.cleared)
            plgpu.barrier_wait(self.cleared)

    def finish(self, work_index: jax.Array, carry: Carry) -> None:
        block, statistics = self.block, Statistics(carry.row_max, carry.row_sums.sum(axis=1))
        work, sums = self.schedule[work_index], self.output_so_far()
        results.finish(block.inputs.output, block.partials, work, self.warpgroup, 0, sums, statistics)

"""The persistent matmul kernel: one warp feeds a ring of operand tiles by TMA, and warpgroups multiply.

They compute the transposed tile, Cᵀ = BᵀAᵀ. Every operand is then a panel 128 bytes wide, which TMA can fill
from an array of any size, and the rows of A land on wgmma's flexible side, where 16 rows cost 16 and not 64.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.elementwise import Elementwise
from jax_cluster._ops.matmul.epilogue import Epilogue, EpilogueScratch, Sums, epilogue_scratch
from jax_cluster._ops.matmul.operands import Operands
from jax_cluster._ops.matmul.plan import KNOBS, PANEL, PRODUCER_REGISTERS, Plan
from jax_cluster._ops.matmul.tiles import ALONG_M, ALONG_N, PART, WARPGROUP, Schedule
from jax_cluster.primitives.cluster import cluster_sync
from jax_cluster.primitives.ring import Ring
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import SWIZZLE_BYTES, Ref, tiled_smem

Chore = Callable[[], None]
Product = Callable[[Index, Ref], None]  # Of a slot, into an accumulator.
_STRIP = 8  # Rows of a partial sum whose loads from a peer coalesce.


from jax_cluster.primitives.turns import Turns


class BarrierTurns:
    def __init__(self, barriers, warpgroup, count):
        self.mine, self.next = barriers.at[warpgroup], barriers.at[lax.rem(warpgroup + 1, count)]
        pl.when(warpgroup == count - 1)(self.give)

    def take(self):
        plgpu.barrier_wait(self.mine)

    def give(self):
        plgpu.barrier_arrive(self.next)

    def close(self):
        pass


class PrimedRing(Ring):
    def open(self):
        pass

    def acquire(self, item):
        slot = self.slot(item)
        pl.when(item >= self.stages)(lambda: plgpu.barrier_wait(self._empty.at[slot]))
        return self._full.at[slot]

    def drain_after(self, items):
        pl.loop(items, items + self.stages)(lambda i: (self.acquire(i), None)[1])


class Slots(NamedTuple):
    a: Ref  # [stages, rows, k], or transposed, or transposed in panels: [stages, panels, k, 64 rows].
    b: Ref  # [stages, panels, branches, k, 64 columns], or with the last two swapped.


class Scratch(NamedTuple):
    slots: Any  # The same bytes as `Slots` for TMA, as `Slots` for wgmma, and as the sums of a split tile.
    ring: Any
    epilogue: EpilogueScratch
    parts_met: Any
    skew: Any


def scratch_types(plan: Plan, operands: Operands) -> Scratch:
    problem, tile_k = plan.problem, plan.tile_k
    a_shape: tuple[int, ...] = (tile_k, plan.tile_m) if problem.transpose_a else (plan.tile_m, tile_k)
    a_shape = (plan.tile_m // PANEL, tile_k, PANEL) if plan.a_in_panels else a_shape
    b_panels = (plan.tile_n // PANEL, problem.branches)
    a = ((plan.stages, *a_shape), operands.a.dtype)
    b = ((plan.stages, *b_panels, PANEL, tile_k), operands.b.dtype)
    # Through an untiled view TMA takes an array of any size. It has the same bytes if it is one panel wide.
    untiled = functools.partial(plgpu.SMEM, transforms=(plgpu.SwizzleTransform(SWIZZLE_BYTES),))
    views: list[Any] = [
        Slots(untiled(*a) if a_shape[-1] == tile_k else tiled_smem(*a), untiled(*b)),
        Slots(tiled_smem(*a), tiled_smem(*b)),
    ]
    parts_met = None
    if plan.config.cluster_k > 1:
        views.append(plgpu.SMEM((*b_panels, plan.tile_m // _STRIP, PANEL, _STRIP), jnp.float32))
        parts_met = (
            plgpu.ClusterBarrier(collective_axes=(PART,), num_arrivals=plan.consumers),
            plgpu.Barrier(num_arrivals=plan.consumers),
        )
    copies = b_panels[0] * b_panels[1] + (plan.tile_m // PANEL if plan.a_in_panels else 1)
    ring = Ring.barriers(plan.stages, consumers=plan.consumers, copies=copies)
    if axes := _ring_axes(plan):
        ring = (
            ring[0],
            plgpu.ClusterBarrier(collective_axes=axes, num_arrivals=plan.consumers, num_barriers=plan.stages),
        )
    return Scratch(
        plgpu.RefUnion(*views),
        ring,
        epilogue_scratch(plan, operands),
        parts_met,
        plgpu.Barrier()
        if KNOBS.get("skew")
        else plgpu.Barrier(num_barriers=plan.consumers)
        if KNOBS.get("turns") == 2
        else None,
    )


def _ring_axes(plan: Plan) -> tuple[str, ...]:
    sizes = {ALONG_M: plan.config.cluster_m + KNOBS.get("pair1", 0), ALONG_N: plan.config.cluster_n}
    return tuple(axis for axis, size in sizes.items() if size > 1)


def kernel(
    plan: Plan,
    activation: Elementwise | None,
    batch_shape: tuple[int, int],
    operands: Operands,
    results: Sequence[Ref],
    scratch: Scratch,
) -> None:
    warpgroup = lax.axis_index(WARPGROUP)
    schedule, ring = Schedule(plan, batch_shape), (Ring if KNOBS.get("open") else PrimedRing)(scratch.ring)
    ring.skew = scratch.skew
    for_tma, *_ = scratch.slots

    @pl.when(warpgroup == plan.consumers)
    def _producer() -> None:
        if registers := PRODUCER_REGISTERS[plan.consumers]:
            plgpu.set_max_registers(registers, action="decrease")
        plgpu.warp_map(
            lambda warp: pl.when(warp == 0)(lambda: produce(plan, schedule, ring, operands, for_tma))
        )

    @pl.when(warpgroup < plan.consumers)
    def _consumer() -> None:
        ring.open()
        if plan.consumer_registers:
            plgpu.set_max_registers(plan.consumer_registers, action="increase")
        epilogue = Epilogue(plan, activation, operands, results, scratch.epilogue, warpgroup)
        consume = consume_split_tile if plan.config.cluster_k > 1 else consume_tiles
        if KNOBS.get("skew"):
            pl.when(warpgroup == plan.consumers - 1)(lambda: plgpu.barrier_wait(scratch.skew))
        ring.turns = Turns(warpgroup, plan.consumers if KNOBS.get("turns") == 1 else 1)
        if KNOBS.get("turns") == 2:
            ring.turns = BarrierTurns(scratch.skew, warpgroup, plan.consumers)
        consume(plan, schedule, ring, scratch, epilogue)
        ring.turns.close()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def produce(plan: Plan, schedule: Schedule, ring: Ring, operands: Operands, slots: Slots) -> None:
    problem, config = plan.problem, plan.config
    terms = [(operands.a, [operands.b, operands.b2][: problem.branches]), (operands.a2, [operands.b2])]

    @pl.loop(0, schedule.count)
    def _tile(t: jax.Array) -> None:
        tile = schedule[t]
        # A class of rows starts as far before 0 as its rows are past a cache line. TMA reads zeros there.
        first_k = (tile.split * config.cluster_k + schedule.part) * (plan.steps * plan.tile_k)
        first_k -= tile.row_class * (problem.k % plan.tile_k) & (plan.tile_k - 1)

        def load(term: int, step: jax.Array) -> None:
            item = (t * problem.terms + term) * plan.steps + step
            if not KNOBS.get("nozigzag"):
                step = jnp.where(t & 1 == 1, plan.steps - 1 - step, step)  # Start on what L2 has just seen.
            (a, bs), k = terms[term], pl.ds(first_k + step * plan.tile_k, plan.tile_k)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ring.acquire(item))
            copy_a = functools.partial(copy, collective_axes=ALONG_N if config.cluster_n > 1 else None)
            copy_b = functools.partial(copy, collective_axes=ALONG_M if config.cluster_m > 1 else None)
            slot = ring.slot(item)
            for panel in range(plan.tile_n // PANEL):
                columns = pl.ds(tile.column + panel * PANEL, PANEL)
                window = (columns, k) if problem.transpose_b else (k, columns)
                for branch, b in enumerate(bs):
                    copy_b(b.at[*tile.entry(b), *window], slots.b.at[slot, panel, branch])
            if plan.a_in_panels:
                for panel in range(plan.tile_m // PANEL):
                    copy_a(
                        a.at[*tile.entry(a), k, pl.ds(tile.row + panel * PANEL, PANEL)],
                        slots.a.at[slot, panel],
                    )
            else:
                rows = pl.ds(tile.row, plan.tile_m)
                of_a = (k, rows) if problem.transpose_a else (rows, tile.row_class, k)
                copy_a(a.at[*tile.entry(a), *of_a], slots.a.at[slot])

        for term in range(problem.terms):
            pl.loop(0, plan.steps)(functools.partial(load, term))

    if plan.pair > 1:
        ring.drain() if KNOBS.get("open") else ring.drain_after(schedule.count * plan.items)


def consume_tiles(plan: Plan, schedule: Schedule, ring: Ring, scratch: Scratch, epilogue: Epilogue) -> None:
    """A finished tile waits in registers, rounded, and is stored under the first steps of the next."""
    _, slots = scratch.slots

    def stores(t: Index, held: list[jax.Array]) -> list[Chore]:
        tile = schedule[t]
        return [
            functools.partial(epilogue.store, tile, *store) for store in zip(epilogue.held, held, strict=True)
        ]

    def one_tile(t: jax.Array, held: list[jax.Array]) -> list[jax.Array]:
        tile = schedule[t]
        chores: list[Chore] = [
            functools.partial(pl.when(t > 0), store) for store in stores(jnp.maximum(t - 1, 0), held)
        ]
        if scratch.epilogue.inputs_arrived is not None:
            chores.append(lambda: epilogue.fetch_inputs(tile))
        scalars = epilogue.read_scalars(tile)
        return epilogue.finish(tile, multiply(plan, ring, slots, t, chores), scalars)

    held = lax.fori_loop(0, schedule.count, one_tile, epilogue.nothing_held())
    for store in stores(schedule.count - 1, held):
        store()


def consume_split_tile(
    plan: Plan, schedule: Schedule, ring: Ring, scratch: Scratch, epilogue: Epilogue
) -> None:
    """Each block of the cluster sums its part of K. Then it adds up, in a fixed order, its share of the rows."""
    (_, slots, partial_sums), (parts_met, ring_unused) = scratch.slots, scratch.parts_met
    panels = [lax.axis_index(WARPGROUP) * plan.panels + panel for panel in range(plan.panels)]
    branches, strips, share = range(plan.problem.branches), plan.tile_m // _STRIP, plan.stored_rows // _STRIP
    # Where the strips do not divide evenly the last shares overlap, and both blocks store the same bits.
    first_strip = jnp.minimum(schedule.part * share, strips - share)
    tile = schedule[0]
    tile = tile._replace(row=tile.row + first_strip * _STRIP)
    epilogue.fetch_inputs(tile)
    scalars = epilogue.read_scalars(tile)
    sums = multiply(plan, ring, slots, 0, [])

    plgpu.barrier_arrive(ring_unused)
    plgpu.barrier_wait(ring_unused)
    for panel, panel_sums in zip(panels, sums, strict=True):
        for branch in branches:
            for strip in range(strips):
                partial_sums[panel, branch, strip] = panel_sums[branch][
                    :, strip * _STRIP : (strip + 1) * _STRIP
                ]
    cluster_sync(parts_met)

    def share_of(part: int, panel: jax.Array, branch: int) -> jax.Array:
        peer = plgpu.cluster_ref(partial_sums, {PART: part})
        refs = [peer.at[panel, branch, first_strip + strip] for strip in range(share)]
        return jnp.concatenate(
            [plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False) for ref in refs], axis=1
        )

    def total(panel: jax.Array, branch: int) -> jax.Array:
        return functools.reduce(
            lax.add, (share_of(part, panel, branch) for part in range(plan.config.cluster_k))
        )

    epilogue.finish(tile, [[total(panel, branch) for branch in branches] for panel in panels], scalars)
    cluster_sync(parts_met)  # A block's shared memory must outlive its peers' reads.


def multiply(plan: Plan, ring: Ring, slots: Slots, t: Index, chores: Sequence[Chore]) -> Sums:
    """This consumer's sums for the block's t-th tile. It does the chores meanwhile."""
    branches = plan.problem.branches
    # Without the barrier ptxas hoists the descriptors out of the loop, and spills them.
    first_item = lax.optimization_barrier(jnp.int32(t * plan.items))
    products = [
        functools.partial(_issue, plan, slots, panel, branch)
        for panel in range(plan.panels)
        for branch in range(branches)
    ]
    summed = _sum_with_promotion if plan.problem.promotes else _sum_in_accumulators
    sums = summed(plan, ring, first_item, products, chores)
    return [sums[i : i + branches] for i in range(0, len(sums), branches)]


def _issue(plan: Plan, slots: Slots, panel: int, branch: int, slot: Index, acc: Ref) -> None:
    """Starts adding one slot's product for one panel of `b` to `acc`."""
    b = slots.b.at[slot, lax.axis_index(WARPGROUP) * plan.panels + panel, branch]
    b = b if plan.problem.transpose_b else b.transpose((1, 0))
    if plan.a_in_panels:
        for rows in range(plan.tile_m // PANEL):
            plgpu.wgmma(acc.at[:, pl.ds(rows * PANEL, PANEL)], b, slots.a.at[slot, rows])
    else:
        a = slots.a.at[slot]
        plgpu.wgmma(acc, b, a if plan.problem.transpose_a else a.transpose((1, 0)))


def _sum_in_accumulators(
    plan: Plan, ring: Ring, first_item: jax.Array, products: Sequence[Product], chores: Sequence[Chore]
) -> list[jax.Array]:
    """One chore runs under the wgmmas of each of the first steps."""
    # With a second consumer to keep the tensor cores busy, waiting for each step frees its slot sooner.
    lags = KNOBS.get("lag", True)
    wgmmas = len(products) * (plan.tile_m // PANEL if plan.a_in_panels else 1)

    def run(*accs: Ref) -> list[jax.Array]:
        def step(index: Index, chore: Chore = lambda: None) -> None:
            item = first_item + index
            ring.wait(item)
            for product, acc in zip(products, accs, strict=True):
                product(ring.slot(item), acc)
            if skew := KNOBS.get("skew"):
                plgpu.barrier_arrive(
                    ring.skew, predicate=(item == skew - 1) & (lax.axis_index(WARPGROUP) == 0)
                )
            chore()
            plgpu.wgmma_wait(wgmmas if lags else 0)
            if lags:
                pl.when(index > 0)(lambda: ring.release(item - 1))
            else:
                ring.release(item)

        for index, chore in enumerate(chores[: plan.items]):
            step(index, chore)
        if len(chores) < plan.items:
            pl.loop(len(chores), plan.items)(step)
        for chore in chores[plan.items :]:
            chore()
        sums = [acc[...] for acc in accs]
        if lags:
            ring.release(first_item + plan.items - 1)
        return sums

    return pl.run_scoped(run, *[plgpu.ACC((PANEL, plan.tile_m), jnp.float32)] * len(products))


def _sum_with_promotion(
    plan: Plan, ring: Ring, first_item: jax.Array, products: Sequence[Product], chores: Sequence[Chore]
) -> list[jax.Array]:
    """The float8 tensor cores keep about 14 bits of a sum, so each step's is added to a float32 total."""
    shape = PANEL, plan.tile_m

    def step(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        item, totals = first_item + index, list(totals)

        def partial_sum(product: Product, acc: Ref) -> jax.Array:
            ring.turns.take()
            product(ring.slot(item), acc)
            ring.turns.give()
            return acc[...]

        ring.wait(item)
        for i, product in enumerate(products):
            partial = pl.run_scoped(functools.partial(partial_sum, product), plgpu.ACC(shape, jnp.float32))
            if product is products[-1]:
                ring.release(item)
            totals[i] = lax.optimization_barrier(totals[i] + partial)
        return totals

    for chore in chores:  # Unrolling steps around them would spill.
        chore()
    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
    return lax.fori_loop(0, plan.items, step, [zeros] * len(products))

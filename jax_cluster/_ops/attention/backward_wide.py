"""The backward kernel for heads wider than 128, whose dK and dV do not fit in one warpgroup's registers.

Both consumers work on the same 64 keys, and each adds half of dQ's panels.

    value consumer:  S -> P -> dV        dS ---+--> dQ
                                         ^     |
    key consumer:    dP -----------------+     +--> dK -> dQ
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.attention.gradients import Inputs
from jax_cluster._ops.attention.key_jobs import KeyJobs, Sums
from jax_cluster._ops.attention.mask import Place
from jax_cluster._ops.attention.roles import launch, run_roles
from jax_cluster._ops.attention.schedule import Job
from jax_cluster._ops.attention.tiles import MATRIX, PANEL, ROWS, STRIP, Staging, dot_rows
from jax_cluster.primitives import ptx
from jax_cluster.primitives.scalar import Index, opaque_zero
from jax_cluster.primitives.smem import Ref, tiled_smem

KEY_TILE = ROWS
SUM_SHAPE = (PANEL // STRIP, ROWS, STRIP)


def widths(key_width: int, value_width: int) -> tuple[int, int, int]:
    """The key's and the value's width, and the query tile. Each consumer adds a panel of dQ, or two."""
    return max(key_width, 3 * PANEL), value_width, ROWS


def run(inputs: Inputs, sums: Sums, key_width: int, value_width: int) -> tuple[jax.Array, jax.Array]:
    """dK and dV. Adds to `sums`."""
    tiling, key, value = inputs.mask.tiling, inputs.key.array, inputs.value.array
    return launch(
        functools.partial(_kernel, key_width, value_width),
        name=f"backward_{ROWS}x{KEY_TILE}{'_keys' if sums.query is None else ''}",
        consumers=2,
        blocks=inputs.schedule.blocks,
        results=(jax.ShapeDtypeStruct(key.shape, key.dtype), jax.ShapeDtypeStruct(value.shape, key.dtype)),
        scratch=(
            KeyJobs.scratch(tiling, key_width, value_width, key.dtype, key_stages=1),
            Staging.scratch(1, key.dtype),
            Staging.scratch(1, key.dtype, panels=1),
            tiled_smem((1, KEY_TILE, ROWS), key.dtype),
            plgpu.Barrier(),
            plgpu.Barrier(),
        ),
    )(inputs, sums)


def _kernel(
    key_width: int, value_width: int, inputs: Inputs, sums: Sums, d_key: Ref, d_value: Ref, *scratch: Any
) -> None:
    rings, *exchange = scratch
    jobs = KeyJobs(inputs, rings)
    consumers = _Consumers(jobs, sums, key_width // PANEL, *exchange)

    def consume(warpgroup: jax.Array) -> None:
        jobs.open()
        pl.when(warpgroup == 0)(
            lambda: consumers.run(consumers.value_step, consumers.store_value, d_value, value_width)
        )
        pl.when(warpgroup == 1)(
            lambda: consumers.run(consumers.key_step, consumers.store_key, d_key, key_width)
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    run_roles(2, jobs.producers, consume)


class _Panel(NamedTuple):
    number: jax.Array
    values: jax.Array


class _Consumers:
    """dP and dS have one buffer each: neither consumer writes again before it has had the other's answer."""

    def __init__(self, jobs: KeyJobs, sums: Sums, key_panels: int, *scratch: Any) -> None:
        self.jobs, self.inputs, self.sums, self.key_panels = jobs, jobs.inputs, sums, key_panels
        key_staging, value_staging, self.d_scores, self.has_d_probabilities, self.has_d_scores = scratch
        self.key_staging, self.value_staging = Staging(key_staging, 0), Staging(value_staging, 0)

    def run(self, take_step: Any, store: Any, gradient: Ref, width: int) -> None:
        jobs = self.jobs

        def run_job(turn: jax.Array, first_step: jax.Array, total: Ref) -> jax.Array:
            job = jobs.job(turn)
            jobs.keys.wait(turn)
            jobs.values.wait(turn)
            late = None
            if self.sums.query is not None:
                zeros = plgpu.layout_cast(jnp.zeros((ROWS, PANEL), jnp.float32), MATRIX)
                late = _Panel(jobs.tile_number(jobs.place(job, 0)) * self.key_panels, zeros)
            step = lambda i, late: take_step(job, jobs.place(job, i), first_step + i, total, late)
            late = lax.fori_loop(0, jobs.steps(job), step, late)
            jobs.keys.release(turn)
            jobs.values.release(turn)
            self.add_to_query(late)
            store(total[...], gradient, job)
            return first_step + jobs.steps(job)

        def with_sum(turn: jax.Array, step: jax.Array) -> jax.Array:
            return pl.run_scoped(
                functools.partial(run_job, turn, step), plgpu.ACC((ROWS, width), jnp.float32)
            )

        lax.fori_loop(0, jobs.count, with_sum, jnp.int32(0))

    def value_step(self, job: Job, place: Place, step: jax.Array, value_sum: Ref, late: Any) -> Any:
        jobs, inputs, zero, dtype = self.jobs, self.inputs, opaque_zero(step), self.d_scores.dtype
        slot = jobs.queries.slot(step) + zero

        def multiply(products: Ref) -> jax.Array:
            dot_rows(products, jobs.keys.panels(zero), jobs.queries.panels(slot))
            self.add_to_query(late)
            jobs.d_outputs.wait(step)  # A branch, which keeps the additions before the wait for the product.
            return products[...]

        jobs.queries.wait(step)
        bias = inputs.softmax.load_bias(place)
        products = pl.run_scoped(multiply, plgpu.ACC((ROWS, ROWS), jnp.float32))
        probabilities, slopes = inputs.probabilities(products, bias, jobs.levels(slot), place, job.spans)
        jobs.d_outputs.weigh(value_sum, probabilities.astype(dtype), slot)
        plgpu.barrier_wait(self.has_d_probabilities)
        cotangents = self.key_staging.read_strips()
        self.d_scores[0] = (slopes * cotangents).astype(dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.has_d_scores)
        jobs.queries.release(step)
        if self.sums.bias is not None:
            inputs.add_to_bias(self.sums.bias, probabilities * cotangents, place)
        plgpu.wgmma_wait(0)
        jobs.d_outputs.release(step)
        if late is None:
            return None
        if self.key_panels == 4:
            self.add_to_query(self.query_panel(place, zero, 3))
        late = self.query_panel(place, zero, 2)
        return late._replace(
            values=late.values + 0.0
        )  # A copy: ptxas would await the next product to read it.

    def key_step(self, job: Job, place: Place, step: jax.Array, key_sum: Ref, late: Any) -> Any:
        jobs, zero = self.jobs, opaque_zero(step)
        slot = jobs.queries.slot(step) + zero

        def multiply(d_probabilities: Ref) -> jax.Array:
            d_probabilities[...] = jobs.offsets(slot)
            dot_rows(d_probabilities, jobs.values.panels(zero), jobs.d_outputs.panels(slot))
            jobs.queries.wait(step)  # A branch, which keeps the additions behind the product.
            self.add_to_query(late)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last job's dK left through the same buffer.
            return d_probabilities[...]

        jobs.d_outputs.wait(step)
        self.key_staging.write_strips(pl.run_scoped(multiply, plgpu.ACC((ROWS, ROWS), jnp.float32)))
        plgpu.barrier_arrive(self.has_d_probabilities)
        jobs.d_outputs.release(step)
        plgpu.barrier_wait(self.has_d_scores)
        d_scores = plgpu.load(self.d_scores.at[0], layout=MATRIX)

        def start_key_product() -> int:
            jobs.queries.weigh(key_sum, d_scores, slot)
            return 1

        if late is None:
            start_key_product()
        else:
            self.add_to_query(self.query_panel(place, zero, 0, start_key_product))
        plgpu.wgmma_wait(0)
        jobs.queries.release(step)
        return None if late is None else self.query_panel(place, zero, 1)

    def query_panel(self, place: Place, zero: Index, panel: int, meanwhile: Any = lambda: 0) -> _Panel:
        """One panel of a step's dQ. `meanwhile()` starts more wgmma groups, and says how many."""

        def multiply(part: Ref) -> jax.Array:
            plgpu.wgmma(part, self.d_scores.at[zero].transpose((1, 0)), self.jobs.keys.panel(zero, panel))
            return plgpu.wgmma_accumulator_load(part, wait_n=meanwhile())

        values = pl.run_scoped(multiply, plgpu.ACC((ROWS, PANEL), jnp.float32))
        return _Panel(self.jobs.tile_number(place) * self.key_panels + panel, values)

    def add_to_query(self, panel: _Panel | None) -> int:
        """Straight from registers, since no shared memory is left. That is slow, so it runs under a product."""
        if panel is not None:
            ptx.add_to_global(self.sums.query.at[panel.number], panel.values)
        return 0

    def store_value(self, total: jax.Array, d_value: Ref, job: Job) -> None:
        self.value_staging.store(total, d_value, job.batch, job.row, job.head)

    def store_key(self, total: jax.Array, d_key: Ref, job: Job) -> None:
        self.key_staging.store(
            total * self.inputs.softmax.scale(job.batch), d_key, job.batch, job.row, job.head
        )

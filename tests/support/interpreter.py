"""Runs the real Pallas kernels on a CPU, with race detection.

It does not notice a missing `wgmma_wait`, does not check wgmma's reads for races (a wrong value shows them),
and cannot run distributed shared memory. Inline PTX is skipped.
"""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._ops.matmul.kernel.step_scales import StepPowers
from jax_cluster._pipeline import codes
from jax_cluster.primitives import ptx
from tests.support import interpreter_patches

# Outside pytest too: with few cores, the warpgroups would wait for ever for a thread. JAX reads it when it starts.
os.environ.setdefault("PJRT_NPROC", "16")


def _gather(destination, rows, sources, first, column):
    height, width = destination.shape
    taken = rows[...][sources[...].at[first + jnp.arange(height)].get(mode="clip")]
    destination[...] = taken.at[:, column + jnp.arange(width)].get(mode="fill", fill_value=0)
    plgpu.commit_smem()


def _store_rows(destination, rows, column, value):
    """A row at a time, so that the race detector sees just those that are stored."""

    @pl.loop(0, len(rows))
    def _(i):
        @pl.when(rows[i, 0] >= 0)
        def _():
            if destination.ndim == 1:
                destination[rows[i, 0]] = value[i, 0]
                return
            for first in range(0, destination.shape[1], 32):  # A slice of a ref must not overhang it.
                width = min(value.shape[1], destination.shape[1] - first)
                where = destination.at[rows[i, 0], pl.ds(first, width)]
                pl.when(column == first)(lambda: where.set(value[i, :width]))


def _load_rows(source, rows, column, width):
    """Whatever overhangs is NaN, or the lowest integer."""
    columns = (column + jnp.arange(width)) * (source.shape[1] > 1)
    return source[...].at[rows[:, :1], columns].get(mode="fill", wrap_negative_indices=False)


def _clear_rows(panel, first):
    panel[...] = jnp.where(jnp.arange(panel.shape[0])[:, None] < first, panel[...], 0)


def _store_records(destination, rows, *columns):
    records = jnp.stack(columns, axis=1)
    pl.loop(0, (rows >= 0).sum())(lambda i: destination.at[rows[i], : len(columns)].set(records[i]))


def _load_codes(load, panel, row, column):
    whole = (
        jax.lax.bitcast_convert_type(panel[...], load.dtype).reshape(panel.shape[0], -1).astype(jnp.float32)
    )
    unit = load.unit * (2 if load.unit == 2.0**-126 else 1)  # See `_halved_powers`.
    values = (jax.lax.dynamic_slice(whole, (row, column), (64, 64)) + load.excess) * unit
    return (values.T if load.transposes else values).astype(load.wide)


def _halved_powers(*args, of_part=StepPowers.of_part):
    """XLA's CPU flushes subnormal numbers, and a GPU's bfloat16 product does not. So those codes come doubled."""
    return of_part(*args) * 0.5


_INLINE_PTX = {
    "start_gather": _gather,
    "clear_rows": _clear_rows,
    "load_rows": _load_rows,
    "store_rows": _store_rows,
    "store_records": _store_records,
    "store_entries": lambda destination, rows, value: _store_rows(destination, rows, 0, value),
}


def interpreted(fn):
    """`jax.jit(fn)` with its kernels interpreted. A race fails the test."""

    @functools.wraps(fn)
    def run(*args):
        params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
        interpreter_patches.install()
        gpu_callbacks.reset_gpu_interpret_mode_state()
        interpreter_patches.kernel_races.clear()
        cpu = jax.devices("cpu")[0]
        inline_ptx = mock.patch.multiple(ptx, **_INLINE_PTX)
        code_loads = mock.patch.object(codes, "load_codes", _load_codes)
        powers = mock.patch.object(StepPowers, "of_part", _halved_powers)
        with plgpu.force_gpu_interpret_mode(params), jax.default_device(cpu), inline_ptx, code_loads, powers:
            result = jax.block_until_ready(jax.jit(lambda *args: fn(*args))(*jax.device_put(args, cpu)))
            jax.effects_barrier()
        assert interpreter_patches.kernel_races, "no kernel ran"
        assert not any(state.races_found for state in interpreter_patches.kernel_races), (
            "race: see the output"
        )
        return result

    return run

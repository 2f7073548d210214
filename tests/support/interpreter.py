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
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster.primitives import ptx
from tests.support import interpreter_patches

# Outside pytest too: with few cores, the warpgroups would wait for ever for a thread. JAX reads it when it starts.
os.environ.setdefault("PJRT_NPROC", "16")


def _gather(destination, rows, sources, first, column):
    height, width = destination.shape
    taken = rows[...][sources[...].at[first + jnp.arange(height)].get(mode="clip")]
    destination[...] = taken.at[:, column + jnp.arange(width)].get(mode="fill", fill_value=0)
    plgpu.commit_smem()


def interpreted(fn):
    """`jax.jit(fn)` with its kernels interpreted. A race fails the test."""

    @functools.wraps(fn)
    def run(*args):
        params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
        interpreter_patches.install()
        gpu_callbacks.reset_gpu_interpret_mode_state()
        interpreter_patches.kernel_races.clear()
        cpu = jax.devices("cpu")[0]
        gathering = mock.patch.object(ptx, "start_gather", _gather)
        with plgpu.force_gpu_interpret_mode(params), jax.default_device(cpu), gathering:
            result = jax.block_until_ready(jax.jit(lambda *args: fn(*args))(*jax.device_put(args, cpu)))
            jax.effects_barrier()
        assert interpreter_patches.kernel_races, "no kernel ran"
        assert not any(state.races_found for state in interpreter_patches.kernel_races), (
            "race: see the output"
        )
        return result

    return run

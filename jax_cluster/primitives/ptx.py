"""The instructions that Pallas has no call for. This is the only inline PTX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from jax_cluster.primitives.scalar import Index

WARPGROUP_THREADS = 128


def _named_barrier(instruction: str, barrier_id: Index, warpgroups: int) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT,))
    def emit(_: object, barrier: object) -> None:
        text = f"{instruction} $0, {warpgroups * WARPGROUP_THREADS};"
        mosaic.inline_ptx(text, barrier.registers.item(), convergent=True)  # type: ignore[attr-defined]

    emit(jnp.int32(barrier_id))


def named_barrier_sync(barrier_id: Index, warpgroups: int) -> None:
    """Arrives on one of the block's 16 hardware barriers, and waits until `warpgroups` have."""
    _named_barrier("bar.sync", barrier_id, warpgroups)


def named_barrier_arrive(barrier_id: Index, warpgroups: int) -> None:
    """Like `named_barrier_sync`, without waiting."""
    _named_barrier("bar.arrive", barrier_id, warpgroups)


def add_to_global(destination: Any, value: jax.Array) -> None:
    """Atomically adds a float32 array in the WGMMA layout to global memory.

    It adds two columns per instruction, where `plgpu.atomic_add` adds one and so touches each sector twice.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA))
    def add_pairs(_: object, ref: Any, array: Any) -> None:
        for pair, index in zip(array.registers.flat, array.layout.thread_idxs(array.shape), strict=True):
            address = mosaic.memref_ptr(mosaic.memref_slice(ref, index))
            halves = (vector.extract(pair, [], [i]) for i in range(2))
            mosaic.inline_ptx("red.relaxed.gpu.global.add.v2.f32 [$0], {$1, $2};", address, *halves)

    add_pairs(destination, value)

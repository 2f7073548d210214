"""The instructions that Pallas has no call for. This is the only inline PTX."""

import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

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

"""Cooperation between the blocks of a cluster."""

from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster.primitives.smem import Ref


def cluster_sync(barrier: Ref) -> None:
    """Meets the other warpgroups on a `ClusterBarrier`. Earlier shared-memory stores are then visible to them.

    Nothing syncs a cluster at exit, so call it once more before leaving if a peer may still be reading.
    """
    plgpu.commit_smem()  # Syncs the warpgroup first: only a few of its threads arrive on the barrier.
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)

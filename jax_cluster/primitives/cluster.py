"""Cooperation between the blocks of a cluster."""

from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._hardware import DeviceInfo
from jax_cluster.primitives.smem import Ref

# A cluster must fit in one processing cluster (GPC). These differ in size from chip to chip, so larger clusters
# strand a few SMs in each. Pairs never do, because SMs come in twos.
_USABLE_BY_LARGE_CLUSTERS = 0.91


def resident_clusters(device: DeviceInfo, size: int) -> int:
    """How many clusters of `size` blocks, one to an SM, can be counted on to run at once."""
    usable = device.sm_count if size <= 2 else int(device.sm_count * _USABLE_BY_LARGE_CLUSTERS)
    return max(1, usable // size)


def cluster_sync(barrier: Ref) -> None:
    """Meets the other warpgroups on a `ClusterBarrier`. Earlier shared-memory stores are then visible to them.

    Nothing syncs a cluster at exit, so call it once more before leaving if a peer may still be reading.
    """
    plgpu.commit_smem()  # Syncs the warpgroup first: only a few of its threads arrive on the barrier.
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)

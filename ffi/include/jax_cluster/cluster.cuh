// Thread block clusters.
#pragma once

#include <cstdint>

namespace jax_cluster {

// This block's index in its cluster.
__device__ inline uint32_t ClusterRank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Releases this thread's earlier writes, to global memory too, to the threads that then pass ClusterWait.
__device__ inline void ClusterArrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }

// Waits until every thread of the cluster has arrived or exited.
__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

__device__ inline void ClusterSync() {
  ClusterArrive();
  ClusterWait();
}

// The same place in the shared memory of block `rank`, which must have started and must not exit meanwhile.
template <class T>
__device__ T* InPeer(T* pointer, uint32_t rank) {
  T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}

}  // namespace jax_cluster

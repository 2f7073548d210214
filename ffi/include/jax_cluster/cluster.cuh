// Thread block clusters. A kernel launched without them runs in clusters of one block.
#pragma once

#include <cstdint>

#include "jax_cluster/shared_memory.cuh"

namespace jax_cluster {

// This block's index in its cluster, with x varying fastest.
__device__ inline uint32_t ClusterRank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The number of blocks in a cluster.
__device__ inline uint32_t ClusterSize() {
  uint32_t size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

#define JAX_CLUSTER_COORDINATES(Name, source)                                                 \
  __device__ inline uint3 Name() {                                                            \
    uint3 v;                                                                                  \
    asm("mov.u32 %0, %%" source ".x; mov.u32 %1, %%" source ".y; mov.u32 %2, %%" source ".z;" \
        : "=r"(v.x), "=r"(v.y), "=r"(v.z));                                                   \
    return v;                                                                                 \
  }
JAX_CLUSTER_COORDINATES(BlockInCluster, "cluster_ctaid")  // This block's coordinates in its cluster.
JAX_CLUSTER_COORDINATES(ClusterShape, "cluster_nctaid")   // In blocks.
JAX_CLUSTER_COORDINATES(ClusterInGrid, "clusterid")       // This cluster's coordinates in the grid.
JAX_CLUSTER_COORDINATES(GridShape, "nclusterid")          // In clusters.
#undef JAX_CLUSTER_COORDINATES

// Releases this thread's earlier writes, to global memory too, to the threads that then pass ClusterWait.
__device__ inline void ClusterArrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }

// Much quicker, but releases only the barriers that this thread has published with FenceBarrierInit.
__device__ inline void ClusterArriveRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits until every thread of the cluster has arrived or exited.
__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

__device__ inline void ClusterSync() {
  ClusterArrive();
  ClusterWait();
}

// For signalling through a flag: release, then write it; read it, then acquire. What the writer did before
// its fence is then visible to the reader. The accesses to the flag must be atomic or volatile.
__device__ inline void FenceClusterRelease() { asm volatile("fence.release.cluster;" ::: "memory"); }
__device__ inline void FenceClusterAcquire() { asm volatile("fence.acquire.cluster;" ::: "memory"); }

// The same place in the shared memory of block `rank`, which must have started and must not exit meanwhile.
// Ordinary loads, stores and atomics work through the result.
template <class T>
__device__ T* InPeer(T* pointer, uint32_t rank) {
  T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return mapped;
}

// The same, as the 32-bit address that instructions on shared::cluster take.
__device__ inline uint32_t PeerAddress(SharedPlace place, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(place.address), "r"(rank));
  return mapped;
}

// Stores into a peer's shared memory without a fence, and counts the bytes on a barrier of the same peer.
// Both addresses come from PeerAddress.
__device__ inline void SendToPeer(uint32_t destination, float2 x, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
          destination),
      "r"(barrier), "f"(x.x), "f"(x.y)
      : "memory");
}
__device__ inline void SendToPeer(uint32_t destination, float4 x, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          destination),
      "r"(barrier), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
      : "memory");
}

// Combines `value` with that of the same thread of every other block, in order of rank, so that all get the
// same bits. Every thread of the cluster must call, each with a `scratch` of its own in shared memory.
template <class T, class Combine>
__device__ T ClusterReduce(T value, T& scratch, Combine combine) {
  scratch = value;
  ClusterSync();
  T result = *InPeer(&scratch, 0);
  for (uint32_t rank = 1; rank < ClusterSize(); ++rank) result = combine(result, *InPeer(&scratch, rank));
  ClusterSync();  // No block may exit, or reuse its scratch, while a peer still reads it.
  return result;
}

template <class T>
__device__ T ClusterSum(T value, T& scratch) {
  return ClusterReduce(value, scratch, [](T a, T b) { return a + b; });
}

}  // namespace jax_cluster

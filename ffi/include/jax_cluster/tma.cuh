// Copies by the tensor memory accelerator. One thread issues a copy; tensor_map.h describes the tensor.
#pragma once

#include <cuda.h>  // Types only: nothing links to libcuda.

#include <cstdint>

#include "jax_cluster/barrier.cuh"

namespace jax_cluster {

// An L2 policy for data that is read once.
__device__ inline uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t EvictNormal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Hides the latency of the first copy. A map must be a __grid_constant__ parameter or in global memory.
__device__ inline void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the box whose corner is `at` (innermost axis first) to shared memory, and counts the whole box's
// bytes on `barrier`. Elements outside the tensor arrive as zeros and touch no memory.
template <int kRank>
__device__ void TmaLoad(uint32_t destination, const CUtensorMap& map, const int (&at)[kRank],
                        Barrier& barrier, uint64_t policy) {
  static_assert(1 <= kRank && kRank <= 5);
  const auto axis = [&](int i) { return i < kRank ? at[i] : 0; };
#define JAX_CLUSTER_TMA_LOAD(rank, corner)                                                               \
  if constexpr (kRank == rank)                                                                           \
  asm volatile("cp.async.bulk.tensor." #rank                                                             \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, " corner \
               "], [%2], %3;" ::"r"(destination),                                                        \
               "l"(&map), "r"(barrier.address()), "l"(policy), "r"(axis(0)), "r"(axis(1)), "r"(axis(2)), \
               "r"(axis(3)), "r"(axis(4))                                                                \
               : "memory")
  JAX_CLUSTER_TMA_LOAD(1, "{%4}");
  JAX_CLUSTER_TMA_LOAD(2, "{%4, %5}");
  JAX_CLUSTER_TMA_LOAD(3, "{%4, %5, %6}");
  JAX_CLUSTER_TMA_LOAD(4, "{%4, %5, %6, %7}");
  JAX_CLUSTER_TMA_LOAD(5, "{%4, %5, %6, %7, %8}");
#undef JAX_CLUSTER_TMA_LOAD
}

// Brings the box at `at` into L2.
template <int kRank>
__device__ void TmaPrefetch(const CUtensorMap& map, const int (&at)[kRank], uint64_t policy) {
  static_assert(1 <= kRank && kRank <= 5);
  const auto axis = [&](int i) { return i < kRank ? at[i] : 0; };
#define JAX_CLUSTER_TMA_PREFETCH(rank, corner)                                                   \
  if constexpr (kRank == rank)                                                                   \
  asm volatile("cp.async.bulk.prefetch.tensor." #rank "d.L2.global.L2::cache_hint [%0, " corner  \
               "], %1;" ::"l"(&map),                                                             \
               "l"(policy), "r"(axis(0)), "r"(axis(1)), "r"(axis(2)), "r"(axis(3)), "r"(axis(4)) \
               : "memory")
  JAX_CLUSTER_TMA_PREFETCH(1, "{%2}");
  JAX_CLUSTER_TMA_PREFETCH(2, "{%2, %3}");
  JAX_CLUSTER_TMA_PREFETCH(3, "{%2, %3, %4}");
  JAX_CLUSTER_TMA_PREFETCH(4, "{%2, %3, %4, %5}");
  JAX_CLUSTER_TMA_PREFETCH(5, "{%2, %3, %4, %5, %6}");
#undef JAX_CLUSTER_TMA_PREFETCH
}

// Brings the line that holds `pointer` into L2.
__device__ inline void PrefetchLine(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(pointer)));
}

}  // namespace jax_cluster

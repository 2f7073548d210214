// Copies by the tensor memory accelerator. One thread issues a copy; tensor_map.h describes the tensor.
//
// Coordinates are listed innermost first, and the innermost must fall on a multiple of 16 bytes. A box in
// shared memory is aligned to 128 bytes or, if swizzled, to 8 times the swizzle's width.
#pragma once

#include <cuda.h>  // Types only: nothing links to libcuda.

#include <cstdint>

#include "jax_cluster/barrier.cuh"
#include "jax_cluster/bulk_copy.cuh"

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

// `opcode`.Nd`form`, with the corner `at` between the operands `before` and `after`, which start at %5.
#define JAX_CLUSTER_TMA_OF_RANK(rank, corner, opcode, form, before, after, ...)                    \
  if constexpr (kRank == rank)                                                                     \
  asm volatile(opcode "." #rank "d" form " " before corner after ";" ::"r"(axis(0)), "r"(axis(1)), \
               "r"(axis(2)), "r"(axis(3)), "r"(axis(4)), __VA_ARGS__                               \
               : "memory")
#define JAX_CLUSTER_TMA(...)                                      \
  static_assert(1 <= kRank && kRank <= 5);                        \
  const auto axis = [&](int i) { return i < kRank ? at[i] : 0; }; \
  JAX_CLUSTER_TMA_OF_RANK(1, "{%0}", __VA_ARGS__);                \
  JAX_CLUSTER_TMA_OF_RANK(2, "{%0, %1}", __VA_ARGS__);            \
  JAX_CLUSTER_TMA_OF_RANK(3, "{%0, %1, %2}", __VA_ARGS__);        \
  JAX_CLUSTER_TMA_OF_RANK(4, "{%0, %1, %2, %3}", __VA_ARGS__);    \
  JAX_CLUSTER_TMA_OF_RANK(5, "{%0, %1, %2, %3, %4}", __VA_ARGS__)

// Copies the box whose corner is `at` to shared memory, and counts the whole box's bytes on `barrier`.
// Elements outside the tensor arrive as zeros and touch no memory.
template <int kRank>
__device__ void TmaLoad(SharedPlace destination, const CUtensorMap& map, const int (&at)[kRank],
                        Barrier& barrier, uint64_t policy = EvictNormal()) {
  JAX_CLUSTER_TMA("cp.async.bulk.tensor",
                  ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint", "[%5], [%6, ",
                  "], [%7], %8", "r"(destination.address), "l"(&map), "r"(barrier.address()), "l"(policy));
}

// The same, to the same place and barrier in each block of the cluster whose rank is a set bit of `blocks`.
template <int kRank>
__device__ void TmaLoadMulticast(SharedPlace destination, const CUtensorMap& map, const int (&at)[kRank],
                                 Barrier& barrier, uint16_t blocks, uint64_t policy = EvictNormal()) {
  JAX_CLUSTER_TMA("cp.async.bulk.tensor",
                  ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint",
                  "[%5], [%6, ", "], [%7], %8, %9", "r"(destination.address), "l"(&map),
                  "r"(barrier.address()), "h"(blocks), "l"(policy));
}

// Loads the pixels of an Im2colBox, each moved by `offsets` (W first), with zeros for those outside the
// tensor. `at` is {channel, W, [H, [D,]] image} of the first pixel before it is moved, and must be in the
// bounding box. Offsets are below 2^16, 2^8 or 2^5, for rank 3, 4 or 5.
template <int kRank>
__device__ void TmaLoadIm2col(SharedPlace destination, const CUtensorMap& map, const int (&at)[kRank],
                              const uint16_t (&offsets)[kRank - 2], Barrier& barrier,
                              uint64_t policy = EvictNormal()) {
  static_assert(3 <= kRank && kRank <= 5);
  const auto axis = [&](int i) { return i < kRank ? at[i] : 0; };
  const auto offset = [&](int i) { return i < kRank - 2 ? offsets[i] : uint16_t{0}; };
#define JAX_CLUSTER_IM2COL(rank, corner, moved_by)                                                         \
  JAX_CLUSTER_TMA_OF_RANK(rank, corner, "cp.async.bulk.tensor",                                            \
                          ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes.L2::cache_hint",    \
                          "[%5], [%6, ", "], [%7], " moved_by ", %8", "r"(destination.address), "l"(&map), \
                          "r"(barrier.address()), "l"(policy), "h"(offset(0)), "h"(offset(1)),             \
                          "h"(offset(2)))
  JAX_CLUSTER_IM2COL(3, "{%0, %1, %2}", "{%9}");
  JAX_CLUSTER_IM2COL(4, "{%0, %1, %2, %3}", "{%9, %10}");
  JAX_CLUSTER_IM2COL(5, "{%0, %1, %2, %3, %4}", "{%9, %10, %11}");
#undef JAX_CLUSTER_IM2COL
}

// Copies a box to the tensor, leaving out what lies past its ends. `at` must not be negative. Like BulkStore,
// it needs FenceAsyncProxy before it, and CommitStores and a wait after it.
template <int kRank>
__device__ void TmaStore(const CUtensorMap& map, const int (&at)[kRank], SharedPlace source,
                         uint64_t policy = EvictNormal()) {
  JAX_CLUSTER_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group.L2::cache_hint", "[%5, ",
                  "], [%6], %7", "l"(&map), "r"(source.address), "l"(policy));
}

// Like TmaStore, but adds each element atomically. For 16- and 32-bit floats, 32-bit integers and uint64.
template <int kRank>
__device__ void TmaReduceAdd(const CUtensorMap& map, const int (&at)[kRank], SharedPlace source,
                             uint64_t policy = EvictNormal()) {
  JAX_CLUSTER_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group.L2::cache_hint", "[%5, ",
                  "], [%6], %7", "l"(&map), "r"(source.address), "l"(policy));
}

// Brings the box at `at` into L2.
template <int kRank>
__device__ void TmaPrefetch(const CUtensorMap& map, const int (&at)[kRank], uint64_t policy = EvictNormal()) {
  JAX_CLUSTER_TMA("cp.async.bulk.prefetch.tensor", ".L2.global.L2::cache_hint", "[%5, ", "], %6", "l"(&map),
                  "l"(policy));
}

#undef JAX_CLUSTER_TMA
#undef JAX_CLUSTER_TMA_OF_RANK

// Brings the line that holds `pointer` into L2.
__device__ inline void PrefetchLine(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(pointer)));
}

__device__ inline void PrefetchLineToL1(const void* pointer) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(pointer)));
}

}  // namespace jax_cluster

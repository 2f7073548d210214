// Asynchronous copies of contiguous bytes, which need no tensor map. Addresses and sizes are multiples of 16.
//
// A copy into shared memory counts its bytes on a barrier, which some thread must tell to expect them.
// Threads that wrote the source of a copy out of shared memory call FenceAsyncProxy, then sync with its
// issuer.
#pragma once

#include <cstdint>

#include "jax_cluster/barrier.cuh"

namespace jax_cluster {

// One thread copies from global memory.
__device__ inline void BulkLoad(SharedPlace destination, const void* source, uint32_t bytes,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination.address),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// The same, cooperatively: each of `threads` threads, numbered by `thread`, issues its part.
__device__ inline void BulkLoadTogether(SharedPlace destination, const void* source, uint32_t bytes,
                                        Barrier& barrier, uint32_t thread, uint32_t threads) {
  const uint32_t part = (bytes / 16 + threads - 1) / threads * 16, start = thread * part;
  if (start >= bytes) return;
  BulkLoad(destination.address + start, static_cast<const char*>(source) + start, min(part, bytes - start),
           barrier);
}

// Like BulkLoad, to the same place and barrier in each block whose rank is a set bit of `blocks`.
__device__ inline void BulkLoadMulticast(SharedPlace destination, const void* source, uint32_t bytes,
                                         Barrier& barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination.address),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(barrier.address()), "h"(blocks)
      : "memory");
}

// Copies from this block's shared memory to `destination` and `barrier` of another block, `rank`. Only that
// block learns when the copy has ended, so this one must hear from it before it exits or reuses `source`.
__device__ inline void BulkCopyToPeer(SharedPlace destination, SharedPlace source, uint32_t bytes,
                                      Barrier& barrier, uint32_t rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          PeerAddress(destination, rank)),
      "r"(source.address), "r"(bytes), "r"(PeerAddress(barrier.address(), rank))
      : "memory");
}

// One thread copies to global memory. It must then commit, and wait before the block exits.
__device__ inline void BulkStore(void* destination, SharedPlace source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(destination)),
               "r"(source.address), "r"(bytes)
               : "memory");
}

// Makes one group of this thread's bulk and TMA stores since its last commit.
__device__ inline void CommitStores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest kPending groups have read their sources, which may then be reused.
template <int kPending = 0>
__device__ void WaitForStoresToRead() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until they have also been written, and this thread can see them.
template <int kPending = 0>
__device__ void WaitForStores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jax_cluster

// Small asynchronous copies from global to shared memory, one for each thread. They suit gathers, and data
// that is not aligned to 16 bytes. Both addresses must be multiples of the copy's size.
#pragma once

#include <cstdint>

#include "jax_cluster/barrier.cuh"

namespace jax_cluster {

// Reads only the first `valid_bytes`, from 0 to kBytes, and writes zeros for the rest.
template <int kBytes>
__device__ void CpAsyncChecked(SharedPlace destination, const void* source, uint32_t valid_bytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  const size_t global = __cvta_generic_to_global(source);
  if constexpr (kBytes == 16) {  // The only size that can bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination.address), "l"(global),
                 "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination.address), "l"(global),
                 "n"(kBytes), "r"(valid_bytes)
                 : "memory");
  }
}

template <int kBytes>
__device__ void CpAsync(SharedPlace destination, const void* source) {
  CpAsyncChecked<kBytes>(destination, source, kBytes);
}

// Keeps the barrier's phase open until this thread's copies so far have landed. It is not an arrival.
__device__ inline void CpAsyncCommitTo(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

// Arrives for this thread once its copies so far have landed, without blocking it.
__device__ inline void CpAsyncArrive(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace jax_cluster

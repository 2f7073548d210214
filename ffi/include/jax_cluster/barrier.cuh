// Barriers within a block: mbarriers, which can also count the bytes of copies, and named barriers.
#pragma once

#include <cstdint>

#include "jax_cluster/shared_memory.cuh"

namespace jax_cluster {

// Lives in shared memory. A phase ends when all arrivals and all expected bytes are in.
class Barrier {
 public:
  // Follow with FenceAsyncProxy and a block-wide sync before any other use.
  __device__ void Init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  __device__ void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of phase n, given n % 2. On a new barrier, parity 1 passes at once.
  __device__ void Wait(uint32_t parity) {
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
    }
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Syncs the `threads` threads, whole warps, that pass the same `id` (1 to 15; __syncthreads uses 0).
__device__ inline void SyncNamed(uint32_t id, uint32_t threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace jax_cluster

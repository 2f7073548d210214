// Barriers: mbarriers, which can also count the bytes of copies, and named barriers.
#pragma once

#include <cstdint>

#include "jax_cluster/cluster.cuh"
#include "jax_cluster/shared_memory.cuh"

namespace jax_cluster {

// Lives in shared memory. A phase ends when all arrivals and all expected bytes, under 2^20 of each, are in.
// What a thread wrote before it arrived is visible to those that have seen the phase end.
class Barrier {
 public:
  // Names the phase in which a thread arrived. Good until the next phase ends.
  struct Token {
    uint64_t state;
  };

  // Follow with FenceAsyncProxy and a block-wide sync before any other use; ClusterSync if peers will use it.
  __device__ void Init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Needed before the memory is used for anything else, another Init included.
  __device__ void Invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  [[nodiscard]] __device__ Token ArriveForToken() {
    Token token;
    asm volatile("mbarrier.arrive.shared::cta.b64 %0, [%1];" : "=l"(token.state) : "r"(address()) : "memory");
    return token;
  }

  // Keeps the phase open until copies have delivered `bytes` more. Call it before the last arrival.
  __device__ void Expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void ArriveAndWait() { Wait(ArriveForToken()); }

  // Arrives on the barrier at the same place in block `rank` of the cluster, which uses WaitForPeers.
  __device__ void ArriveInPeer(uint32_t rank) {
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(PeerAddress(address(), rank))
        : "memory");
  }

#define JAX_CLUSTER_POLL(done, form, phase)                                                             \
  asm volatile("{ .reg .pred p; mbarrier." form ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(done)                                                                             \
               : "r"(address()), phase                                                                  \
               : "memory")

  // Waits for the end of phase n, given n % 2. On a new barrier, parity 1 passes at once.
  __device__ void Wait(uint32_t parity) {
    for (uint32_t done = 0; !done;) JAX_CLUSTER_POLL(done, "try_wait.parity", "r"(parity));
  }

  __device__ void Wait(Token token) {
    for (uint32_t done = 0; !done;) JAX_CLUSTER_POLL(done, "try_wait", "l"(token.state));
  }

  // Like Wait, and also makes visible what other blocks wrote before ArriveInPeer.
  __device__ void WaitForPeers(uint32_t parity) {
    for (uint32_t done = 0; !done;) JAX_CLUSTER_POLL(done, "try_wait.parity.acquire.cluster", "r"(parity));
  }

  // Whether Wait would pass. Never blocks.
  __device__ bool Test(uint32_t parity) {
    uint32_t done;
    JAX_CLUSTER_POLL(done, "test_wait.parity", "r"(parity));
    return done;
  }

  __device__ bool Test(Token token) {
    uint32_t done;
    JAX_CLUSTER_POLL(done, "test_wait", "l"(token.state));
    return done;
  }

#undef JAX_CLUSTER_POLL

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// A barrier local to one thread, on which it waits for its own copies. It needs no sync with other threads.
class ThreadBarrier {
 public:
  // `storage` is in shared memory, and no other thread uses it while this object lives.
  __device__ explicit ThreadBarrier(Barrier& storage) : barrier_(storage) {
    barrier_.Init(1);
    FenceAsyncProxy();
  }
  ThreadBarrier(const ThreadBarrier&) = delete;
  __device__ ~ThreadBarrier() { barrier_.Invalidate(); }

  // The barrier to give to a copy of `bytes`. CpAsyncCommitTo counts no bytes.
  __device__ Barrier& Expecting(uint32_t bytes) {
    barrier_.Expect(bytes);
    return barrier_;
  }

  // Waits for every copy since the last Wait.
  __device__ void Wait() { barrier_.ArriveAndWait(); }

 private:
  Barrier& barrier_;
};

// Syncs the `threads` threads, whole warps, that pass the same `id` (1 to 15; __syncthreads uses 0).
__device__ inline void SyncNamed(uint32_t id, uint32_t threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace jax_cluster

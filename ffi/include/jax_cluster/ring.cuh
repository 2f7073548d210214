// The N-stage ring buffer between a producer and its consumers. The slots' data is the caller's.
#pragma once

#include <cstdint>

#include "jax_cluster/barrier.cuh"

namespace jax_cluster {

// Lives in shared memory.
template <int kMaxSlots>
struct RingBarriers {
  Barrier full[kMaxSlots], empty[kMaxSlots];

  // Once for each slot, by any thread. Then sync the block or, for a multicast ring, the cluster, all of
  // whose consumer warps count.
  __device__ void Init(int slot, uint32_t consumer_warps) {
    full[slot].Init(1);
    empty[slot].Init(consumer_warps);
    FenceAsyncProxy();
  }
};

// One thread's position in the ring. For each item the producer, one thread, calls Acquire, starts its copies
// and calls Advance; each consumer warp calls Wait, reads, and calls Release. With kMulticast, a slot is free
// only when the consumers of every block in the cluster have released it.
template <int kMaxSlots, bool kMulticast = false>
class Ring {
 public:
  __device__ explicit Ring(RingBarriers<kMaxSlots>& barriers, int slots = kMaxSlots)
      : barriers_(barriers), slots_(slots) {}

  __device__ int slot() const { return slot_; }
  __device__ Barrier& full() const { return barriers_.full[slot_]; }

  __device__ void Advance() {
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
  }

  __device__ void WaitUntilFree() const {
    Barrier& empty = barriers_.empty[slot_];
    kMulticast ? empty.WaitForPeers(parity_ ^ 1) : empty.Wait(parity_ ^ 1);
  }

  // Waits until the slot is free, and returns the barrier on which copies must deliver `bytes` to this block.
  __device__ Barrier& Acquire(uint32_t bytes) const {
    WaitUntilFree();
    full().ArriveAndExpect(bytes);
    return full();
  }

  // The producer of a multicast ring ends with this: a block must outlive its peers' arrivals on its
  // barriers.
  __device__ void Drain() {
    for (int i = 0; i < slots_; ++i, Advance()) WaitUntilFree();
  }

  __device__ void Wait() const { full().Wait(parity_); }

  // Frees the slot and advances. All 32 lanes of a warp of a one-dimensional block must call.
  __device__ void Release() {
    FenceAsyncProxy();  // Or the arrival overtakes ldmatrix, and the next item lands on one being read.
    __syncwarp();
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (kMulticast) {
      if (lane < ClusterSize()) barriers_.empty[slot_].ArriveInPeer(lane);
    } else {
      if (lane == 0) barriers_.empty[slot_].Arrive();
    }
    Advance();
  }

 private:
  RingBarriers<kMaxSlots>& barriers_;
  int slots_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace jax_cluster

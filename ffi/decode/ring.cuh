// The ring of slots through which tiles pass: a tile's keys, then its values, then the next tile's keys.
#pragma once

#include "decode/layout.h"
#include "decode/numbers.cuh"
#include "jax_cluster/ring.cuh"

namespace jax_cluster::decode {

struct RingControl {
  RingBarriers<kMaxSlots> barriers;
  uint32_t valid_copies[kMaxSlots];  // Bit i: the slot's i-th copy came from a page of the pool.

  __device__ void Init(const Tiling& tiling, int slot) { barriers.Init(slot, ActiveWarps(tiling)); }
};

// One warp's position in the ring. All of its lanes call every method.
class Ring : public jax_cluster::Ring<kMaxSlots> {
 public:
  __device__ Ring(const Tiling& tiling, RingControl& control, uint32_t data)
      : jax_cluster::Ring<kMaxSlots>(control.barriers, tiling.slots),
        tiling_(tiling),
        control_(control),
        data_(data) {}

  __device__ uint32_t Data() const { return data_ + slot() * tiling_.slot_bytes; }

  // Only the lane that releases the slot reads: racecheck cannot see a __syncwarp that the compiler has
  // elided.
  __device__ uint32_t ValidCopies() const {
    return __shfl_sync(kAllLanes, threadIdx.x % 32 == 0 ? control_.valid_copies[slot()] : 0, 0);
  }

  // For a producer: waits until the slot is free, and returns the barrier that its copies must complete.
  __device__ Barrier& Acquire(uint32_t valid_copies) {
    WaitUntilFree();
    if (threadIdx.x % 32 == 0) {
      control_.valid_copies[slot()] = valid_copies;
      full().ArriveAndExpect(tiling_.slot_bytes);
    }
    __syncwarp();
    return full();
  }

 private:
  const Tiling& tiling_;
  RingControl& control_;
  uint32_t data_;
};

}  // namespace jax_cluster::decode

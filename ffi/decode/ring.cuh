// The ring of slots through which tiles pass: a tile's keys, then its values, then the next tile's keys.
#pragma once

#include "decode/layout.h"
#include "jax_cluster/barrier.cuh"

namespace jax_cluster::decode {

struct RingControl {
  Barrier full[kMaxSlots], empty[kMaxSlots];
  uint32_t valid_copies[kMaxSlots];  // Bit i: the slot's i-th copy came from a page of the pool.

  __device__ void Init(const Tiling& tiling, int slot) {
    full[slot].Init(1);
    empty[slot].Init(ActiveWarps(tiling));
    FenceAsyncProxy();
  }
};

// One warp's position in the ring. All of its lanes call every method.
class Ring {
 public:
  __device__ Ring(const Tiling& tiling, RingControl& control, uint32_t data)
      : tiling_(tiling), control_(control), data_(data) {}

  __device__ uint32_t Data() const { return data_ + slot_ * tiling_.slot_bytes; }

  __device__ void Advance() {
    if (++slot_ == tiling_.slots) slot_ = 0, parity_ ^= 1;
  }

  // For a producer: waits until the slot is free, and returns the barrier that its copies must complete.
  __device__ Barrier& Acquire(uint32_t valid_copies) {
    control_.empty[slot_].Wait(parity_ ^ 1);
    if (threadIdx.x % 32 == 0) {
      control_.valid_copies[slot_] = valid_copies;
      control_.full[slot_].ArriveAndExpect(tiling_.slot_bytes);
    }
    __syncwarp();
    return control_.full[slot_];
  }

  // For a consumer.
  __device__ void Wait() const { control_.full[slot_].Wait(parity_); }
  __device__ uint32_t ValidCopies() const { return control_.valid_copies[slot_]; }
  __device__ void Release() {
    FenceAsyncProxy();  // Or the arrival overtakes ldmatrix, and the next tile lands on one being read.
    __syncwarp();
    if (threadIdx.x % 32 == 0) control_.empty[slot_].Arrive();
    Advance();
  }

 private:
  const Tiling& tiling_;
  RingControl& control_;
  uint32_t data_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace jax_cluster::decode

// Addresses in shared memory, and the order of its accesses.
#pragma once

#include <cstdint>

namespace jax_cluster {

// The 32-bit address by which instructions name a place in the block's shared memory.
__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A parameter that takes a pointer into the block's shared memory, or its SharedAddress.
struct SharedPlace {
  __device__ SharedPlace(uint32_t address) : address(address) {}
  __device__ SharedPlace(const void* pointer) : address(SharedAddress(pointer)) {}
  uint32_t address;
};

// Orders this thread's accesses to shared memory before later ones by TMA or wgmma. Reads need it too:
// without it a copy can overwrite a buffer that an earlier ldmatrix has not read yet.
__device__ inline void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace jax_cluster

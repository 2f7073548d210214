// Moves registers between the warpgroups of a block (sm_90a). All four warps of a warpgroup must call,
// and the kernel needs a register limit at entry. Counts are per thread, in multiples of 8 from 24 to 256.
#pragma once

namespace jax_cluster {

template <int kCount>
__device__ void ShrinkRegistersTo() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Blocks until other warpgroups have given up enough.
template <int kCount>
__device__ void GrowRegistersTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace jax_cluster

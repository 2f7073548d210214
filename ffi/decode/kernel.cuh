// The attention kernel: its shared memory, and who does what.
#pragma once

#include "decode/consume.cuh"
#include "decode/produce.cuh"
#include "decode/share.cuh"
#include "jax_cluster/cluster.cuh"
#include "jax_cluster/dependent_launch.cuh"
#include "jax_cluster/registers.cuh"

namespace jax_cluster::decode {

inline constexpr int kAttendThreads = 32 * kConsumerWarps + 128;

// The block starts with three quarters of the SM's registers, which leaves room for a block of the merge
// kernel to wait beside it.
inline constexpr int kAttendRegisters = 128, kConsumerRegisters = 168, kProducerRegisters = 48;
inline constexpr int kMergeRegisters = 64;

struct Pools {
  CUtensorMap maps[2];  // Keys, then values.
};

struct Control {
  RingControl ring;
  Barrier received;
  ShareScratch share;
  uint64_t draft_rows[kConsumerWarps][kMaxDraftTokens];
};
static_assert(sizeof(Control) <= kControlBytes);

// Two warps call it; the second has only the exchange's barrier.
__device__ inline void InitBarriers(const Tiling& tiling, Control& control, int thread) {
  if (thread < tiling.slots) control.ring.Init(tiling, thread);
  if (thread == 32 && tiling.clustered) {
    control.received.Init(1);
    FenceBarrierInit();
  }
}

template <class Format, int kDim, int kGroups>
__device__ void Attend(const Pools& pools, const Params& p) {
  extern __shared__ __align__(1024) unsigned char declared[];
  // Through a shuffle the address stays in a register; otherwise every use reads a slow special register.
  const uint32_t address = __shfl_sync(kAllLanes, SharedAddress(declared), 0);
  auto* shared = static_cast<unsigned char*>(__cvta_shared_to_generic(address));
  Control& control = *reinterpret_cast<Control*>(shared);
  const Tiling& tiling = p.tiling;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), helper = warp - kConsumerWarps;
  LaunchDependents();
  if (helper == 0 || helper == 1) PrefetchTensorMap(pools.maps[helper]);
  if (helper < 0) PrefetchTable(p);
  if (helper >= 2) InitBarriers(tiling, control, threadIdx.x % 64);
  if (tiling.clustered) ClusterArriveRelaxed();
  const Share share = FindShare<kAttendThreads>(p, control.share).share;
  Ring ring(tiling, control.ring, address + kControlBytes);

  if (helper >= 0) {
    ShrinkRegistersTo<kProducerRegisters>();
    if (share.IsEmpty()) return;
    if (helper < 2) {
      if (p.after_append) PrefetchFirstTiles(p, pools.maps[helper], share);
      WaitForPreviousKernel();
      if (helper == 1) ring.Advance();
      Produce(p, pools.maps[helper], share, ring);
    } else if (helper == 2) {
      PrefetchLaterSegments(p, share);
    }
  } else {
    GrowRegistersTo<kConsumerRegisters>();
    const Consumer me(tiling, warp);
    const Exchange<kDim> exchange(p, reinterpret_cast<float*>(shared + InboxOffset(p)), control.received);
    WaitForPreviousKernel();
    if (warp < ActiveWarps(tiling) && !share.IsEmpty()) {
      float* results = reinterpret_cast<float*>(shared + ResultsOffset(tiling));
      Consume<Format, kDim, kGroups>(p, me, share, ring, control.draft_rows[warp], results, exchange);
    }
    if (tiling.clustered) exchange.Receive(share);
  }
}

}  // namespace jax_cluster::decode

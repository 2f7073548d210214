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
  ShareScratch share;
  uint64_t draft_rows[kConsumerWarps][kMaxDraftTokens];
};
static_assert(sizeof(Control) <= kControlBytes);

template <class Format, int kDim, int kGroups>
__device__ void Attend(const Pools& pools, const Params& p) {
  extern __shared__ __align__(1024) unsigned char shared[];
  Control& control = *reinterpret_cast<Control*>(shared);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), helper = warp - kConsumerWarps;
  LaunchDependents();
  if (helper == 0 || helper == 1) PrefetchTensorMap(pools.maps[helper]);
  if (helper == 2 && threadIdx.x % 32 < p.tiling.slots) control.ring.Init(p.tiling, threadIdx.x % 32);
  const Placement placement = FindShare<kAttendThreads>(p, control.share);
  Ring ring(p.tiling, control.ring, SharedAddress(shared) + kControlBytes);

  if (helper >= 0) {
    ShrinkRegistersTo<kProducerRegisters>();
    if (helper < 2) {
      if (p.after_append && placement.share.count) PrefetchFirstTiles(p, pools.maps[helper], placement.share);
      WaitForPreviousKernel();
      if (helper == 1) ring.Advance();
      Produce(p, pools.maps[helper], placement.share, ring);
    } else if (helper == 2) {
      PrefetchLaterSegments(p, placement.share);
    }
    if (p.tiling.clustered) ClusterSync();
  } else {
    GrowRegistersTo<kConsumerRegisters>();
    const Consumer me(p.tiling, warp);
    WaitForPreviousKernel();
    if (warp < ActiveWarps(p.tiling)) {
      float* results = reinterpret_cast<float*>(shared + ResultsOffset(p.tiling));
      Consume<Format, kDim, kGroups>(p, me, placement.share, ring, control.draft_rows[warp], results);
    }
    if (p.tiling.clustered) {
      ClusterArrive();
      bool waited = false;
      MergeSlice(p, placement, [&] {
        if (!waited) ClusterWait();
        waited = true;
      });
    }
  }
}

}  // namespace jax_cluster::decode

// The attention kernel: its shared memory, and who does what.
#pragma once

#include "decode/consume.cuh"
#include "decode/prefetch.cuh"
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

struct Control {
  RingControl ring;
  Barrier received;
  Placement placement;
  uint64_t draft_rows[kConsumerWarps][kMaxDraftTokens];
};
static_assert(sizeof(Control) <= kControlBytes);

// The last warpgroup's warps.
enum Helper { kKeys, kValues, kLaterSegments, kFirstTiles };

__device__ inline void Help(const Pools& pools, const Params& p, Control& control, Ring ring, int helper) {
  const int lane = threadIdx.x % 32;
  if (helper <= kValues) PrefetchTensorMap(pools.maps[helper]);
  if (helper == kKeys && lane < p.tiling.slots) control.ring.Init(p.tiling, lane);
  if (p.tiling.clustered) {
    if (helper == kValues && lane == 0) control.received.Init(1), FenceBarrierInit();
    ClusterArriveRelaxed();
  }
  FirstTiles first_tiles;
  if (helper == kFirstTiles && p.tiling.prefetch_tiles && !p.after_append) first_tiles.Find(p, blockIdx.x);
  AwaitShare<kAttendThreads>(p);
  if (helper == kFirstTiles) return first_tiles.Prefetch(p, pools);
  const Share share = control.placement.share;
  if (share.IsEmpty()) return;
  WaitForPreviousKernel();
  if (helper == kLaterSegments) return PrefetchLaterSegments(p, share);
  if (helper == kValues) ring.Advance();
  Produce(p, pools.maps[helper], share, ring);
}

template <class Format, int kDim, int kGroups>
__device__ void Attend(const Pools& pools, const Params& p) {
  extern __shared__ __align__(1024) unsigned char declared[];
  // Through a shuffle the address stays in a register; otherwise every use reads a slow special register.
  const uint32_t address = __shfl_sync(kAllLanes, SharedAddress(declared), 0);
  auto* shared = static_cast<unsigned char*>(__cvta_shared_to_generic(address));
  Control& control = *reinterpret_cast<Control*>(shared);
  const Tiling& tiling = p.tiling;
  const Ring ring(tiling, control.ring, address + kControlBytes);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  // Only our own kernel may start early. XLA's take their operands for constants, whose loads need not wait.
  if (PartialCount(tiling)) LaunchDependents();

  if (warp >= kConsumerWarps) {
    ShrinkRegistersTo<kProducerRegisters>();
    Help(pools, p, control, ring, warp - kConsumerWarps);
  } else {
    if (tiling.clustered) ClusterArriveRelaxed();
    if (warp >= 4) PrefetchTable(p, threadIdx.x - 128);
    FindShare<kAttendThreads>(p, control.placement);
    SyncNamed(kShareFound, kAttendThreads);
    const Share share = control.placement.share;
    GrowRegistersTo<kConsumerRegisters>();
    const Exchange<kDim> exchange(p, reinterpret_cast<float*>(shared + InboxOffset(p)), control.received);
    WaitForPreviousKernel();
    if (warp < ActiveWarps(tiling) && !share.IsEmpty()) {
      float* results = reinterpret_cast<float*>(shared + ResultsOffset(tiling));
      Consume<Format, kDim, kGroups>(p, Consumer(tiling, warp), share, ring, control.draft_rows[warp],
                                     results, exchange);
    } else if (tiling.clustered) {
      // As in Consume. Under racecheck, a warp that neither waits nor exits holds up the others.
      ClusterWait();
    }
    if (tiling.clustered) exchange.Receive(control.placement.share);
  }
}

}  // namespace jax_cluster::decode

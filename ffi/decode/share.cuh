// Finds a block's share of the work, on the device, from the real lengths.
#pragma once

#include "decode/numbers.cuh"
#include "decode/plan.h"
#include "jax_cluster/barrier.cuh"

namespace jax_cluster::decode {

inline constexpr int kPlanningThreads = 32 * kConsumerWarps;

enum NamedBarrier { kTilesCounted = 1, kShareFound, kFirstTeam };

// Lives in shared memory.
struct Placement {
  alignas(16) Share share;
  int total_tiles;  // Of the whole batch; not counted with a fixed number of splits.
  int warp_tiles[kConsumerWarps];
};

// For the threads of a block that do not plan: joins the sync within FindShare, and the one after it.
template <int kBlockThreads>
__device__ void AwaitShare(const Params& p) {
  if (!p.tiling.splits) SyncNamed(kTilesCounted, kBlockThreads);
  SyncNamed(kShareFound, kBlockThreads);
}

// Warps without sequences keep out of the way, because this is on the path to the first load.
template <int kBlockThreads>
__device__ void ShareOutTiles(const Params& p, Placement& placement) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, batch = p.shape.batch;
  const int per_thread = (uint32_t(batch) + kPlanningThreads - 1) / kPlanningThreads;
  const int first = threadIdx.x * per_thread;
  if (32 * warp * per_thread >= batch) return SyncNamed(kTilesCounted, kBlockThreads);

  const Sequence sequence(p, min(first, batch - 1));
  int mine = first < batch ? TilesOf(p, sequence) : 0;
#pragma unroll 1
  for (int i = first + 1; i < min(first + per_thread, batch); ++i) mine += TilesOf(p, Sequence(p, i));
  int through = mine;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += below;
  }
  if (lane == 31) placement.warp_tiles[warp] = through;
  SyncNamed(kTilesCounted, kBlockThreads);

  const int warp_tiles =
      lane < kConsumerWarps && 32 * lane * per_thread < batch ? placement.warp_tiles[lane] : 0;
  const int total = __reduce_add_sync(kAllLanes, warp_tiles);
  const int before = __reduce_add_sync(kAllLanes, lane < warp ? warp_tiles : 0) + through - mine;
  const EvenCut cut(total, p.tiling.blocks);
  const int count = cut.Size(blockIdx.x), offset = (count ? cut.Begin(blockIdx.x) : 0) - before;
  if (0 <= offset && offset < mine) {
    placement.share = ShareAt(p, sequence, offset, count);
    placement.total_tiles = total;
  }
}

// The block's first kPlanningThreads threads call it, and then sync the block before reading the result.
template <int kBlockThreads>
__device__ void FindShare(const Params& p, Placement& placement) {
  if (!p.tiling.splits) {
    ShareOutTiles<kBlockThreads>(p, placement);
  } else if (threadIdx.x == 0) {
    placement.share = StaticShare(p, blockIdx.x);
  }
}

}  // namespace jax_cluster::decode

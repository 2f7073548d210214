// Finds a block's share of the work, on the device, from the real lengths.
#pragma once

#include "decode/numbers.cuh"
#include "decode/plan.h"

namespace jax_cluster::decode {

struct ShareScratch {
  int warp_tiles[32];
  alignas(16) Share share;
};

struct Placement {
  Share share;
  int total_tiles;  // Of the whole batch; not counted with a fixed number of splits.
};

// All kThreads threads of the block call it, and it syncs them.
template <int kThreads>
__device__ Placement FindShare(const Params& p, ShareScratch& scratch) {
  if (p.tiling.splits) {
    const Share share = SplitShare(p, blockIdx.x);
    __syncthreads();
    return {share, 0};
  }
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int per_thread = (uint32_t(p.shape.batch) + kThreads - 1) / kThreads,
            first = threadIdx.x * per_thread;
  const Sequence sequence(p, min(first, p.shape.batch - 1));
  int mine = first < p.shape.batch ? TilesOf(p, sequence) : 0;
#pragma unroll 1
  for (int i = first + 1; i < min(first + per_thread, p.shape.batch); ++i) mine += TilesOf(p, Sequence(p, i));
  int through = mine;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += below;
  }
  if (lane == 31) scratch.warp_tiles[warp] = through;
  __syncthreads();

  const int warp_tiles = lane < kThreads / 32 ? scratch.warp_tiles[lane] : 0;
  const int total = __reduce_add_sync(kAllLanes, warp_tiles);
  const int before = __reduce_add_sync(kAllLanes, lane < warp ? warp_tiles : 0) + through - mine;
  const EvenCut cut(total, p.tiling.blocks);
  const int offset = cut.Begin(blockIdx.x) - before, count = cut.Size(blockIdx.x);
  if (count == 0) return {{}, total};
  if (0 <= offset && offset < mine) scratch.share = ShareAt(p, sequence, offset, count);
  __syncthreads();
  return {scratch.share, total};
}

}  // namespace jax_cluster::decode

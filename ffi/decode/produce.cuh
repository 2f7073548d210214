// The warps that fetch: one for keys and one for values.
#pragma once

#include "decode/numbers.cuh"
#include "decode/plan.h"
#include "decode/ring.cuh"
#include "jax_cluster/tma.cuh"

namespace jax_cluster::decode {

struct Pools {
  CUtensorMap maps[2];  // Keys, then values.
};

inline constexpr int kNoPage = -1;  // As a coordinate it gives zeros without touching memory.

__device__ inline uint64_t CachePolicy(const Tiling& tiling) {
  return tiling.fits_l2 ? EvictNormal() : EvictFirst();
}

// Copy c of a sequence starts at slot c << copy_shift.
__device__ inline int CopyOfTile(const Tiling& tiling, const Sequence& sequence, int tile) {
  return (sequence.first_tile + tile) << (tiling.tile_shift - tiling.copy_shift);
}

__device__ inline int EntryOfCopy(const Params& p, const Sequence& sequence, int copy) {
  const int slot = copy << p.tiling.copy_shift, next = slot + (1 << p.tiling.copy_shift);
  return slot < sequence.end && next > sequence.begin ? TableEntry(p, sequence.index, slot) : kNoPage;
}

__device__ inline int TokenInPage(const Params& p, int copy) {
  return (copy << p.tiling.copy_shift) % p.shape.page_size;
}

// Streams one pool's tiles into every other slot of the ring, never pausing between sequences.
// The lanes look up 32 copies at once, a round ahead of their use, and each then issues its own.
__device__ inline void Produce(const Params& p, const CUtensorMap& pool, Share share, Ring ring) {
  const Tiling& tiling = p.tiling;
  const int lane = threadIdx.x % 32, copies_per_tile = 1 << (tiling.tile_shift - tiling.copy_shift);
  const uint64_t policy = CachePolicy(tiling);
  do {
    const int layer = LayerOf(p, share.sequence.index), end = CopyOfTile(tiling, share.sequence, share.last);
    int round = CopyOfTile(tiling, share.sequence, share.first);
    int entry = EntryOfCopy(p, share.sequence, round + lane);
#pragma unroll 1
    for (; round < end; round += 32) {
      const int token = TokenInPage(p, round + lane), page = PoolPage(p, layer, entry);
      const uint32_t valid = __ballot_sync(kAllLanes, page != kNoPage);
      if (round + 32 < end) entry = EntryOfCopy(p, share.sequence, round + 32 + lane);
#pragma unroll 1
      for (int first = 0; first < min(32, end - round); first += copies_per_tile) {
        Barrier& full = ring.Acquire(valid >> first);
        if (const uint32_t copy = lane - first; copy < copies_per_tile) {
          const int at[] = {0, token, 0, share.FirstHead(p.tiling), page};
          TmaLoad(ring.Data() + copy * tiling.copy_bytes, pool, at, full, policy);
        }
        ring.Advance();
        ring.Advance();
      }
    }
  } while (share.Advance(p));
}

}  // namespace jax_cluster::decode

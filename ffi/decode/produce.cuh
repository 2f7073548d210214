// The warps that fetch: one for keys, one for values, and one that warms L2.
#pragma once

#include "decode/numbers.cuh"
#include "decode/plan.h"
#include "decode/ring.cuh"
#include "jax_cluster/tma.cuh"

namespace jax_cluster::decode {

inline constexpr int kNoPage = -1;  // As a coordinate it gives zeros without touching memory.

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
  const uint64_t policy = EvictFirst();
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

// While the append kernel runs, tiles cannot enter shared memory, but they can enter L2, which sees its
// writes.
__device__ inline void PrefetchFirstTiles(const Params& p, const CUtensorMap& pool, const Share& share) {
  const int layer = LayerOf(p, share.sequence.index);
  const int last = min(share.last, share.first + p.tiling.prefetch_tiles);
  const int copy = CopyOfTile(p.tiling, share.sequence, share.first) + threadIdx.x % 32;
  if (copy >= CopyOfTile(p.tiling, share.sequence, last)) return;
  const int page = PoolPage(p, layer, EntryOfCopy(p, share.sequence, copy));
  const int at[] = {0, TokenInPage(p, copy), 0, share.FirstHead(p.tiling), page};
  if (page != kNoPage) TmaPrefetch(pool, at, EvictFirst());
}

// Lets the miss on a sequence's table overlap the one on its length, where the sequence is known at once.
__device__ inline void PrefetchTable(const Params& p) {
  const int entry = 8 * threadIdx.x;
  if (p.tiling.splits && p.page_table.data && entry < p.shape.table_width) {
    PrefetchLineToL1(p.page_table[SplitSequence(p.tiling, blockIdx.x)] + entry);
  }
}

// Once the ring is full a miss waits behind all of it, so the small reads that begin later segments are
// brought into L2 at the start.
__device__ inline void PrefetchLaterSegments(const Params& p, Share share) {
  const int lane = threadIdx.x % 32, lines = (p.shape.head_dim + 63) / 64;
  while (share.Advance(p)) {
    const Sequence& sequence = share.sequence;
    if (p.page_table.data && lane == 0 && share.unit == 0)
      PrefetchLine(p.page_table[sequence.index] + sequence.begin / p.shape.page_size);
    const uint32_t rows = min(p.tiling.unit_rows, p.tiling.rows - share.FirstRow(p.tiling));
#pragma unroll 1
    for (uint32_t i = lane; i < p.tiling.heads * rows; i += 32) {
      const int64_t row = QueryIndex(p.shape, sequence.index, share.FirstHead(p.tiling) + i / rows,
                                     share.FirstRow(p.tiling) + i % rows);
#pragma unroll 1
      for (int line = 0; line < lines; ++line) PrefetchLine(p.query + row * p.shape.head_dim + 64 * line);
    }
  }
}

}  // namespace jax_cluster::decode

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
  return uint32_t(copy << p.tiling.copy_shift) % p.shape.page_size;
}

// Streams one pool's tiles into every other slot of the ring, never pausing between sequences.
// The lanes look up 32 copies at once, a round ahead of their use, and each then issues its own.
__device__ inline void Produce(const Params& p, const CUtensorMap& pool, Share share, Ring ring) {
  const Tiling& tiling = p.tiling;
  const int lane = threadIdx.x % 32, copies_per_tile = 1 << (tiling.tile_shift - tiling.copy_shift);
  const uint64_t policy = EvictFirst();
  while (share.count > 0) {
    const int layer = LayerOf(p, share.sequence);
    const Segment segment = TakeSegment(p, share);
    const int end = CopyOfTile(tiling, segment.sequence, segment.last);
    int round = CopyOfTile(tiling, segment.sequence, segment.first);
    int entry = EntryOfCopy(p, segment.sequence, round + lane);
#pragma unroll 1
    for (; round < end; round += 32) {
      const int token = TokenInPage(p, round + lane), page = PoolPage(p, layer, entry);
      const uint32_t valid = __ballot_sync(kAllLanes, page != kNoPage);
      if (round + 32 < end) entry = EntryOfCopy(p, segment.sequence, round + 32 + lane);
#pragma unroll 1
      for (int first = 0; first < min(32, end - round); first += copies_per_tile) {
        Barrier& full = ring.Acquire(valid >> first);
        if (const uint32_t copy = lane - first; copy < copies_per_tile) {
          const int at[] = {0, token, 0, segment.first_head, page};
          TmaLoad(ring.Data() + copy * tiling.copy_bytes, pool, at, full, policy);
        }
        ring.Advance();
        ring.Advance();
      }
    }
  }
}

// While the append kernel runs, tiles cannot enter shared memory, but they can enter L2, which sees its
// writes.
__device__ inline void PrefetchFirstTiles(const Params& p, const CUtensorMap& pool, Share share) {
  const int layer = LayerOf(p, share.sequence);
  const Segment segment = TakeSegment(p, share);
  const int last = min(segment.last, segment.first + p.tiling.prefetch_tiles);
  const int copy = CopyOfTile(p.tiling, segment.sequence, segment.first) + threadIdx.x % 32;
  if (copy >= CopyOfTile(p.tiling, segment.sequence, last)) return;
  const int page = PoolPage(p, layer, EntryOfCopy(p, segment.sequence, copy));
  const int at[] = {0, TokenInPage(p, copy), 0, segment.first_head, page};
  if (page != kNoPage) TmaPrefetch(pool, at, EvictFirst());
}

// Once the ring is full a miss waits behind all of it, so the small reads that begin later segments are
// brought into L2 at the start.
__device__ inline void PrefetchLaterSegments(const Params& p, Share share) {
  const int lane = threadIdx.x % 32, lines = (p.shape.head_dim + 63) / 64;
  for (bool later = false; share.count > 0; later = true) {
    const Segment segment = TakeSegment(p, share);
    if (!later) continue;
    const Sequence& sequence = segment.sequence;
    if (p.page_table.data && lane == 0)
      PrefetchLine(p.page_table[sequence.index] + sequence.begin / p.shape.page_size);
    const uint32_t rows = min(p.tiling.unit_rows, p.tiling.rows - segment.first_row);
#pragma unroll 1
    for (uint32_t i = lane; i < p.tiling.heads * rows; i += 32) {
      const int64_t row =
          QueryIndex(p.shape, sequence.index, segment.first_head + i / rows, segment.first_row + i % rows);
#pragma unroll 1
      for (int line = 0; line < lines; ++line) PrefetchLine(p.query + row * p.shape.head_dim + 64 * line);
    }
  }
}

}  // namespace jax_cluster::decode

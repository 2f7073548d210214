// Requests that only warm the caches. No result depends on them.
#pragma once

#include "decode/produce.cuh"

namespace jax_cluster::decode {

// Memory would idle while a call plans and, in a step, appends. So a warp of the call's first kernel brings
// into L2 the tiles with which `block` would start if all lengths were equal. If they are not, another block
// needs those tiles. L2 sees the appended tokens whether they are written earlier or later.
class FirstTiles {
 public:
  // Starts the look-up of this lane's copy, without waiting for it.
  __device__ void Find(const Params& p, int block) {
    const Share share = StaticShare(p, block);
    // A block's only few tiles are loaded as early as they would be prefetched.
    if (p.tiling.block_units == 1 && share.last - share.first <= 2 * p.tiling.prefetch_tiles) return;
    const int last = min(share.last, share.first + p.tiling.prefetch_tiles);
    layer_ = LayerOf(p, share.sequence.index), head_ = share.FirstHead(p.tiling);
    copy_ = CopyOfTile(p.tiling, share.sequence, share.first) + threadIdx.x % 32;
    if (copy_ < CopyOfTile(p.tiling, share.sequence, last)) entry_ = EntryOfCopy(p, share.sequence, copy_);
  }

  __device__ void Prefetch(const Params& p, const Pools& pools) const {
    const int page = PoolPage(p, layer_, entry_);
    if (page == kNoPage) return;
    const int at[] = {0, TokenInPage(p, copy_), 0, head_, page};
    for (const CUtensorMap& pool : pools.maps) TmaPrefetch(pool, at, CachePolicy(p.tiling));
  }

 private:
  int layer_ = 0, head_ = 0, copy_ = 0, entry_ = kNoPage;
};

// Lets the miss on the table overlap the one on the length, where a block knows its sequence at once.
__device__ inline void PrefetchTable(const Params& p, int thread) {
  const int entry = 8 * thread;
  if (p.tiling.splits && p.page_table.data && entry < p.shape.table_width) {
    PrefetchLineToL1(p.page_table[StaticUnit(p, blockIdx.x) / p.tiling.units] + entry);
  }
}

// Once the ring is full a miss waits behind all of it, so the small reads that begin later segments are
// brought into L1 at the start. In a step, only after the append kernel: L1 would not see its writes.
__device__ inline void PrefetchLaterSegments(const Params& p, Share share) {
  constexpr int kSectorDims = 16;
  const Tiling& tiling = p.tiling;
  const int lane = threadIdx.x % 32;
  while (share.Advance(p)) {
    const Sequence& sequence = share.sequence;
    if (const int slot = sequence.begin + (lane << tiling.copy_shift);
        p.page_table.data && slot < sequence.end) {
      PrefetchLineToL1(p.page_table[sequence.index] + slot / p.shape.page_size);
    }
    const int elements = tiling.heads * tiling.unit_rows * p.shape.head_dim;
#pragma unroll 1
    for (int element = lane * kSectorDims; element < elements; element += 32 * kSectorDims) {
      const int unit_row = element / p.shape.head_dim,
                head = share.FirstHead(tiling) + unit_row / tiling.unit_rows;
      const int row = min(share.FirstRow(tiling) + unit_row % tiling.unit_rows, tiling.rows - 1);
      const int64_t index = QueryIndex(p.shape, sequence.index, head, row);
      PrefetchLineToL1(p.query + index * p.shape.head_dim + element % p.shape.head_dim);
    }
  }
}

}  // namespace jax_cluster::decode

// Merges a unit's parts within a cluster. The unit's rows are dealt out to the blocks in turn, and each part
// of a row is sent straight to its owner's shared memory. A block has one segment, so it receives only once.
#pragma once

#include "decode/layout.h"
#include "decode/merge.cuh"
#include "jax_cluster/barrier.cuh"
#include "jax_cluster/cluster.cuh"

namespace jax_cluster::decode {

template <int kDim>
class Exchange {
 public:
  // `inbox` is [own row][part][kRowFloats], and `received` expects one arrival.
  __device__ Exchange(const Params& p, float* inbox, Barrier& received)
      : p_(p), inbox_(inbox), received_(received) {}

  // The owner's barrier must be initialised. `head` counts from the unit's first.
  __device__ void Send(int head, int row, int dim, const Piece& piece) const {
    const Divisor& splits = p_.tiling.splits;
    const int unit_row = head * p_.tiling.unit_rows + row, owner = unit_row % splits;
    const int inbox_row = unit_row - owner + blockIdx.x % splits;
    const uint32_t to = PeerAddress(inbox_ + inbox_row * kRowFloats, owner);
    const uint32_t barrier = PeerAddress(&received_, owner);
    SendToPeer(to + dim * sizeof(float), piece.out, barrier);
    if (dim == 0) SendToPeer(to + kDim * sizeof(float), float2{piece.top, piece.sum}, barrier);
  }

  // All consumer threads call it, also in blocks that had no tiles.
  __device__ void Receive(const Share& share) const {
    const Tiling& tiling = p_.tiling;
    const int parts = min(tiling.splits, share.sequence.tiles), rank = blockIdx.x % tiling.splits;
    if (parts == 1) return;
    const int own_rows = (tiling.heads * tiling.unit_rows + tiling.splits - 1 - rank) / tiling.splits;
    if (threadIdx.x == 0) received_.ArriveAndExpect(own_rows * parts * (kDim + 2) * sizeof(float));
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < own_rows * kQuads; item += kMergeThreads) {
      const int first_part = item / kQuads * tiling.splits, unit_row = first_part + rank,
                dim = item % kQuads * 4;
      const OutputRow output(p_, share.sequence.index, share.FirstHead(tiling) + unit_row / tiling.unit_rows,
                             unit_row % tiling.unit_rows);
      received_.WaitForPeers(0);
      output.Write(p_, dim, Combine<kMaxClusterSize>(parts, [&](int part) {
                     return Piece::Read(inbox_ + (first_part + part) * kRowFloats, dim, kDim);
                   }));
    }
  }

 private:
  static constexpr int kQuads = kDim / 4, kRowFloats = kDim + kRowPadding;

  const Params& p_;
  float* inbox_;
  Barrier& received_;
};

}  // namespace jax_cluster::decode

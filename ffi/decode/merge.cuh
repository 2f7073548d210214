// Combines results over parts of the tokens, in float32 and in a fixed order, and writes the output.
#pragma once

#include <cfloat>
#include <initializer_list>

#include "decode/numbers.cuh"
#include "decode/plan.h"
#include "decode/share.cuh"

namespace jax_cluster::decode {

inline constexpr int kMergeThreads = 32 * kConsumerWarps;

// Four neighbouring outputs of one row, over some of the tokens. With base-2 logits s, `sum` adds up the
// weights exp2(s - top) and `out` the weighted values. Over no tokens `top` is finite, so that differences
// of tops are never NaN; it is `sum` that says so, by being 0.
struct Piece {
  float4 out = {};
  float top = -FLT_MAX, sum = 0;

  // A row is `head_dim` outputs, then top and sum.
  static __device__ Piece Read(const float* row, int dim, int head_dim) {
    const float2 weights = *reinterpret_cast<const float2*>(row + head_dim);
    return {*reinterpret_cast<const float4*>(row + dim), weights.x, weights.y};
  }
  __device__ void Write(float* row, int dim, int head_dim) const {
    *reinterpret_cast<float4*>(row + dim) = out;
    if (dim == 0) *reinterpret_cast<float2*>(row + head_dim) = {top, sum};
  }

  __device__ void RaiseTop(float new_top) {
    const float shrink = Exp2(top - new_top);
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
    top = new_top, sum *= shrink;
  }
  // `other` has no higher top.
  __device__ void Add(const Piece& other) {
    const float weight = Exp2(other.top - top);
    out = {out.x + weight * other.out.x, out.y + weight * other.out.y, out.z + weight * other.out.z,
           out.w + weight * other.out.w};
    sum += weight * other.sum;
  }
};

// Combines the pieces load(0) to load(count - 1). Each kBatch of them are in flight together.
template <int kBatch, class Load>
__device__ Piece Combine(int count, Load load) {
  Piece total;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Piece pieces[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) pieces[i] = load(first + i);
    }
    float top = total.top;
    for (const Piece& piece : pieces) top = fmaxf(top, piece.top);
    total.RaiseTop(top);
    for (const Piece& piece : pieces) total.Add(piece);
  }
  return total;
}

// Combines the pieces of each `lanes` neighbouring lanes, a power of two.
__device__ inline Piece CombineLanes(Piece piece, int lanes) {
  float top = piece.top;
#pragma unroll 1
  for (int d = 1; d < lanes; d *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, d));
  piece.RaiseTop(top);
#pragma unroll 1
  for (int d = 1; d < lanes; d *= 2) {
    for (float* x : {&piece.out.x, &piece.out.y, &piece.out.z, &piece.out.w, &piece.sum}) {
      *x += __shfl_xor_sync(kAllLanes, *x, d);
    }
  }
  return piece;
}

// Where a row's output goes, and what enters it only at the end: the sink thus counts once.
class OutputRow {
 public:
  __device__ OutputRow(const Params& p, int sequence, int head, uint32_t row)
      : index_(QueryIndex(p.shape, sequence, head, row)), out_scale_(p.out_scale.ValueOr(sequence, 1.f)) {
    const int group = p.shape.heads_per_kv;
    if (p.sinks.data) sink_ = Load(p.sinks, sequence, head * group + row % group) * kLog2E;
  }

  __device__ void Write(const Params& p, int dim, Piece piece) const {
    if (p.sinks.data) {
      piece.RaiseTop(fmaxf(piece.top, sink_));
      piece.sum += Exp2(sink_ - piece.top);
    }
    const float norm = piece.sum == 0 ? 0.f : __fdividef(1.f, piece.sum * out_scale_);
    const float4 out = {piece.out.x * norm, piece.out.y * norm, piece.out.z * norm, piece.out.w * norm};
    Store(p.output, p.shape.output, index_ * p.shape.head_dim + dim, out);
    if (dim == 0) p.residual[index_] = (piece.top + __log2f(piece.sum)) * kLn2;
  }

 private:
  int64_t index_;
  float out_scale_, sink_ = 0;
};

// `head` and `row` count from the unit's first.
__device__ inline float* PartialRow(const Params& p, int block, bool starts_unit, int head, int row) {
  return p.partials + int64_t{PartialIndex(p.tiling, block, starts_unit)} * PartialFloats(p) +
         (head * p.tiling.unit_rows + row) * (p.shape.head_dim + kRowPadding);
}

// Merges this block's slice of the unit that it continued, if any. A unit in n parts has n - 1 slices, so a
// block reads about as much whatever n is. `wait` returns once the parts are written. Every thread calls it
// at least once, but as late as it can.
template <class Wait>
__device__ void MergeSlice(const Params& p, const Placement& placement, Wait wait) {
  constexpr int kBatch = 5;
  const Share& share = placement.share;
  if (share.tile == 0 || share.count == 0) return wait();
  const Parts parts = PartsOf(p, share, blockIdx.x, placement.total_tiles);
  const uint32_t quads = p.shape.head_dim / 4, unit_rows = p.tiling.unit_rows;
  const EvenCut slices(p.tiling.heads * unit_rows * quads, (parts.count - 1) * gridDim.y);
  const int slice = (blockIdx.x - parts.first_block - 1) * gridDim.y + blockIdx.y;
  int lane_shift = 0;  // 1 << lane_shift lanes share the parts of one piece.
  while (lane_shift < 5 && kBatch << lane_shift < parts.count) ++lane_shift;
  const int lanes = 1 << lane_shift, first_part = threadIdx.x & (lanes - 1);
  const int my_parts = (parts.count - first_part + lanes - 1) >> lane_shift;
  const int first_head = FirstHead(p.tiling, share.unit), first_row = FirstRow(p.tiling, share.unit);

  int done = 0;
#pragma unroll 1
  do {
    const int in_slice = done + (threadIdx.x >> lane_shift);
    const uint32_t item = slices.Begin(slice) + in_slice;
    const int dim = item % quads * 4, row = item / quads % unit_rows, head = item / quads / unit_rows;
    const bool live = in_slice < slices.Size(slice) && first_row + row < p.tiling.rows;
    const OutputRow output(p, share.sequence, live ? first_head + head : 0, first_row + row);
    wait();
    const Piece mine = Combine<kBatch>(live ? my_parts : 0, [&](int i) {
      const int part = first_part + (i << lane_shift);
      return Piece::Read(PartialRow(p, parts.first_block + part, part == 0, head, row), dim,
                         p.shape.head_dim);
    });
    const Piece all = CombineLanes(mine, lanes);
    if (live && first_part == 0) output.Write(p, dim, all);
  } while ((done += kMergeThreads >> lane_shift) < slices.Size(slice));
}

}  // namespace jax_cluster::decode

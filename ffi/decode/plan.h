// Which block attends to which tokens.
//
// Lay the tiles of all units of all sequences end to end. Each block takes an equal run of that list,
// whatever the lengths. A unit that lies within one block is finished there. For the others each block
// leaves a partial result, and the blocks that continued the unit merge a slice of it each.
#pragma once

#include "decode/params.h"
#include "decode/sequence.h"

namespace jax_cluster::decode {

// `total` things cut into runs whose sizes differ by at most one, the longer first.
class EvenCut {
 public:
  JAX_CLUSTER_HOST_DEVICE EvenCut(uint32_t total, uint32_t runs)
      : size_(total / runs), longer_(total - size_ * runs) {}

  JAX_CLUSTER_HOST_DEVICE int Begin(uint32_t run) const { return run * size_ + Min(run, longer_); }
  JAX_CLUSTER_HOST_DEVICE int Size(uint32_t run) const { return size_ + (run < longer_); }
  JAX_CLUSTER_HOST_DEVICE int RunOf(uint32_t thing) const {
    const bool in_longer = thing < longer_ * (size_ + 1);
    return (in_longer ? thing : thing - longer_) / (size_ + in_longer);
  }

 private:
  uint32_t size_, longer_;
};

// A block's run of the list: `count` tiles, from tile `tile` of the given unit on.
struct Share {
  int sequence, unit, tile, count;
};

JAX_CLUSTER_HOST_DEVICE inline int TilesOf(const Params& p, int sequence) {
  return Sequence(p, sequence).tiles * p.tiling.units;
}

// The share that starts `offset` tiles after the start of `sequence`.
JAX_CLUSTER_HOST_DEVICE inline Share ShareAt(const Params& p, int sequence, int offset, int count) {
  for (;; ++sequence) {
    const uint32_t tiles = Sequence(p, sequence).tiles;
    if (uint32_t(offset) < tiles * p.tiling.units) {
      return {sequence, int(offset / tiles), int(offset % tiles), count};
    }
    offset -= tiles * p.tiling.units;
  }
}

// With a fixed number of splits a block needs no other sequence's length.
JAX_CLUSTER_HOST_DEVICE inline Share SplitShare(const Params& p, uint32_t block) {
  const uint32_t splits = p.tiling.splits, units = p.tiling.units, unit = block / splits;
  const EvenCut cut(Sequence(p, unit / units).tiles, splits);
  return {int(unit / units), int(unit % units), cut.Begin(block % splits), cut.Size(block % splits)};
}

// The blocks that hold parts of the unit in which a share starts. `total` counts the whole list.
struct Parts {
  int first_block, count;
};

JAX_CLUSTER_HOST_DEVICE inline Parts PartsOf(const Params& p, const Share& share, uint32_t block, int total) {
  const int tiles = Sequence(p, share.sequence).tiles, splits = p.tiling.splits;
  if (splits) return {int(block - block % splits), Min(splits, tiles)};
  const EvenCut cut(total, p.tiling.blocks);
  const int start = cut.Begin(block) - share.tile, first = cut.RunOf(start);
  return {first, cut.RunOf(start + tiles - 1) - first + 1};
}

// The part of a share that lies in one unit: its tiles [first, last), counted from the sequence's first.
struct Segment {
  Sequence sequence;
  int first_head, first_row;
  int first, last;

  JAX_CLUSTER_HOST_DEVICE bool IsWholeUnit() const { return first == 0 && last == sequence.tiles; }
};

JAX_CLUSTER_HOST_DEVICE inline int FirstHead(const Tiling& tiling, uint32_t unit) {
  return unit / tiling.row_groups * tiling.heads;
}

JAX_CLUSTER_HOST_DEVICE inline int FirstRow(const Tiling& tiling, uint32_t unit) {
  return unit % tiling.row_groups * tiling.unit_rows;
}

// Removes the first segment from a share that is not empty.
JAX_CLUSTER_HOST_DEVICE inline Segment TakeSegment(const Params& p, Share& share) {
  const Sequence sequence(p, share.sequence);
  const Segment segment = {sequence, FirstHead(p.tiling, share.unit), FirstRow(p.tiling, share.unit),
                           share.tile, Min(sequence.tiles, share.tile + share.count)};
  share.count -= segment.last - segment.first;
  share.tile = 0;
  if (++share.unit == p.tiling.units) share.unit = 0, ++share.sequence;
  return segment;
}

// A block leaves at most two partial results: for a unit that it continues, and for one that it starts.
JAX_CLUSTER_HOST_DEVICE inline int64_t PartialCount(const Tiling& tiling) {
  return tiling.splits == 1 ? 0 : int64_t{tiling.blocks} * (tiling.splits ? 1 : 2);
}

JAX_CLUSTER_HOST_DEVICE inline int PartialIndex(const Tiling& tiling, int block, bool starts_unit) {
  return tiling.splits || !starts_unit ? block : tiling.blocks + block;
}

// A partial result is [heads][unit_rows][head_dim + kRowPadding].
JAX_CLUSTER_HOST_DEVICE inline int PartialFloats(const Params& p) {
  return p.tiling.heads * p.tiling.unit_rows * (p.shape.head_dim + kRowPadding);
}

}  // namespace jax_cluster::decode

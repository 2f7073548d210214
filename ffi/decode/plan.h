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
  template <class Count>
  JAX_CLUSTER_HOST_DEVICE EvenCut(uint32_t total, const Count& runs)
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

// What is left of a block's run of the list. Its current segment is the part that lies in one unit.
struct Share {
  Sequence sequence;
  int unit;         // Within the sequence.
  int first, last;  // The segment's tiles, counted from the sequence's first.
  int later;        // Tiles after the segment.

  Share() = default;
  JAX_CLUSTER_HOST_DEVICE Share(const Sequence& sequence, int unit, int first, int count)
      : sequence(sequence),
        unit(unit),
        first(first),
        last(Min(first + count, sequence.tiles)),
        later(first + count - last) {}

  JAX_CLUSTER_HOST_DEVICE bool IsEmpty() const { return first == last; }
  JAX_CLUSTER_HOST_DEVICE bool IsWholeUnit() const { return first == 0 && last == sequence.tiles; }
  JAX_CLUSTER_HOST_DEVICE int FirstHead(const Tiling& t) const { return unit / t.row_groups * t.heads; }
  JAX_CLUSTER_HOST_DEVICE int FirstRow(const Tiling& t) const { return unit % t.row_groups * t.unit_rows; }

  // Moves on to the next segment, if there is one.
  JAX_CLUSTER_HOST_DEVICE bool Advance(const Params& p) {
    if (later == 0) return false;
    const bool is_last_unit = unit + 1 == p.tiling.units;
    *this = Share(is_last_unit ? Sequence(p, sequence.index + 1) : sequence, is_last_unit ? 0 : unit + 1, 0,
                  later);
    return true;
  }
};

JAX_CLUSTER_HOST_DEVICE inline int TilesOf(const Params& p, const Sequence& sequence) {
  return sequence.tiles * p.tiling.units;
}

// The `count` tiles that start `offset` tiles after the start of `sequence`.
JAX_CLUSTER_HOST_DEVICE inline Share ShareAt(const Params& p, Sequence sequence, int offset, int count) {
  while (offset >= TilesOf(p, sequence)) {
    offset -= TilesOf(p, sequence);
    sequence = Sequence(p, sequence.index + 1);
  }
  const int unit = uint32_t(offset) / sequence.tiles;
  return {sequence, unit, offset - unit * sequence.tiles, count};
}

// The unit, counted over the whole batch, in which a block starts if blocks are dealt out whatever the
// lengths.
JAX_CLUSTER_HOST_DEVICE inline int StaticUnit(const Params& p, int block) {
  return Min(block / p.tiling.unit_blocks * p.tiling.block_units, p.shape.batch * p.tiling.units - 1);
}

// The block's part of that unit. With a fixed number of splits it is the block's share.
JAX_CLUSTER_HOST_DEVICE inline Share StaticShare(const Params& p, int block) {
  const Tiling& tiling = p.tiling;
  const int unit = StaticUnit(p, block), part = block % tiling.unit_blocks;
  const Sequence sequence(p, unit / tiling.units);
  const EvenCut cut(sequence.tiles, tiling.unit_blocks);
  return {sequence, unit % tiling.units, cut.Begin(part), cut.Size(part)};
}

// The blocks that hold parts of the unit in which a block's share starts. `total` counts the whole list.
struct Parts {
  int first_block, count;
};

JAX_CLUSTER_HOST_DEVICE inline Parts PartsOf(const Tiling& tiling, const Share& share, int block, int total) {
  const int tiles = share.sequence.tiles;
  if (tiling.splits) return {block - block % tiling.splits, Min<int>(tiling.splits, tiles)};
  const EvenCut cut(total, tiling.blocks);
  const int start = cut.Begin(block) - share.first, first = cut.RunOf(start);
  return {first, cut.RunOf(start + tiles - 1) - first + 1};
}

// A block leaves at most two partial results: for a unit that it continues, and for one that it starts.
JAX_CLUSTER_HOST_DEVICE inline int64_t PartialCount(const Tiling& tiling) {
  return tiling.splits == 1 || tiling.clustered ? 0 : int64_t{tiling.blocks} * (tiling.splits ? 1 : 2);
}

JAX_CLUSTER_HOST_DEVICE inline int PartialIndex(const Tiling& tiling, int block, bool starts_unit) {
  return tiling.splits || !starts_unit ? block : tiling.blocks + block;
}

// A partial result is [heads][unit_rows][head_dim + kRowPadding].
JAX_CLUSTER_HOST_DEVICE inline int PartialFloats(const Params& p) {
  return p.tiling.heads * p.tiling.unit_rows * (p.shape.head_dim + kRowPadding);
}

}  // namespace jax_cluster::decode

// Where things lie in a block's shared memory: control words, the ring, the warps' results and, in a cluster,
// the rows that peers send.
//
// A slot of the ring is [copy][head][panel][token][panel bytes], where a panel is a piece of a head that is
// as wide as a swizzle. With tokens inside panels, the swizzle spreads eight tokens over all the banks.
#pragma once

#include "decode/params.h"

namespace jax_cluster::decode {

inline constexpr int kControlBytes = 5 * 1024;  // Keeps the ring aligned to the widest swizzle's period.

JAX_CLUSTER_HOST_DEVICE constexpr int PanelBytes(int head_bytes) {
  return head_bytes % 128 == 0 ? 128 : head_bytes % 64 == 0 ? 64 : 32;
}

// The offset in a slot of 16 bytes of the first panel of a token's head. For later bytes of the panel, XOR
// their offset into it.
JAX_CLUSTER_HOST_DEVICE inline uint32_t SlotOffset(const Tiling& tiling, int head_bytes, int head, int token,
                                                   int byte) {
  const int panel = PanelBytes(head_bytes), copy = token >> tiling.copy_shift;
  const int in_copy = token - (copy << tiling.copy_shift);
  const uint32_t plain =
      copy * tiling.copy_bytes + (head * head_bytes << tiling.copy_shift) + in_copy * panel + byte;
  return plain ^ (plain >> 3 & (panel - 16));
}

JAX_CLUSTER_HOST_DEVICE inline int ActiveWarps(const Tiling& tiling) {
  return tiling.heads * tiling.row_warps * tiling.token_warps;
}

JAX_CLUSTER_HOST_DEVICE inline int ResultsOffset(const Tiling& tiling) {
  return kControlBytes + tiling.slots * tiling.slot_bytes;
}

JAX_CLUSTER_HOST_DEVICE inline int RowBytes(const Shape& shape) {
  return (shape.head_dim + kRowPadding) * sizeof(float);
}

JAX_CLUSTER_HOST_DEVICE inline int InboxOffset(const Params& p) {
  return ResultsOffset(p.tiling) + ActiveWarps(p.tiling) * p.tiling.warp_rows * RowBytes(p.shape);
}

inline int SharedBytes(const Params& p) {
  const Tiling& t = p.tiling;
  const int inbox_rows = t.clustered ? (t.heads * t.unit_rows + t.splits - 1) / t.splits * t.splits : 0;
  return InboxOffset(p) + inbox_rows * RowBytes(p.shape);
}

}  // namespace jax_cluster::decode

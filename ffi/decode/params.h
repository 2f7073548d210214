// One call of the decode kernels. Plain C++, so that the host can test what is computed from it.
#pragma once

#include <cstdint>

#include "decode/divisor.h"

namespace jax_cluster::decode {

inline constexpr int kSpanTokens = 16;  // The wide side of one product.
inline constexpr int kConsumerWarps = 8;
inline constexpr int kAppendThreads = 256;
inline constexpr int kMaxSlots = 16;
inline constexpr int kMaxClusterSize = 8;
inline constexpr int kMaxDraftTokens = 64;  // A row of a draft mask is one word.
inline constexpr int kRowPadding = 4;  // After its H numbers, a partial result's row has its maximum and sum.

enum class Dtype : int { kBfloat16, kFloat16, kFloat8, kInt8, kFloat32 };

JAX_CLUSTER_HOST_DEVICE constexpr int BytesOf(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kFloat8 || dtype == Dtype::kInt8 ? 1 : 2;
}

// The spans that a consumer warp takes of each tile. Its waits and fences take about as long as reading one
// span of wide heads, so it takes two where heads are narrow or where several warps may read the same span.
JAX_CLUSTER_HOST_DEVICE constexpr int WarpSpans(int head_bytes, int warp_rows) {
  return head_bytes < 128 || warp_rows > 8 ? 2 : 1;
}

// An array with a leading batch axis. The stride is 0 if all sequences share it, and `data` null if absent.
template <class T>
struct PerSequence {
  const T* data;
  int stride;

  JAX_CLUSTER_HOST_DEVICE const T* operator[](int sequence) const {
    return data + int64_t{sequence} * stride;
  }
  JAX_CLUSTER_HOST_DEVICE T ValueOr(int sequence, T absent) const {
    return data ? *(*this)[sequence] : absent;
  }
};

// The same for numbers whose floating-point type is known only at run time.
struct Floats {
  const void* data;
  int stride;
  Dtype dtype;
};

struct CacheScale {
  PerSequence<float> values;
  int layer_stride, head_stride;

  JAX_CLUSTER_HOST_DEVICE float At(int sequence, int layer, int head) const {
    return values.data ? values[sequence][layer * layer_stride + head * head_stride] : 1.f;
  }
};

struct Shape {
  int batch, kv_heads, layers, pages, table_width;
  Divisor new_tokens, heads_per_kv, head_dim, page_size;
  bool heads_first;  // HND.
  Dtype query, cache, output;
};

// How the work is cut up. A key head's `rows` are its pairs of new token and query head, token by token.
//
// A block's consumer warps form a grid of `heads` by `row_warps` by `token_warps`. A unit is what a block
// can attend for at once: one sequence, `heads` key heads and `row_warps * warp_rows` rows of each. A tile
// is `token_warps * WarpSpans` spans of the unit's tokens.
struct Tiling {
  int heads;
  Divisor row_warps;
  int token_warps;
  int warp_rows;  // 8 or 16.
  int slots;      // In the ring. Each holds a tile's keys or its values.
  Divisor blocks;
  Divisor splits;      // Blocks for each unit; 0 shares out all tiles evenly among the blocks instead.
  bool clustered;      // The blocks of a unit are a cluster, and merge their results themselves.
  bool fits_l2;        // The pools may still be there at the next call. If not, their lines leave first.
  int prefetch_tiles;  // For each block, at the start of the call.

  // Filled in by CompleteTiling.
  int capacity;               // Tokens in a sequence.
  int rows;                   // Of a key head.
  Divisor unit_rows;          // Of a key head, in one unit.
  Divisor row_groups, units;  // Of a sequence.
  Divisor unit_blocks;        // Blocks for each unit, and units for each block; both at least 1.
  int block_units;
  int tile_shift, copy_shift;  // Base-2 logarithms of the tokens in a tile and in one TMA copy.
  int copy_bytes, slot_bytes;
};

struct Params {
  Shape shape;
  Tiling tiling;
  const uint16_t* query;  // [batch, new_tokens, query heads, head_dim]
  void *k, *v;            // [layers, pages, page_size, kv_heads, head_dim], or with heads first.
  PerSequence<int32_t> lengths, page_table, query_lengths, window, layer;
  PerSequence<uint8_t> draft_mask;  // [new_tokens, new_tokens]
  PerSequence<float> scale, out_scale;
  CacheScale k_scale, v_scale;
  Floats sinks;
  float default_scale, soft_cap;  // A cap of 0 is none.
  void* output;
  float* residual;
  float* partials;    // Scratch, with any contents.
  bool after_append;  // The append kernel may still be writing the query and the pools.
};

// What decode_step adds. KVCache.append uses only the key, the value and the slots.
struct AppendParams {
  const uint16_t *query, *key, *value;
  uint16_t* rotated_query;
  PerSequence<int32_t> slots;  // [new_tokens]
  Floats cos, sin;             // [positions, rotary_pairs]
  int positions, rotary_pairs;
  Divisor token_blocks;  // Of the append kernel, for each new token.
  // If query, key and value are parts of one array, its heads. Otherwise 0. It is read before the first
  // load, so it shares a line of the constant cache with `token_blocks`.
  int joined_heads;
  bool interleaved;  // GPT-J's pairs.
};

// A new token's heads are its keys, its values and, if they are rotated, its queries.
JAX_CLUSTER_HOST_DEVICE inline int AppendedHeads(const Shape& shape, const AppendParams& a) {
  return shape.kv_heads * (2 + (a.rotary_pairs ? shape.heads_per_kv : 0));
}

}  // namespace jax_cluster::decode

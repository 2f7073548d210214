// Checks a call's shape and tiling against what the kernels assume, and derives the rest of the tiling.
#pragma once

#include <initializer_list>

#include "decode/layout.h"
#include "decode/params.h"
#include "decode/sequence.h"

namespace jax_cluster::decode {

inline constexpr int64_t kMaxCount = 1 << 30;  // Leaves room to add to a count in 32 bits.

// Returns what is wrong, or null.
inline const char* CheckShape(const Shape& s) {
  for (int size : std::initializer_list<int>{s.batch, s.new_tokens, s.kv_heads, s.heads_per_kv, s.layers,
                                             s.pages, s.page_size, s.table_width}) {
    if (size < 1) return "no axis may be empty";
  }
  if (s.head_dim != 64 && s.head_dim != 96 && s.head_dim != 128 && s.head_dim != 256) {
    return "the head dimension must be 64, 96, 128 or 256";
  }
  if (s.table_width > 1 && s.page_size % 8) return "the page size must be a multiple of 8";
  if (s.query == Dtype::kFloat16 && s.cache == Dtype::kBfloat16) {
    return "a float16 query cannot attend to a bfloat16 cache";
  }
  const double query_rows = double(s.batch) * s.new_tokens * s.kv_heads * s.heads_per_kv;
  for (double count : {double(s.page_size) * s.table_width, double(s.layers) * s.pages,
                       double(s.layers) * s.kv_heads, query_rows}) {
    if (count > kMaxCount) return "a sequence's slots, the pool's pages or the query's rows exceed 2^30";
  }
  return nullptr;
}

// Returns what is wrong, or null. The shape must have passed CheckShape.
inline const char* CompleteTiling(const Shape& s, Tiling& t) {
  for (int warps : {t.heads, int{t.row_warps}, t.token_warps}) {
    if (warps < 1 || warps > kConsumerWarps) return "heads, row_warps and token_warps must be from 1 to 8";
  }
  if (ActiveWarps(t) > kConsumerWarps) return "heads * row_warps * token_warps must be at most 8";
  if (s.kv_heads % t.heads) return "heads must divide the number of key heads";
  if (t.token_warps & (t.token_warps - 1)) return "token_warps must be a power of two";
  if (t.warp_rows != 8 && (t.warp_rows != 16 || s.head_dim > 128)) {
    return "warp_rows must be 8, or 16 with a head dimension of at most 128";
  }
  if (t.slots < 2 || t.slots > kMaxSlots) return "slots must be from 2 to 16";
  if (t.splits < 0) return "splits must not be negative";
  if (t.prefetch_tiles < 0 || t.prefetch_tiles > 32) return "prefetch_tiles must be from 0 to 32";
  if (t.clustered && (t.splits < 2 || t.splits > kMaxClusterSize)) return "a cluster needs 2 to 8 splits";

  t.capacity = s.page_size * s.table_width;
  t.rows = s.new_tokens * s.heads_per_kv;
  t.unit_rows = Min(t.rows, t.row_warps * t.warp_rows);
  t.row_groups = (t.rows + t.unit_rows - 1) / t.unit_rows;
  t.units = s.kv_heads / t.heads * t.row_groups;
  const int head_bytes = s.head_dim * BytesOf(s.cache);
  t.tile_shift = __builtin_ctz(kSpanTokens * WarpSpans(head_bytes, t.warp_rows) * t.token_warps);
  // A copy must not cross into the next page, but it may run off the end of a sequence's only one.
  t.copy_shift = s.table_width == 1 ? t.tile_shift : Min(t.tile_shift, __builtin_ctz(s.page_size));
  const int token_bytes = t.heads * head_bytes;
  t.copy_bytes = token_bytes << t.copy_shift;
  t.slot_bytes = token_bytes << t.tile_shift;

  if (t.clustered && t.row_groups > 1) return "a cluster needs all rows of a head in one unit";
  const int64_t all_units = int64_t{s.batch} * t.units;
  if (t.blocks < 1 || t.blocks > kMaxCount) return "blocks must be from 1 to 2^30";
  if (t.splits && t.blocks != all_units * t.splits) return "blocks must be the batch's units times splits";
  if (!t.splits && all_units * (((t.capacity - 1) >> t.tile_shift) + 1) > kMaxCount) {
    return "the batch has room for over 2^30 tiles, so it needs a fixed number of splits";
  }
  t.unit_blocks = Max<int>(t.blocks / int(all_units), 1);
  t.block_units = Max<int>(int(all_units) / t.blocks, 1);
  return nullptr;
}

}  // namespace jax_cluster::decode

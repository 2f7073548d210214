// One sequence's tokens: where they are stored, and which query sees which. Every number that comes from a
// buffer is clamped or checked here, so that no value leads outside another buffer.
#pragma once

#include "decode/params.h"

namespace jax_cluster::decode {

template <class T>
JAX_CLUSTER_HOST_DEVICE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
JAX_CLUSTER_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

JAX_CLUSTER_HOST_DEVICE constexpr int Clamp(int x, int low, int high) { return Min(Max(x, low), high); }

JAX_CLUSTER_HOST_DEVICE inline int CountBits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

struct Sequence {
  int index;
  int new_tokens;
  int first_new;          // The slot of the first new token; negative if the length is too short for them.
  int window;             // A query sees keys at most this many positions back.
  int begin, end;         // No query sees a slot outside [begin, end).
  int first_tile, tiles;  // An empty sequence has one tile, so that some block writes its zeros.

  Sequence() = default;
  JAX_CLUSTER_HOST_DEVICE Sequence(const Params& p, int sequence) : index(sequence) {
    const int stated_length = *p.lengths[sequence];
    const int stated_new = p.query_lengths.ValueOr(sequence, p.shape.new_tokens);
    window = p.window.ValueOr(sequence, INT32_MAX);
    const int length = Max(stated_length, 0), shift = p.tiling.tile_shift;
    new_tokens = Clamp(stated_new, 0, p.shape.new_tokens);
    first_new = length - new_tokens;
    begin = window >= 0 && first_new > window ? first_new - window : 0;
    end = Min(length, p.tiling.capacity);
    if (new_tokens == 0 || window < 0 || begin >= end) begin = end = window = 0;
    first_tile = begin >> shift;
    tiles = Max(((end + (1 << shift) - 1) >> shift) - first_tile, 1);
  }

  // Every query sees all of [OpenBegin, OpenEnd), as far as the pages are valid.
  JAX_CLUSTER_HOST_DEVICE int OpenBegin() const {
    return end ? Max(first_new + new_tokens - 1 - window, 0) : 0;
  }
  JAX_CLUSTER_HOST_DEVICE int OpenEnd(bool is_tree) const { return end ? Min(first_new + !is_tree, end) : 0; }

  // How far a new token's position is from first_new, given the new tokens that it sees.
  static JAX_CLUSTER_HOST_DEVICE int Depth(uint64_t draft_row) { return Max(CountBits(draft_row), 1) - 1; }

  // Whether new token `token` sees `slot`, by the causal rule.
  JAX_CLUSTER_HOST_DEVICE bool Sees(int token, int slot) const {
    const uint32_t distance = uint32_t(first_new) + token - slot;  // Wraps, beyond any window, if negative.
    return (token < new_tokens) & (slot < end) & (distance <= uint32_t(window));
  }

  // The same in a tree. It may read any of the kMaxDraftTokens rows, but uses only those of new tokens.
  JAX_CLUSTER_HOST_DEVICE bool SeesInTree(int token, int slot, const uint64_t* draft_rows) const {
    const uint64_t row = draft_rows[token % uint32_t{kMaxDraftTokens}];
    const uint32_t other = uint32_t(slot - first_new) % kMaxDraftTokens;
    const bool is_old = slot < first_new;
    const int distance = Depth(row) - (is_old ? 0 : Depth(draft_rows[other]));
    const int room = window - (is_old ? first_new - slot : 0);
    return (token < new_tokens) & (slot < end) & (is_old | (row >> other & 1)) & (distance <= room);
  }
};

// Bit j says whether new token `token` sees new token j.
JAX_CLUSTER_HOST_DEVICE inline uint64_t DraftRow(const Params& p, const Sequence& sequence, int token) {
  const uint8_t* row = p.draft_mask[sequence.index] + token * p.shape.new_tokens;
  uint64_t bits = 0;

#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int j = 0; j < sequence.new_tokens; ++j) bits |= uint64_t{row[j] != 0} << j;
  return bits;
}

// The sequence's layer, or -1 if the cache has none of that number.
JAX_CLUSTER_HOST_DEVICE inline int LayerOf(const Params& p, int sequence) {
  const int layer = p.layer.ValueOr(sequence, 0);
  return uint32_t(layer) < uint32_t(p.shape.layers) ? layer : -1;
}

// The table's entry, unchecked, for a slot in [0, capacity).
JAX_CLUSTER_HOST_DEVICE inline int TableEntry(const Params& p, int sequence, uint32_t slot) {
  return p.page_table.data ? p.page_table[sequence][slot / p.shape.page_size] : sequence;
}

// The index of a page among those of all layers, or -1 if there is no such page.
JAX_CLUSTER_HOST_DEVICE inline int PoolPage(const Params& p, int layer, int entry) {
  return layer >= 0 && uint32_t(entry) < uint32_t(p.shape.pages) ? layer * p.shape.pages + entry : -1;
}

// The index in a pool of the first element of a head of a slot.
JAX_CLUSTER_HOST_DEVICE inline int64_t PoolOffset(const Shape& shape, int pool_page, uint32_t slot,
                                                  int head) {
  const int64_t token = slot % shape.page_size;
  const int64_t row =
      shape.heads_first ? int64_t{head} * shape.page_size + token : token * shape.kv_heads + head;
  return (int64_t{pool_page} * shape.page_size * shape.kv_heads + row) * shape.head_dim;
}

// The index among [batch, new_tokens, query heads] of a row of a key head.
JAX_CLUSTER_HOST_DEVICE inline int QueryIndex(const Shape& shape, int sequence, int head, int row) {
  const Divisor& group = shape.heads_per_kv;
  return ((sequence * shape.new_tokens + row / group) * shape.kv_heads + head) * group + row % group;
}

}  // namespace jax_cluster::decode

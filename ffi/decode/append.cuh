// The first kernel of a step: rotates the new queries and keys, and writes keys and values into the pools.
#pragma once

#include "decode/numbers.cuh"
#include "decode/sequence.h"

namespace jax_cluster::decode {

// One of a head's dims under the rotation: it becomes own * cos + sign * partner * sin of the pair's angle.
struct Rotation {
  int partner, pair;
  float sign;

  __device__ Rotation(const AppendParams& a, int dim) {
    const bool second = a.interleaved ? dim % 2 : dim >= a.rotary_pairs;
    const int distance = a.interleaved ? 1 : a.rotary_pairs;
    partner = second ? dim - distance : dim + distance;
    pair = a.interleaved ? dim / 2 : min(dim, partner);
    sign = second ? 1.f : -1.f;
  }
};

// Rotates dims [dim, dim + 4) of `head`, which are in `x`, and rounds them to the head's own type.
// All loads come before the first use, so they are in flight together.
template <class Table>
__device__ void Rotate(float (&x)[4], const Params& p, const AppendParams& a, const uint16_t* head, int dim,
                       int sequence, int position) {
  const int64_t row = int64_t{Clamp(position, 0, a.positions - 1)} * a.rotary_pairs;
  const int last = 2 * a.rotary_pairs - 1;
  uint16_t partners[4];
  Table cos[4], sin[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Rotation rotation(a, min(dim + i, last));
    partners[i] = head[rotation.partner];
    cos[i] = static_cast<const Table*>(a.cos.data)[int64_t{sequence} * a.cos.stride + row + rotation.pair];
    sin[i] = static_cast<const Table*>(a.sin.data)[int64_t{sequence} * a.sin.stride + row + rotation.pair];
  }
  const auto widen = [&](Table entry) {
    if constexpr (sizeof(Table) == 4) {
      return entry;
    } else {
      return Widen(entry, a.cos.dtype);
    }
  };
  const Dtype dtype = p.shape.query;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float partner = Rotation(a, dim + i).sign * Widen(partners[i], dtype);
    const float y = x[i] * widen(cos[i]) + partner * widen(sin[i]);
    if (dim + i <= last)
      x[i] = Widen(dtype == Dtype::kFloat16 ? PackFloat16(y, 0) : PackBfloat16(y, 0), dtype);
  }
}

__device__ inline void StoreInPool(const Params& p, void* pool, int64_t index, float (&x)[4], bool scaled,
                                   float scale) {
  const Dtype dtype = p.shape.cache;
  if (scaled) {
    for (float& element : x) element /= scale;
  }
  if (BytesOf(dtype) == 2 && (scaled || dtype != p.shape.query)) {
    const float largest = dtype == Dtype::kFloat16 ? 65504.f : __uint_as_float(0x7f7f0000);
    for (float& element : x) element = fabsf(element) > largest ? copysignf(largest, element) : element;
  }
  if (dtype == Dtype::kInt8) {
    static_cast<uint32_t*>(pool)[index >> 2] = PackInt8(x[0], x[1]) | PackInt8(x[2], x[3]) << 16;
  } else {
    Store(pool, dtype, index, {x[0], x[1], x[2], x[3]});
  }
}

// A thread takes four dims of one head of one new token.
__device__ inline void Append(const Params& p, const AppendParams& a) {
  const Shape& shape = p.shape;
  const int batch_token = blockIdx.x / a.token_blocks,
            element = 4 * (blockIdx.x % a.token_blocks * kAppendThreads + threadIdx.x);
  const int index = batch_token / shape.new_tokens, token = batch_token % shape.new_tokens;
  const int any_head = element / shape.head_dim, dim = element % shape.head_dim;
  if (index >= shape.batch || any_head >= AppendedHeads(shape, a)) return;
  const bool is_key = any_head < shape.kv_heads, is_query = any_head >= 2 * shape.kv_heads;
  const int head = any_head - (is_key ? 0 : is_query ? 2 : 1) * shape.kv_heads;
  const int heads = shape.kv_heads * (is_query ? shape.heads_per_kv : 1);
  const int64_t offset = (int64_t{batch_token} * heads + head) * shape.head_dim;
  const int64_t source_head = int64_t{batch_token} * (a.joined_heads ? a.joined_heads : heads) + head;
  const uint16_t* source = (is_key ? a.key : is_query ? a.query : a.value) + source_head * shape.head_dim;

  const ushort4 bits = *reinterpret_cast<const ushort4*>(source + dim);
  const int layer = LayerOf(p, index);
  const Sequence sequence(p, index);
  if (token >= sequence.new_tokens) return;
  const int slot = sequence.first_new + token;
  const bool stored = !is_query && 0 <= slot && slot < p.tiling.capacity;
  const int entry = stored ? TableEntry(p, index, slot) : -1;
  const CacheScale& scales = is_key ? p.k_scale : p.v_scale;
  const float scale = stored ? scales.At(index, max(layer, 0), head) : 1.f;

  float x[4];
  Widen(bits, shape.query, x);
  if ((is_key || is_query) && dim < 2 * a.rotary_pairs) {
    const int position =
        p.draft_mask.data ? sequence.first_new + Sequence::Depth(DraftRow(p, sequence, token)) : slot;
    if (a.cos.dtype == Dtype::kFloat32) {
      Rotate<float>(x, p, a, source, dim, index, position);
    } else {
      Rotate<uint16_t>(x, p, a, source, dim, index, position);
    }
  }
  if (is_query) return Store(a.rotated_query, shape.query, offset + dim, {x[0], x[1], x[2], x[3]});
  if (const int page = PoolPage(p, layer, entry); page >= 0) {
    StoreInPool(p, is_key ? p.k : p.v, PoolOffset(shape, page, slot, head) + dim, x, scales.values.data,
                scale);
  }
}

}  // namespace jax_cluster::decode
